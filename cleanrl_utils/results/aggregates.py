"""Summaries across environments, with stratified bootstrap intervals (Agarwal et al. 2021, arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cleanrl_utils.results.selection import Comparison

RESAMPLES = 2000
Scores = Sequence[np.ndarray]  # for each environment, the scores of its seeds along the last axis


class Estimate(NamedTuple):
    statistic: str
    label: str
    value: float
    interval: tuple[float, float] | None  # 95%; None when there is no second seed to resample


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs."""
    pooled = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(-1)


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """The chance that a run of `first` beats one of `second` on a random environment. A tie counts half."""
    wins = [(np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) + 1) / 2 for x, y in zip(first, second)]
    return np.mean(wins, axis=0)


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores) -> tuple[float, float] | None:
    """Seeds are drawn again within each environment, and independently for each method."""
    if any(all(len(scores) == 1 for scores in method) for method in methods):
        return None
    rng = np.random.default_rng(0)
    samples = [[rng.choice(scores, (RESAMPLES, len(scores))) for scores in method] for method in methods]
    low, high = np.percentile(statistic(*samples), [2.5, 97.5])
    return float(low), float(high)


def aggregate(comparison: Comparison) -> tuple[list[str], list[Estimate]]:
    """The environments that every curve has, and estimates over them. There, the worst run scores 0 and the best 1."""
    labels, cells = comparison.labels, comparison.cells
    env_ids = [env_id for env_id in comparison.env_ids if all((env_id, label) in cells for label in labels)]
    if not env_ids:
        return [], []
    scores: dict[str, list[np.ndarray]] = {label: [] for label in labels}
    for env_id in env_ids:
        raw = [np.array([curve.score for curve in cells[env_id, label]]) for label in labels]
        low, high = np.concatenate(raw).min(), np.concatenate(raw).max()
        for label, values in zip(labels, raw):
            scores[label].append((values - low) / (high - low) if high > low else np.full(len(values), 0.5))
    estimates = [
        Estimate("interquartile mean", label, float(interquartile_mean(values)), bootstrap(interquartile_mean, values))
        for label, values in scores.items()
    ]
    for old, new in combinations(labels, 2):
        if len(labels) <= 4 or old == labels[0]:  # many curves are each set against the first alone
            value = float(probability_of_improvement(scores[new], scores[old]))
            interval = bootstrap(probability_of_improvement, scores[new], scores[old])
            estimates.append(Estimate("probability of improvement", f"{new} over {old}", value, interval))
    return env_ids, estimates
