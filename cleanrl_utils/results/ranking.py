"""Decide which score ranks the curves, and say so. A stale training score ranks a fast learner below a slow one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.results import aggregates
from cleanrl_utils.results.aggregates import Estimate, Kind
from cleanrl_utils.results.selection import Comparison
from cleanrl_utils.results.tables import Table, aggregate_table


@dataclass
class Ranking:
    kind: Kind  # the score behind the figures and the LaTeX table's last row
    stale: bool  # whether some training score in the aggregates is
    scores: dict[str, list[np.ndarray]]  # of that kind, normalised
    estimates: dict[Kind, list[Estimate]]
    tables: list[Table]
    notes: list[str]

    @property
    def score_name(self) -> str:
        return _name(self.kind, self.stale)


def _name(kind: Kind, stale: bool) -> str:
    return "final evaluation" if kind == "evaluation" else "stale training score" if stale else "training score"


def rank(comparison: Comparison, rank_by: Literal["auto", "training", "evaluation"]) -> Ranking:
    labels, env_ids = aggregates.shared_cells(comparison)
    kinds: tuple[Kind, ...] = "training", "evaluation"
    estimates = {kind: aggregates.aggregate(comparison, kind) for kind in kinds}
    stale = any(comparison.is_stale(env_id, label) for env_id in env_ids for label in labels)
    if rank_by == "evaluation" and env_ids and not estimates["evaluation"]:
        raise UsageError(f"--rank-by evaluation: some runs have no final evaluation of {comparison.metric}.")
    fitting: Kind = "evaluation" if stale and estimates["evaluation"] else "training"
    chosen = fitting if rank_by == "auto" else rank_by

    notes = []
    if empty := [label for label in comparison.labels if label not in labels]:
        notes.append(f"Left out of the aggregates, with no run to compare: {', '.join(empty)}.")
    if left_out := [env_id for env_id in comparison.env_ids if env_id not in env_ids]:
        notes.append(f"Left out of the aggregates, for a missing cell: {', '.join(left_out)}.")
    if stale and chosen == "evaluation":
        notes.append("The curves are ranked by the final evaluation, since some training scores are stale.")
    elif stale:
        notes.append("Do not rank the curves by stale scores. Train for longer, or compare final evaluations.")
    if any(estimate.interval is None for estimate in estimates[chosen]):
        notes.append(
            f"There are too few seeds for an interval, which needs {aggregates.FEWEST_SEEDS} on each environment "
            f"and {aggregates.FEWEST_RUNS} runs of each curve in all."
        )

    shown = [chosen] if stale else sorted(kinds, key=lambda kind: kind != chosen)
    scale = "scaled by --target-scores" if comparison.targets else "worst run 0, best run 1"
    tables = [
        aggregate_table(env_ids, estimates[kind], len(comparison.env_ids), _name(kind, stale), scale)
        for kind in shown
        if estimates[kind]
    ]
    return Ranking(chosen, stale, aggregates.normalized_scores(comparison, chosen), estimates, tables, notes)
