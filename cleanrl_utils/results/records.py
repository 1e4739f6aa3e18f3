"""What a comparison knows of one run, wherever it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CURVE_POINTS = 100
PER_EPISODE = ("episodic_return", "episodic_length", "success_rate")
SCORED_EPISODES = 100
CODE_DIGITS = 7
RETURN = "charts/episodic_return"
TRAIN_RETURN = "charts/train_return"  # ours: a running mean that does not favour the episodes which end first
EVALUATIONS = {RETURN: "eval_return", "charts/success_rate": "eval_success_rate"}  # each metric's key in a summary
TRAINING_SCORES = {RETURN: "train_return", "charts/success_rate": "success_rate"}
EARLY_STOPS = ("target_return", "max_seconds", "callback")
Rows = list[tuple[float, float, float]]  # (step, seconds, value), in the order logged


@dataclass
class Curve:
    """A metric's final score, and its course thinned to a few points."""

    score: float
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    stale: bool = False  # the score describes the policy as it was earlier in the run, not as it ended
    end: int = 0  # the run's last step, which may lie well after its last episode
    evaluation: float | None = None  # the final evaluation's counterpart of the score


def standing_rows(rows: Rows) -> np.ndarray:
    """The columns of the rows that count. Where the step goes back, a run was resumed, and lost what came after."""
    columns = np.array(rows, np.float64).reshape(-1, 3).T
    steps = columns[0]
    stands = steps <= np.minimum.accumulate(steps[::-1])[::-1]
    for back in np.flatnonzero(np.diff(steps) < 0):
        stands[: back + 1] &= steps[: back + 1] < steps[back + 1]
    return columns[:, stands]


def has_dried_up(steps: np.ndarray, end: float, window: int = SCORED_EPISODES) -> bool:
    """Whether the last episodes are mostly from before the run's last quarter, in which they ended half as often.

    So it goes when a policy stops falling: its episodes grow long, and the ones that count are its early falls.
    """
    scored = steps[-window:]
    if scored.mean() >= 0.75 * end:
        return False
    expected_count = len(scored) * 0.25 * end / (end - scored[0])
    return bool((scored > 0.75 * end).sum() < expected_count / 2)


def is_stale(steps: np.ndarray, values: np.ndarray, end: float) -> bool:
    """Whether the last episodes are mostly from before the run's last quarter, and that quarter is unlike them."""
    scored = values[-SCORED_EPISODES:]
    scored_steps = steps[-SCORED_EPISODES:]
    if scored_steps.mean() >= 0.75 * end:
        return False
    if has_dried_up(steps, end):
        return True
    recent = scored[scored_steps > 0.75 * end]
    noise = 2 * recent.std() / np.sqrt(len(recent))
    return bool(abs(recent.mean() - scored.mean()) > max(noise, 0.1 * abs(scored.mean())))


def make_curve(rows: Rows, metric: str, end: int = 0) -> Curve | None:
    """The score is the last value, or the mean of the last 100 episodes."""
    if not rows:
        return None
    steps, seconds, values = standing_rows(rows)
    per_episode = metric.endswith(PER_EPISODE)
    score = values[-SCORED_EPISODES:].mean() if per_episode else values[-1]
    in_training = per_episode and not metric.startswith("eval/")
    end = max(end, int(steps[-1])) if in_training else 0
    _, bins, counts = np.unique(
        np.ceil(CURVE_POINTS * steps / max(1, steps[-1])), return_inverse=True, return_counts=True
    )
    thinned = [np.bincount(bins, column) / counts for column in (steps, seconds, values)]
    stale = in_training and is_stale(steps, values, end)
    return Curve(float(score), thinned[0], thinned[1], thinned[2], stale, end)


def _shortened(digests: str | None) -> str | None:
    return "+".join(each[:CODE_DIGITS] for each in digests.split("+")) if digests else None


@dataclass(eq=False)
class Record:
    name: str
    config: dict[str, Any]
    tags: list[str]
    status: str  # finished, failed, interrupted or unfinished
    steps: int  # how far it got
    created: float
    summary: dict[str, Any]
    read_rows: Callable[[str], Rows]
    list_metrics: Callable[[], set[str]]

    @property
    def code(self) -> str | None:
        """The first digits of its script's digest. If a resume ran another version, each one's, joined by +."""
        return _shortened(self.summary.get("code_sha256"))

    @property
    def env_code(self) -> str | None:
        """The same for a user's own environment and wrappers."""
        return _shortened(self.summary.get("env_sha256"))

    @property
    def env_id(self) -> str:
        return str(self.config["env_id"])

    @property
    def exp_name(self) -> str:
        return str(self.config["exp_name"])

    @property
    def seed(self) -> str:
        return str(self.config.get("seed", self.name))

    @property
    def stopped_early(self) -> bool:
        """On purpose: it is finished, though it may be shorter than the others."""
        return self.status == "finished" and self.summary.get("stop_reason") in EARLY_STOPS

    def number(self, key: str) -> float | None:
        value = self.summary.get(key)
        return float(value) if isinstance(value, int | float) and np.isfinite(value) else None

    def columns(self, metric: str) -> np.ndarray:  # [step, seconds and value; points]
        return standing_rows(self.read_rows(metric))

    def read_curve(self, metric: str) -> Curve | None:
        return make_curve(self.read_rows(metric), metric, self.steps)

    def scored_curve(self, metric: str) -> Curve | None:
        """A finished run's own score counts, since the events give episodes as they ended, and so short ones first."""
        if (curve := self.read_curve(metric)) is None:
            return None
        curve.evaluation = self.number(EVALUATIONS.get(metric, ""))
        if self.status == "finished" and (key := TRAINING_SCORES.get(metric, "")) in self.summary:
            if (score := self.number(key)) is None:
                curve.stale = True
            else:
                curve.score = score
        return curve
