"""One job of a sweep: its identity, its state on disk, and running it. Both executors run jobs through this."""

import hashlib
import json
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import IO, Any

from cleanrl_utils.base.files import file_name, read_json, write_json
from cleanrl_utils.base.jobs import FOLDER_VARIABLE, JOB_VARIABLE, TAGS_VARIABLE
from cleanrl_utils.base.progress import say
from cleanrl_utils.sweep import processes, traces

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# What belongs to the launcher's own W&B run, Slurm array or view of the queue, and would mislead what it starts.
NOT_INHERITED = ("WANDB_SERVICE", "WANDB_RUN_ID", "SLURM_ARRAY_", "SQUEUE_", "SCANCEL_")
KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    env_id: str
    seed: int
    folder: Path  # of the sweep's logs and states
    arm: str = field(default="", compare=False)  # what sets its command apart from the sweep's others

    @property
    def argv(self) -> list[str]:
        return [*self.command, "--env-id", self.env_id, "--seed", str(self.seed)]

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(self.argv).encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        return f"{self.env_id} seed {self.seed} {self.arm}".rstrip()

    def path(self, suffix: str) -> Path:
        return self.folder / f"{file_name(self.env_id)[:100]}__{self.seed}__{self.id}{suffix}"

    def state(self) -> dict[str, Any]:
        """Its status is pending, running, finished, failed or interrupted."""
        return {"status": "pending"} | read_json(self.path(".json"))

    def set_state(self, status: str, **details: Any) -> None:
        write_json(self.path(".json"), {"status": status, "command": shlex.join(self.argv), **details})

    def set_pending(self) -> None:
        """Unless an earlier launcher's attempt is still running, or succeeded after that launcher died."""
        state = self.state()
        if state["status"] != "running" or not (processes.is_alive(state.get("process")) or _succeeded(self)):
            self.set_state("pending")

    def run_folder(self) -> Path | None:
        """The folder that its last attempt writes or wrote, if that can be found."""
        state = self.state()
        folder = state.get("run_dir")
        with suppress(OSError):
            folder = folder or os.fsdecode(self.path(".folder").read_bytes())
        if not folder and "started" in state:
            folder = traces.folder_by_name(self.argv, since=state["started"])
        return Path(folder) if folder and Path(folder).is_dir() else None

    def last_lines(self, count: int) -> list[str]:
        try:
            with self.path(".log").open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
                return log.read().decode(errors="replace").strip().splitlines()[-count:]
        except OSError:
            return []


@dataclass(frozen=True)
class Settings:
    threads: int
    tags: Sequence[str] = ()
    retries: int = 0
    timeout: float | None = None

    def environment(self) -> dict[str, str]:
        variables = dict.fromkeys(THREAD_VARIABLES, str(self.threads)) | inherited_variables()
        variables |= {"PATH": search_path(), "PYTHONUNBUFFERED": "1", TAGS_VARIABLE: json.dumps(list(self.tags))}
        tags = [os.environ.get("WANDB_TAGS", ""), *(tag for tag in self.tags if "," not in tag)]
        return variables | ({"WANDB_TAGS": ",".join(filter(None, tags))} if any(tags) else {})


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}


def search_path() -> str:
    """`python` in a command is the launcher's own, whether or not its virtual environment is activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def start(job: Job, outcome: Path, log: IO[bytes], variables: dict[str, str]) -> Popen:
    """Its command under the keeper, in a process group of its own."""
    variables = variables | {JOB_VARIABLE: job.id, FOLDER_VARIABLE: str(job.path(".folder").absolute())}
    command = [*KEEPER, str(outcome), *job.argv]
    return Popen(command, stdin=DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True)


def execute(job: Job, settings: Settings, stop: threading.Event, variables: Callable[[int], dict[str, str]]) -> None:
    """Run a job until it finishes, runs out of attempts, or `stop` is set. `variables` gives each attempt's own."""
    with job.path(".log").open("ab", buffering=0) as log:
        if not _take_over(job, settings, stop, log):
            return
        for attempt in range(1, settings.retries + 2):
            log.write(f"--- attempt {attempt}: {shlex.join(job.argv)}\n".encode())
            problem = _attempt(job, settings, stop, log, settings.environment() | variables(attempt))
            if problem is None:
                _set_finished(job)
                return
            if stop.wait(0.5):  # a cluster signals the job and us together, and the job may be first
                job.set_state("interrupted")
                return
        job.set_state("failed", problem=problem)


def _take_over(job: Job, settings: Settings, stop: threading.Event, log: IO[bytes]) -> bool:
    """Wait for an earlier launcher's attempt, under the same time limit as our own. Return whether to make another."""
    state = job.state()
    process = state["process"] if processes.is_alive(state.get("process")) else None

    def is_busy() -> bool:
        return processes.is_alive(process) or not _lock(log)

    if is_busy():
        holder = f"process {process['pid']}" if process else f"the process that writes {job.path('.log')}"
        say(f"{job.name} is still running from an earlier launch. Waiting for {holder}.")
        if problem := _wait_while(is_busy, state.get("started", time.time()), settings, stop):
            if process and not processes.is_alive(state.get("launcher")):
                processes.end_family(process["pid"])
                job.set_state("interrupted" if stop.is_set() else "failed", problem=problem)
            elif not stop.is_set():
                say(f"{job.name} is {problem}. It is left to {holder}, which is not this launcher's to end.")
            return False
    if job.state()["status"] == "running" and _succeeded(job):
        _set_finished(job)
    return job.state()["status"] != "finished" and not stop.is_set()


def _lock(log: IO[bytes]) -> bool:
    """A job inherits its log and with it this lock, which a launcher on another machine sees too."""
    try:
        import fcntl

        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):  # Windows, and some cluster file systems, have no such locks
        pass
    return True


def _wait_while(is_busy: Callable[[], bool], started: float, settings: Settings, stop: threading.Event) -> str | None:
    """Why the wait was given up, or None."""
    deadline = time.monotonic() + (started - time.time()) + (settings.timeout or float("inf"))
    while is_busy():
        if time.monotonic() > deadline:
            return f"over the time limit of {settings.timeout:g} s"
        if stop.wait(0.1):
            return "stopped"
    return None


def _attempt(job: Job, settings: Settings, stop: threading.Event, log: IO[bytes], variables: dict) -> str | None:
    """What went wrong, or None."""
    outcome = job.path(".outcome")
    outcome.unlink(missing_ok=True)
    started = time.time()
    details = {"started": started, "tags": list(settings.tags), "code": traces.code_of(job.argv)}
    job.set_state("running", **details)
    try:
        keeper = start(job, outcome, log, variables)
    except OSError as error:
        return f"could not start: {error}"
    try:
        owners = {"process": processes.identity(keeper.pid), "launcher": processes.identity(os.getpid())}
        job.set_state("running", **details, **owners)
        problem = _wait_while(lambda: keeper.poll() is None, started, settings, stop)
    finally:
        processes.end_family(keeper.pid)
        keeper.wait()
    return problem or read_json(outcome).get("problem", "killed")


def _succeeded(job: Job) -> bool:
    return read_json(job.path(".outcome")) == {"problem": None}


def _set_finished(job: Job) -> None:
    state = job.state()
    seconds = job.path(".outcome").stat().st_mtime - state["started"]
    details = {name: state[name] for name in ("tags", "code") if name in state}
    job.set_state("finished", launched=state["started"], seconds=seconds, run_dir=job.run_folder(), **details)
    job.path(".outcome").unlink()
