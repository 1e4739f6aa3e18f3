"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_is_silent = False


def say(message: str) -> None:
    """Print a line. A closed pipe or terminal is no reason to stop training."""
    if not _is_silent:
        with suppress(OSError):
            print(message, flush=True)


@contextmanager
def silenced() -> Iterator[None]:
    """For a process whose lines another one prints."""
    global _is_silent
    was_silent, _is_silent = _is_silent, True
    try:
        yield
    finally:
        _is_silent = was_silent


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def figure(value: float) -> str:
    """One decimal, or three significant digits where that would show fewer."""
    return f"{value:,.1f}" if abs(value) >= 10 or value == round(value, 1) else f"{value:.3g}"


class ProgressBar:
    """The time left goes by the last half minute, since the whole run's pace includes compiling."""

    def __init__(self, total_steps: int) -> None:
        columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, auto_refresh=False, get_time=time.monotonic, disable=not sys.stdout.isatty())
        self._task = self._bar.add_task("starting", total=total_steps)
        self._bar.start()
        self._total, self._shown = total_steps, -float("inf")

    def show(self, step: int, train_return: float | None, sps: float, success_rate: float | None = None) -> None:
        if time.monotonic() - self._shown < (10 if self._bar.disable else 0.2) and step < self._total:
            return
        self._shown = time.monotonic()
        self._bar.update(self._task, completed=step)
        score = "-" if train_return is None else figure(train_return)
        score += "" if success_rate is None else f"  success {success_rate:.0%}"
        pace = self._bar.tasks[0].speed or sps
        text = f"return {score}  {sps:,.0f} steps/s  {clock((self._total - step) / pace)} left"
        self._bar.update(self._task, description=text, refresh=True)
        if self._bar.disable:
            say(f"step {step:,} of {self._total:,}  {text}")

    def close(self) -> None:
        with suppress(OSError):
            self._bar.live.stop()
