"""Show a sweep as it runs, and say how it ended."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, Self

from rich.live import Live
from rich.table import Table
from rich.text import Text

from cleanrl_utils.base.errors import warn
from cleanrl_utils.base.progress import clock, say
from cleanrl_utils.sweep.job import Job

MAX_ROWS = 20
READS_A_SECOND = 300  # each job's state is a file, and watching thousands must not take a core from them


class View:
    """A table on a terminal, and elsewhere a line for each change."""

    def __init__(self, jobs: Sequence[Job], workers: int) -> None:
        self._workers = workers
        self._states: dict[Job, dict[str, Any]] = {job: {"status": "pending"} for job in jobs}
        self._live = Live(auto_refresh=False) if sys.stdout.isatty() else None
        self._next_look = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._look()
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def refresh(self) -> None:
        if time.monotonic() >= self._next_look:
            self._look()
            left = sum(state["status"] != "finished" for state in self._states.values())
            self._next_look = time.monotonic() + left / READS_A_SECOND

    def _look(self) -> None:
        for job, old in self._states.items():
            if old["status"] != "finished":
                self._states[job] = state = job.state()
                if not self._live and state["status"] != old["status"]:
                    say(f"{job.name}: {state['status']}  [{self._totals()}]")
        if self._live:
            with suppress(OSError):
                self._live.update(self._table(), refresh=True)

    def _totals(self) -> str:
        states = self._states.values()
        counts = Counter(state["status"] for state in states)
        text = ", ".join(f"{counts[status]} {status}" for status in ("finished", "running", "failed", "pending"))
        durations = [state["seconds"] for state in states if state["status"] == "finished"]
        if durations and (left := counts["pending"] + counts["running"]):
            usual = fmean(durations)
            done = sum(min(usual, time.time() - state["started"]) for state in states if state["status"] == "running")
            text += f", about {clock((left * usual - done) / min(left, self._workers))} left"
        return text

    def _table(self) -> Table:
        table = Table("job", "status", "time", "last line", caption=self._totals(), box=None, caption_justify="left")
        order = ["running", "failed", "interrupted", "finished", "pending"]
        for job, state in sorted(self._states.items(), key=lambda item: order.index(item[1]["status"]))[:MAX_ROWS]:
            seconds = time.time() - state["started"] if "started" in state else state.get("seconds")
            line = "".join(job.last_lines(1)) if state["status"] in ("running", "failed") else ""
            cells = job.name, state["status"], clock(seconds) if seconds else "", line[:70]
            table.add_row(*(Text(cell, no_wrap=True) for cell in cells))
        return table


def report(jobs: Sequence[Job]) -> bool:
    """List the jobs that failed, and return whether all finished."""
    states = {job: job.state() for job in jobs}
    for job, state in states.items():
        if state["status"] == "failed":
            warn(f"\nFailed: {job.name} ({state.get('problem')}). The end of {job.path('.log')}:")
            warn("\n".join(f"    {line}" for line in job.last_lines(10)))
    finished = sum(state["status"] == "finished" for state in states.values())
    advice = "Compare them: python -m cleanrl_utils.compare" if finished == len(jobs) else "Run this again to go on."
    say(f"{finished} of {len(jobs)} jobs finished. {advice}")
    return finished == len(jobs)
