"""Run a sweep as Slurm job arrays, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cleanrl_utils.base.errors import UsageError, import_extra
from cleanrl_utils.base.files import read_json, write_json
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.sweep.job import Job, Settings, execute, inherited_variables
from cleanrl_utils.sweep.tasks import follow, rank_variables
from cleanrl_utils.sweep.view import View

POLL_SECONDS = 5
STALE_SECONDS = 65  # NFS may show a file as it was for a minute


def check_slurm() -> None:
    import_extra("submitit", "slurm")
    if missing := [program for program in ("sbatch", "srun", "squeue") if not shutil.which(program)]:
        raise UsageError(f"{missing[0]} is not on the PATH. Run this on a Slurm login node, or use --executor local.")


def _ask_slurm(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, env=inherited_variables(), start_new_session=True)


def _queue() -> dict[str, str] | None:
    """The state of each of this user's array tasks, or None if Slurm does not answer. `sacct` needs a database."""
    result = _ask_slurm("squeue", "--all", "--noheader", "--array", "--format=%i %T", f"--user={os.getuid()}")
    return None if result.returncode else dict(line.split()[:2] for line in result.stdout.splitlines())


def max_array_size() -> int:
    """The most tasks that this cluster takes in one array. Slurm's default stands in if it does not say."""
    config = _ask_slurm("scontrol", "show", "config").stdout if shutil.which("scontrol") else ""
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return max(1, min(map(int, limits), default=1001))


@dataclass
class Task:
    """What each task of the array runs. A requeued task runs it again, and the script finds its checkpoint."""

    job: Job
    settings: Settings

    def __call__(self) -> None:
        self._stop = stop = threading.Event()
        task = import_extra("submitit", "slurm").JobEnvironment()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        if task.global_rank:
            return follow(self.job, self.settings, stop, task.global_rank)
        self._runner = threading.Thread(target=execute, args=(self.job, self.settings, stop, rank_variables))
        self._runner.start()
        while self._runner.is_alive():
            time.sleep(0.1)
        if self.job.state()["status"] == "finished":
            return
        if stop.is_set() and (_queue() or {}).get(task.job_id) == "RUNNING":  # pre-empted, and in its grace time
            subprocess.run(["scontrol", "requeue", task.job_id], check=True)
        raise RuntimeError(f"{self.job.name} did not finish; see {self.job.path('.log')}")

    def checkpoint(self) -> Any:
        """submitit calls this shortly before the time limit, and then requeues what it returns."""
        self._stop.set()
        self._runner.join()
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(Task(self.job, self.settings))


class SlurmPool:
    """Runs jobs on Slurm, and follows those that are in its queue already."""

    def __init__(self, settings: Settings, workers: int, resources: dict[str, Any]) -> None:
        self._settings = settings
        self._workers = workers
        self._resources = resources
        self._tasks: dict[Job, str] = {}  # the active jobs, with Slurm's ids
        self._cancelled: set[Job] = set()
        self._missed_since: dict[Job, float] = {}
        self._polled = -float("inf")
        self.arrays: list[str] = []  # the ids of those submitted

    def close(self) -> None:
        """Stop the jobs that are left."""
        self.cancel(list(self._tasks))
        while self.active():
            time.sleep(0.2)

    def submit(self, jobs: Sequence[Job]) -> None:
        if (queue := _queue()) is None:
            raise UsageError("Slurm does not answer. Check that `squeue` works here.")
        queued = {job: task for job in jobs if (task := read_json(job.path(".slurm")).get("id")) in queue}
        if queued:
            say(f"{len(queued)} jobs are in Slurm's queue already, and are followed from here.")
        self._tasks |= queued
        new = [job for job in jobs if job not in queued]
        size = max_array_size()
        for first in range(0, len(new), size):
            # Slurm limits the running tasks of each array alone, so an array waits for the one before it.
            self._submit_array(new[first : first + size], after=self.arrays[-1] if first else None)

    def _submit_array(self, jobs: Sequence[Job], after: str | None) -> None:
        submitit = import_extra("submitit", "slurm")
        executor = submitit.SlurmExecutor(jobs[0].folder / "slurm")
        executor.update_parameters(
            job_name="cleanrl-ppo",
            array_parallelism=self._workers,
            signal_delay_s=min(90, self._resources["time"] * 15),
            additional_parameters={"requeue": True},
            srun_args=[f"--cpus-per-task={self._resources['cpus_per_task']}"],  # Slurm 22.05 does not pass it on
            # submitit would take a single job for a task of the array that this launcher runs in.
            setup=["unset ${!SLURM_ARRAY_@}"] if len(jobs) == 1 else None,
            dependency=f"afterany:{after}" if after else None,
            **{"ntasks_per_node": 1} | self._resources,
        )
        for job in jobs:
            job.set_pending()
        try:
            submitted = executor.submit_array([Task(job, self._settings) for job in jobs])
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the jobs ({str(error).strip()}). Check the --slurm flags.") from None
        for job, task in zip(jobs, submitted):
            write_json(job.path(".slurm"), {"id": task.job_id})
            self._tasks[job] = task.job_id
        self.arrays.append(submitted[0].job_id.split("_")[0])

    def cancel(self, jobs: Sequence[Job]) -> None:
        if new := [job for job in jobs if job in self._tasks and job not in self._cancelled]:
            _ask_slurm("scancel", *(self._tasks[job] for job in reversed(new)))  # the waiting ones first
            self._cancelled.update(new)

    def active(self) -> set[Job]:
        """The jobs that wait or run, as Slurm said a few seconds ago at most."""
        if time.monotonic() - self._polled > (1 if self._cancelled & self._tasks.keys() else POLL_SECONDS):
            self._polled = time.monotonic()
            if (queue := _queue()) is not None:
                for job, task in list(self._tasks.items()):
                    if task in queue:
                        self._missed_since.pop(job, None)
                    else:
                        self._judge(job, task)
        return set(self._tasks)

    def _judge(self, job: Job, task: str) -> None:
        """A job has left the queue. If its state does not say how it ended, that may be a stale read: try later."""
        if job not in self._cancelled and job.state()["status"] not in ("finished", "failed"):
            if job not in self._missed_since:
                say(f"{job.name} has left Slurm's queue. Waiting up to {STALE_SECONDS} s for its state to show here.")
            os.listdir(job.folder)  # makes NFS look at the folder again
            if time.monotonic() - self._missed_since.setdefault(job, time.monotonic()) < STALE_SECONDS:
                return
            job.set_state("failed", problem=f"Slurm ended task {task}; its own logs are in {job.folder / 'slurm'}")
        del self._tasks[job]
        self._missed_since.pop(job, None)


def run_on_slurm(
    jobs: Sequence[Job], settings: Settings, workers: int, resources: dict[str, Any], signals: StopSignals
) -> None:
    pool = SlurmPool(settings, workers, resources)
    pool.submit(jobs)
    if pool.arrays:
        say(f"Submitted Slurm job {', '.join(pool.arrays)}. Ctrl-C cancels it; logging out does not.")
    with View(jobs, workers) as view:
        while pool.active() and signals.received != signal.SIGHUP:
            if signals.received:
                pool.cancel(jobs)
            view.refresh()
            time.sleep(0.5)
