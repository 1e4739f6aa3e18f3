"""Turn runs into one number: read a run's metric, scale it for its environment, and aggregate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.results.local_runs import read_run
from cleanrl_utils.results.records import PER_EPISODE, RETURN, TRAIN_RETURN, has_dried_up
from cleanrl_utils.store.events import FINAL_RETURNS
from cleanrl_utils.sweep.job import Job

AGGREGATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "average": fmean,
    "median": median,
    "max": max,
    "min": min,
}
RUNGS = 10  # a run is judged after each tenth of its steps


class Reading(NamedTuple):
    rungs: list[float | None]  # the score at each rung passed, short of the last; None where there is none to trust
    score: float  # as the run stands; NaN if it has not logged the metric
    stale: bool = False


@dataclass
class Objective:
    metric: str
    window: int
    aggregation: str
    targets: dict[str, tuple[float, float] | None]  # for each environment, the scores that count as 0 and 1

    def read(self, job: Job) -> Reading:
        """Until the end, the training return stands in for an evaluation."""
        folder = job.run_folder()
        if folder is None or not (run := read_run(folder, folder)):
            return Reading([], math.nan)
        rows = cache(run.columns)
        course = self.metric
        if course in (FINAL_RETURNS, "eval/mean_return", RETURN):
            course = TRAIN_RETURN if "train_return" in run.summary else RETURN
        reached = max([run.steps, *rows(course)[0][-1:], *rows("charts/SPS")[0][-1:]])

        def up_to(end: float, tag: str) -> np.ndarray:
            return rows(tag)[:, rows(tag)[0] <= end]

        def is_stale_at(end: float, tag: str) -> bool:
            episodes = RETURN if tag == TRAIN_RETURN else tag
            steps = up_to(end, episodes)[0]
            return episodes.endswith(PER_EPISODE) and len(steps) > 0 and has_dried_up(steps, end, self.window)

        rungs: list[float | None] = []
        total = float(run.config.get("total_timesteps") or math.inf)
        for end in (total * rung / RUNGS for rung in range(1, RUNGS)):
            if end < reached:
                values = up_to(end, course)[2]
                rungs.append(self._mean(values, course) if len(values) and not is_stale_at(end, course) else None)
        stale = not self.metric.startswith("eval/") and is_stale_at(reached, self.metric)
        return Reading(rungs, self._mean(rows(self.metric)[2], self.metric), stale)

    def _mean(self, values: np.ndarray, tag: str) -> float:
        window = 1 if tag == TRAIN_RETURN else self.window  # that is a mean already
        return float(values[-window:].mean()) if len(values) else math.nan

    def by_seed(self, jobs: Sequence[Job], scores: Sequence[float]) -> list[float]:
        """Each seed's aggregate over the environments."""
        seeds: dict[int, list[float]] = {}
        for job, score in zip(jobs, scores):
            low, high = self.targets[job.env_id] or (0, 1)
            seeds.setdefault(job.seed, []).append((score - low) / (high - low))
        return [AGGREGATIONS[self.aggregation](scaled) for scaled in seeds.values()]

    def value(self, jobs: Sequence[Job], scores: Sequence[float]) -> float:
        return fmean(self.by_seed(jobs, scores))

    def check_logged(self, job: Job) -> None:
        """For a finished run without a score: refuse a metric that no run of this script will have."""
        folder = job.run_folder()
        if folder is None or not (run := read_run(folder, folder)):
            raise UsageError(f"{job.name} left no run folder that can be found. Its log is {job.path('.log')}.")
        if self.metric not in (metrics := run.list_metrics()):
            hint = " Too few episodes ended: train for longer." if self.metric in (RETURN, TRAIN_RETURN) else ""
            raise UsageError(f"{folder} has no {self.metric}.{hint} Its metrics are: {', '.join(sorted(metrics))}.")

    def span(self, job: Job) -> tuple[float, float]:
        """The lowest and highest that a run scored on its way. If it hardly moved, its size sets the unit."""
        reading = self.read(job)
        scores = [score for score in (*reading.rungs, reading.score) if score is not None]
        low = float(np.nanmin(scores))
        return low, low + (max(float(np.nanmax(scores)) - low, 0.1 * abs(low)) or 1.0)
