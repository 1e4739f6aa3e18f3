"""Make a study's jobs, and run them here or on Slurm."""

import re
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cleanrl_utils.base.errors import Interrupted, UsageError
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.sweep.history import is_done
from cleanrl_utils.sweep.job import Job, Settings
from cleanrl_utils.sweep.local import LocalPool
from cleanrl_utils.sweep.slurm import SlurmPool
from cleanrl_utils.sweep.traces import code_of, edited
from cleanrl_utils.sweep.view import View
from cleanrl_utils.tuning.script import Flags, Script

POLL_SECONDS = 0.2
START_ANEW = "Put that back, or start a new study with another --study-name."


@dataclass
class Runner:
    script: Script
    env_ids: Sequence[str]
    folder: Path
    workers: int
    fixed: Flags  # given to every run

    def __post_init__(self) -> None:
        self.code = code_of([*self.script.command(self.fixed), *self.env_ids])

    @contextmanager
    def running(self, slurm: dict[str, Any] | None, timeout: float | None) -> Iterator[None]:
        """Leaving it stops the jobs, which save a checkpoint. Slurm's go on after a logout."""
        threads = slurm["cpus_per_task"] if slurm else max(1, available_cores() // self.workers)
        settings = Settings(threads, timeout=timeout)
        self.pool = SlurmPool(settings, self.workers, slurm) if slurm else LocalPool(settings, self.workers)
        with StopSignals() as self.signals:
            self.signals.held = True
            try:
                yield
            finally:
                if self.signals.received:
                    say(f"Stopped. The study is kept in {self.folder}: run this again, with its name, to go on.")
                if not slurm or self.signals.received != signal.SIGHUP:
                    self.pool.close()

    def jobs(self, flags: Flags, name: str, seeds: Iterable[int], place: str) -> list[Job]:
        """Seed by seed. Their run folders go in the study's folder `place`."""
        command = self.script.command(self.fixed | flags, name, self.folder / place)
        logs = self.folder.absolute() / "logs"
        return [Job(command, env_id, seed, logs, f"({name})") for seed in seeds for env_id in self.env_ids]

    def submit(self, jobs: Sequence[Job]) -> None:
        if names := edited(self.code):
            problem = f"{', '.join(names)} changed while the study ran"
            raise UsageError(f"{problem}, and trials of different code cannot be ranked together. {START_ANEW}")
        self.pool.submit(jobs)

    def active(self) -> set[Job]:
        """The jobs that wait or run. A job that a signal ended must not be taken for one that failed."""
        active = self.pool.active()
        if self.signals.received:
            raise Interrupted(self.signals.received)
        return active

    def run_all(self, jobs: Sequence[Job]) -> None:
        if left := [job for job in jobs if not is_done(job)]:
            self.submit(left)
            with View(left, self.workers) as view:
                while self.active() & set(left):
                    view.refresh()
                    time.sleep(POLL_SECONDS)


def failure(job: Job) -> str:
    """Why a job did not finish: the script's own message, if it left one."""
    lines = job.last_lines(40)
    lines = lines[max((index + 1 for index, line in enumerate(lines) if line.startswith("--- attempt")), default=0) :]
    messages = [line for line in lines if re.search(r"(^|: )error: ", line)] or lines
    state = job.state()
    return f"{state.get('problem', state['status'])}: {''.join(messages[-1:]).removeprefix('error: ')}".rstrip(": ")


def was_refused(job: Job) -> bool:
    return job.state().get("problem") == "exit status 2"
