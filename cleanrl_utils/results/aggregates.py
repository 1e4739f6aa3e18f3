"""Summaries across environments, with stratified bootstrap intervals (Agarwal et al. 2021, arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
BLOCK = 2**18  # scores resampled at a time, which bounds the memory
FEWEST_SEEDS = 3  # for an interval: on a typical environment
FEWEST_RUNS = 5  # and over all environments
Scores = Sequence[np.ndarray]  # for each environment, the scores of its seeds along the last axis


class Estimate(NamedTuple):
    statistic: str
    label: str
    value: float
    interval: tuple[float, float] | None  # 95%; None when there are too few seeds


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs."""
    pooled = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(-1)


def median(scores: Scores) -> np.ndarray:
    """Of the environments' means."""
    return np.median([seeds.mean(-1) for seeds in scores], axis=0)


def mean(scores: Scores) -> np.ndarray:
    return np.mean([seeds.mean(-1) for seeds in scores], axis=0)


def optimality_gap(scores: Scores) -> np.ndarray:
    """How far the runs fall short of 1, on average."""
    return 1 - mean([np.minimum(seeds, 1) for seeds in scores])


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the share of runs above it, with each environment weighted alike."""
    return np.mean([(seeds[..., None] > thresholds).mean(-2) for seeds in scores], axis=0)


SUMMARIES = {"median": median, "interquartile mean": interquartile_mean, "mean": mean, "optimality gap": optimality_gap}


def _share_won(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The share of pairs with x > y. In a stable sort of both, an x comes after the other x and the y that it beats."""
    count = x.shape[-1]
    order = np.argsort(np.concatenate([x, y], axis=-1), axis=-1, kind="stable")
    places = ((order < count) * np.arange(order.shape[-1])).sum(-1)
    return (places - count * (count - 1) // 2) / (count * y.shape[-1])


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """The chance that a run of `first` beats one of `second` on a random environment. A tie counts half."""
    return np.mean([(1 + _share_won(x, y) - _share_won(y, x)) / 2 for x, y in zip(first, second)], axis=0)


def has_enough_seeds(scores: Scores) -> bool:
    counts = [len(seeds) for seeds in scores]
    return float(np.median(counts)) >= FEWEST_SEEDS and sum(counts) >= FEWEST_RUNS


def resampled_range(statistic: Callable[..., np.ndarray], *methods: Scores) -> np.ndarray:
    """The middle 95% of a statistic. Seeds are drawn again within each environment, and apart for each method."""
    rng = np.random.default_rng(0)
    block = max(1, BLOCK // sum(len(seeds) for method in methods for seeds in method))
    values = []
    for done in range(0, RESAMPLES, block):
        count = min(block, RESAMPLES - done)
        values.append(statistic(*([rng.choice(seeds, (count, len(seeds))) for seeds in method] for method in methods)))
    return np.percentile(np.concatenate(values), [2.5, 97.5], axis=0)


def usable_interval(estimate: Estimate) -> tuple[float, float] | None:
    """An interval of no width is not certainty: the resamples can only repeat the seeds that were run."""
    interval = estimate.interval
    return interval if interval and interval[1] - interval[0] > 1e-9 else None


def interval_text(estimate: Estimate) -> str:
    if interval := usable_interval(estimate):
        return "{:.3f} to {:.3f}".format(*interval)
    return "needs more seeds: all resamples agree" if estimate.interval else "needs more seeds"


def estimate(name: str, label: str, statistic: Callable[..., np.ndarray], *methods: Scores) -> Estimate:
    interval = tuple(resampled_range(statistic, *methods).tolist()) if all(map(has_enough_seeds, methods)) else None
    return Estimate(name, label, float(statistic(*methods)), interval)
