"""A Slurm job of several tasks, each of which runs the command as one process of a run, as torchrun would."""

import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from cleanrl_utils.base.errors import import_extra
from cleanrl_utils.sweep import processes
from cleanrl_utils.sweep.job import Job, Settings, start


def rank_variables(attempt: int) -> dict[str, str]:
    """What torch.distributed reads. Each attempt meets at a port of its own, apart from what is left of the last."""
    task = import_extra("submitit", "slurm").helpers.TorchDistributedEnvironment()
    if task.world_size == 1:
        return {}
    values = {
        "MASTER_ADDR": task.master_addr,
        "MASTER_PORT": task.master_port + attempt - 1,
        "RANK": task.rank,
        "WORLD_SIZE": task.world_size,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_world_size,
    }
    return {name: str(value) for name, value in values.items()}


def follow(job: Job, settings: Settings, stop: threading.Event, rank: int) -> None:
    """For every task but the first, which keeps the job's state and whose outcome counts."""

    def is_over(seconds: float) -> bool:
        return stop.wait(seconds) or job.state()["status"] in ("finished", "failed")

    with job.path(f".rank-{rank}.log").open("ab", buffering=0) as log:
        for attempt in range(1, settings.retries + 2):
            if is_over(0):
                return
            process = start(job, Path(os.devnull), log, settings.environment() | rank_variables(attempt))
            try:
                while process.poll() is None and not is_over(0.5):
                    pass
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if stop.is_set() else processes.GRACE_SECONDS)  # it may be ending by itself
            finally:
                processes.end_family(process.pid)
            if process.wait() == 0:
                return
