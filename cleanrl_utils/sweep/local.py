"""Run jobs on this machine."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.sweep.gpus import GpuShares
from cleanrl_utils.sweep.job import Job, Settings, execute
from cleanrl_utils.sweep.view import View


class LocalPool:
    """Runs jobs in the order given, `workers` at a time."""

    def __init__(self, settings: Settings, workers: int) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(workers)
        self._gpus = GpuShares(workers)
        self._active: dict[Job, tuple[Future[None], threading.Event]] = {}

    def close(self) -> None:
        """Stop the jobs that are left."""
        self.cancel(list(self._active))
        self._threads.shutdown()
        self.active()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.set_pending()
        for job in jobs:
            stop = threading.Event()
            self._active[job] = self._threads.submit(self._execute, job, stop), stop

    def _execute(self, job: Job, stop: threading.Event) -> None:
        with self._gpus.lend(job.command) as variables:
            execute(job, self._settings, stop, lambda _attempt: variables)

    def cancel(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):  # the waiting ones first, so that none starts in a stopped one's place
            if job in self._active:
                self._active[job][1].set()

    def active(self) -> set[Job]:
        """The jobs that wait or run."""
        for job, (future, _) in list(self._active.items()):
            if future.done():
                del self._active[job]
                future.result()  # a job's failure is in its state; this raises our own, such as a full disk
        return set(self._active)


def run_locally(jobs: Sequence[Job], settings: Settings, workers: int, signals: StopSignals) -> None:
    with View(jobs, workers) as view, closing(LocalPool(settings, max(1, min(workers, len(jobs))))) as pool:
        pool.submit(jobs)
        while pool.active() and signals.received is None:
            view.refresh()
            time.sleep(0.1)
