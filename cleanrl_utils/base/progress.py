"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

PACE_SECONDS = 30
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
    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._shown = -float("inf")
        self._recent: deque[tuple[float, int]] = deque()  # when a line was shown, and at which step
        self._bar: Progress | None = None
        if sys.stdout.isatty():
            columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, auto_refresh=False)
            self._task = self._bar.add_task("starting", total=total_steps)
            self._bar.start()

    def show(self, step: int, train_return: float | None, sps: float, success_rate: float | None = None) -> None:
        if time.monotonic() - self._shown < (0.2 if self._bar else 10) and step < self._total:
            return
        self._shown = time.monotonic()
        score = "-" if train_return is None else figure(train_return)
        score += "" if success_rate is None else f"  success {success_rate:.0%}"
        text = f"return {score}  {sps:,.0f} steps/s  {clock(self._seconds_left(step, sps))} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        else:
            say(f"step {step:,} of {self._total:,}  {text}")

    def _seconds_left(self, step: int, sps: float) -> float:
        """At the recent pace, since the whole run's includes compiling, which does not come again."""
        self._recent.append((self._shown, step))
        while len(self._recent) > 2 and self._shown - self._recent[0][0] > PACE_SECONDS:
            self._recent.popleft()
        then, first_step = self._recent[0]
        return (self._total - step) * ((self._shown - then) / (step - first_step) if step > first_step else 1 / sps)

    def close(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
            self._bar = None
