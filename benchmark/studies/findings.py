"""Figures that are worked out from a study's rows: the ablation's effects, a suite's mean, the race to a return."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean, stdev

import numpy as np
from studies.runner import Row, key_of

from cleanrl_utils.results.tables import Table


def main_effects(rows: Sequence[Row], env_id: str) -> np.ndarray:
    """For each choice, the mean score of the arms that take it less that of the rest, in per cent of the best score."""
    runs = [row for row in rows if row["env_id"] == env_id]
    scores = np.array([float(run["train_return"]) for run in runs])
    taken = np.array([[digit == "1" for digit in run["label"]] for run in runs])
    return np.array([scores[on].mean() - scores[~on].mean() for on in taken.T]) * 100 / scores.max()


def mean_and_error(tasks: Sequence[float]) -> str:
    """The standard error is over the tasks, as those, not the seeds, are what a new task is drawn from."""
    return f"{fmean(tasks):+.0f} ± {stdev(tasks) / len(tasks) ** 0.5:.0f}"


def effects_table(rows: Sequence[Row], env_ids: Sequence[str], choices: Sequence[str]) -> Table:
    effects = np.array([main_effects(rows, env_id) for env_id in env_ids]).T  # [choices, environments]
    cells = [[name, mean_and_error(row), *(f"{round(x):+d}" for x in row)] for name, row in zip(choices, effects)]
    names = [env_id.removeprefix("dm_control/").rpartition("-")[0] for env_id in env_ids]
    return Table("effects", ["choice", "mean", *names], cells)


def worth_table(rows: Sequence[Row], labels: Sequence[str]) -> Table:
    """What is lost by each arm against the first, between runs of the same task and seed.

    A loss is in per cent of the size of the task's best score.
    """
    score = {key_of(row): float(row["train_return"]) for row in rows if row["status"] == "finished"}
    best = {env_id: max(value for key, value in score.items() if key[1] == env_id) for _, env_id, _ in score}
    cells = []
    for label in labels[1:]:
        losses = defaultdict(list)
        for (own, env_id, seed), value in score.items():
            if own == label and (labels[0], env_id, seed) in score:
                losses[env_id].append((score[labels[0], env_id, seed] - value) * 100 / (abs(best[env_id]) or 1))
        if len(losses) > 1:
            means, pairs = [fmean(task) for task in losses.values()], np.concatenate(list(losses.values()))
            cells.append([label, mean_and_error(means), str((pairs > 0).sum()), str((pairs < 0).sum())])
    return Table("worth", ["instead", "loss, per cent", "pairs where it is worse", "better"], cells)


def suite_mean(
    rows: Sequence[Row], published: Mapping[str, float], peer: str = "CleanRL", column: str = "train_return"
) -> str:
    """Over the tasks that are finished, on both sides, so that part of a suite is never set against the whole."""
    finished = [row for row in rows if row["status"] == "finished"]
    ours = {
        env_id: fmean(float(row[column]) for row in finished if row["env_id"] == env_id)
        for env_id in {row["env_id"] for row in finished}
    }
    return (
        f"Over {len(ours)} of the {len(published)} tasks, our mean is **{fmean(ours.values()):.0f}** and {peer}'s "
        f"is {fmean(published[env_id] for env_id in ours):.0f}. "
        f"Ours is the higher score on {sum(score > published[env_id] for env_id, score in ours.items())} of them.\n"
    )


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
