"""Decide which score ranks the curves, and say so. A stale training score ranks a fast learner below a slow one."""

from itertools import combinations, zip_longest
from typing import Literal

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.results import aggregates
from cleanrl_utils.results.aggregates import Estimate, estimate, interval_text
from cleanrl_utils.results.selection import Comparison, Kind
from cleanrl_utils.results.tables import Table, to_csv

Scaled = dict[str, list[np.ndarray]]  # a curve's label -> for each environment, its seeds' scores from 0 to 1


def _scaled(comparison: Comparison, labels: list[str], env_ids: list[str], kind: Kind) -> Scaled:
    """Empty if a run lacks this kind of score."""
    scores: Scaled = {}
    for env_id in env_ids:
        raw = {label: np.array(comparison.scores(env_id, label, kind)) for label in labels}
        pooled = np.concatenate(list(raw.values()))
        if len(pooled) < sum(len(comparison.cells[env_id, label]) for label in labels):
            return {}
        low, high = comparison.targets.get(env_id, (pooled.min(), pooled.max()))
        for label, values in raw.items():
            scaled = (values - low) / (high - low) if high != low else np.full(len(values), 0.5)
            scores.setdefault(label, []).append(scaled)
    return scores


def _estimates(scores: Scaled) -> list[Estimate]:
    labels = list(scores)
    found = [estimate("interquartile mean", label, aggregates.interquartile_mean, scores[label]) for label in labels]
    for old, new in combinations(labels, 2):
        if len(labels) <= 4 or old == labels[0]:  # many curves are each set against the first alone
            names = "probability of improvement", f"{new} over {old}"
            found.append(estimate(*names, aggregates.probability_of_improvement, scores[new], scores[old]))
    return found


def _figures(each: Estimate | None) -> tuple[float | None, ...]:
    return (each.value, *(aggregates.usable_interval(each) or (None, None))) if each else (None, None, None)


class Ranking:
    """Aggregates over the curves that have any run, and the environments that all of those have."""

    def __init__(self, comparison: Comparison, rank_by: Literal["auto"] | Kind, notes: list[str]) -> None:
        self.comparison = comparison
        labels = [label for label in comparison.labels if any(label == own for _, own in comparison.cells)]
        self.env_ids = [env for env in comparison.env_ids if all((env, label) in comparison.cells for label in labels)]
        self.stale = any(comparison.is_stale(env_id, label) for env_id in self.env_ids for label in labels)
        kinds: list[Kind] = ["training", "evaluation"]
        scores = {kind: _scaled(comparison, labels, self.env_ids, kind) for kind in kinds}
        if rank_by == "evaluation" and self.env_ids and not scores["evaluation"]:
            raise UsageError(f"--rank-by evaluation: some runs have no final evaluation of {comparison.metric}.")
        fitting: Kind = "evaluation" if self.stale and scores["evaluation"] else "training"
        self.kind = fitting if rank_by == "auto" else rank_by  # behind the figures and the LaTeX table's last row
        self.scores = scores[self.kind]
        self.estimates = {kind: _estimates(scores[kind]) for kind in kinds}
        self.summaries = [
            estimate(name, label, statistic, own)
            for name, statistic in aggregates.SUMMARIES.items()
            for label, own in self.scores.items()
        ]

        if empty := [label for label in comparison.labels if label not in labels]:
            notes.append(f"Left out of the aggregates, with no run to compare: {', '.join(empty)}.")
        if left_out := [env_id for env_id in comparison.env_ids if env_id not in self.env_ids]:
            notes.append(f"Left out of the aggregates, for a missing cell: {', '.join(left_out)}.")
        if self.stale and self.kind == "evaluation":
            notes.append("The curves are ranked by the final evaluation, since some training scores are stale.")
        elif self.stale:
            notes.append("Do not rank the curves by stale scores. Train for longer, or compare final evaluations.")
        if not all(map(aggregates.has_enough_seeds, self.scores.values())):
            notes.append(
                f"There are too few seeds for an interval, which needs {aggregates.FEWEST_SEEDS} on each environment "
                f"and {aggregates.FEWEST_RUNS} runs of each curve in all."
            )

    def name_of(self, kind: Kind) -> str:
        return "final evaluation" if kind == "evaluation" else "stale " * self.stale + "training score"

    def tables(self) -> list[Table]:
        """The ranking's own comes first, and stands alone if some score is stale."""
        scale = "scaled by --target-scores" if self.comparison.targets else "worst run 0, best run 1"
        title = f"Across the {len(self.env_ids)} of {len(self.comparison.env_ids)} environments that every curve has"
        header = ["statistic", "curve", "estimate", "95% interval"]
        tables = []
        for kind, estimates in sorted(self.estimates.items(), key=lambda item: item[0] != self.kind):
            rows = [[each.statistic, each.label, f"{each.value:.3f}", interval_text(each)] for each in estimates]
            if rows and (kind == self.kind or not self.stale):
                tables.append(Table(f"{title} ({scale}), by {self.name_of(kind)}", header, rows))
        return tables

    def aggregates_csv(self) -> str:
        header = "statistic", "label", "estimate", "low", "high", "eval_estimate", "eval_low", "eval_high", "stale"
        pairs = zip_longest(self.estimates["training"], self.estimates["evaluation"])
        rows = [(each.statistic, each.label, *_figures(each), *_figures(other), self.stale) for each, other in pairs]
        return to_csv([header, *rows])

    def intervals_csv(self) -> str:
        rows = [(each.statistic, each.label, self.kind, *_figures(each)) for each in self.summaries]
        return to_csv([("statistic", "label", "score", "estimate", "low", "high"), *rows])
