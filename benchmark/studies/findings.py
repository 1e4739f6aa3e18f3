"""Figures that are worked out from a study's rows: a suite's mean, and the races to a return and against the clock."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from studies.rows import Row

from cleanrl_utils.results.tables import Table


class Means(NamedTuple):
    tasks: int
    ours: float
    theirs: float
    wins: int  # tasks on which ours is the higher score


def suite_means(rows: Sequence[Row], published: Mapping[str, float], column: str) -> Means | None:
    """Over the tasks that both sides have, so that part of a suite is never set against the whole."""
    finished = [row for row in rows if row["status"] == "finished" and row["env_id"] in published]
    ours = {
        env_id: fmean(float(row[column]) for row in finished if row["env_id"] == env_id)
        for env_id in {row["env_id"] for row in finished}
    }
    if not ours:
        return None
    wins = sum(score > published[env_id] for env_id, score in ours.items())
    return Means(len(ours), fmean(ours.values()), fmean(published[env_id] for env_id in ours), wins)


def time_to_reach(target: float, runs: Sequence[Row], curves: Sequence[Row]) -> tuple[float, float] | None:
    """The step at which the runs' mean curve first reaches `target`, and their mean time from launch to that step."""
    grid = np.arange(0, min(int(run["steps"]) for run in runs) + 1, 1000)
    seconds, returns = [], []
    for run in runs:
        own = [row for row in curves if (row["label"], row["seed"]) == (run["label"], run["seed"])]
        steps, times, values = np.array([[float(row[name]) for name in ("step", "seconds", "return")] for row in own]).T
        seconds.append(float(run["launch_seconds"]) + np.interp(grid, steps, times))
        returns.append(np.interp(grid, steps, values))
    reached = np.flatnonzero(np.mean(returns, 0) >= target)
    return (grid[reached[0]], np.mean(seconds, 0)[reached[0]]) if len(reached) else None


def race_table(rows: Sequence[Row], curves: Sequence[Row], peer: str, labels: Sequence[str]) -> Table:
    """How long each arm takes to reach the peer's final return. A resumed run has no launch time, and is left out."""
    timed = [row for row in rows if row["status"] == "finished" and row.get("launch_seconds")]
    runs = {label: [row for row in timed if row["label"] == label] for label in (peer, *labels)}
    if not runs[peer]:
        return Table("race", [], [])
    target = fmean(float(run["train_return"]) for run in runs[peer])
    results, cells = {label: time_to_reach(target, own, curves) for label, own in runs.items() if own}, []
    for label, result in results.items():
        figures = [f"{result[0]:,.0f}", f"{result[1]:.1f}"] if result else ["not reached", ""]
        ratio = f"{peers[1] / result[1]:.1f}" if result and (peers := results[peer]) else ""
        cells.append([label, str(len(runs[label])), *figures, ratio])
    return Table(
        "race", [f"to a return of {target:,.0f}", "seeds", "steps", "seconds from launch", "times less"], cells
    )


def clock_table(rows: Sequence[Row], env_ids: Sequence[str], labels: Sequence[str]) -> Table:
    """Evaluations when the time is up. The usual score would span a slow contender's whole run, from its start."""
    cells = []
    for env_id, label in product(env_ids, labels):
        runs = [row for row in rows if (row["env_id"], row["label"], row["status"]) == (env_id, label, "finished")]
        if not runs:
            cells.append([env_id, label, "", "", "not run", ""])
            continue
        steps, seconds, scores = ([float(run[n]) for run in runs] for n in ("steps", "wall_seconds", "eval_return"))
        means = [f"{fmean(column):,.0f}" for column in (steps, seconds, scores)]
        cells.append([env_id, label, *means, ", ".join(f"{score:.0f}" for score in scores)])
    return Table("clock", ["environment", "contender", "steps", "seconds", "evaluation", "each seed"], cells)
