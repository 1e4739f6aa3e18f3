"""What a comparison knows of one run, wherever it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CURVE_POINTS = 100
PER_EPISODE = ("episodic_return", "episodic_length", "success_rate")


@dataclass
class Curve:
    """A metric's final score, and its course thinned to a few points."""

    score: float
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


def make_curve(rows: list[tuple[float, float, float]], metric: str) -> Curve | None:
    """From (step, seconds, value) rows in the order logged. The score is the last value, or the last 100 episodes'."""
    if not rows:
        return None
    steps, seconds, values = np.array(rows, np.float64).T
    # Where the step goes back, a run was resumed: what it had logged beyond that point no longer counts.
    stands = steps <= np.minimum.accumulate(steps[::-1])[::-1]
    for back in np.flatnonzero(np.diff(steps) < 0):
        stands[: back + 1] &= steps[: back + 1] < steps[back + 1]
    steps, seconds, values = steps[stands], seconds[stands], values[stands]
    score = values[-100:].mean() if metric.endswith(PER_EPISODE) else values[-1]
    _, bins, counts = np.unique(
        np.ceil(CURVE_POINTS * steps / max(1, steps[-1])), return_inverse=True, return_counts=True
    )
    return Curve(float(score), *(np.bincount(bins, column) / counts for column in (steps, seconds, values)))


@dataclass(eq=False)
class Record:
    name: str
    config: dict[str, Any]
    tags: list[str]
    status: str  # finished, failed, interrupted or unfinished
    steps: int  # how far it got
    created: float
    read_curve: Callable[[str], Curve | None]
    list_metrics: Callable[[], set[str]]

    @property
    def env_id(self) -> str:
        return str(self.config["env_id"])

    @property
    def exp_name(self) -> str:
        return str(self.config["exp_name"])

    @property
    def seed(self) -> str:
        return str(self.config.get("seed", self.name))
