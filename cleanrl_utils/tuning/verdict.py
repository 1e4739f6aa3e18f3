"""The end of a study. The best trial's score is the luckiest of many, so it meets the defaults on fresh seeds."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from ruamel.yaml import YAML
from scipy.stats import ttest_ind

from cleanrl_utils.base.files import replacing, write_bytes
from cleanrl_utils.base.markup import shell_line
from cleanrl_utils.base.progress import say
from cleanrl_utils.results import tables
from cleanrl_utils.results.aggregates import FEWEST_SEEDS
from cleanrl_utils.sweep.job import Job
from cleanrl_utils.tuning.objective import Objective
from cleanrl_utils.tuning.runner import Runner, failure
from cleanrl_utils.tuning.script import Flags, hyphenated


def constants(study: optuna.Study) -> Flags:
    """What `params_fn` gave every trial alike, such as the number of steps. The defaults are run with that too."""
    trials = [trial for trial in study.trials if "flags" in trial.user_attrs]

    def is_constant(name: str, value: Any) -> bool:
        same = all(trial.user_attrs["flags"].get(name) == value for trial in trials)
        renamed = any(all(trial.params.get(other) == value for trial in trials) for other in trials[0].params)
        return same and not renamed and name not in hyphenated(trials[0].params)

    best = study.best_trial.user_attrs["flags"]
    return {name: value for name, value in best.items() if name == "total-timesteps" or is_constant(name, value)}


def write_config(path: Path, flags: Mapping[str, Any]) -> None:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    with replacing(path) as temporary, temporary.open("wb") as file:
        writer.dump({name.replace("-", "_"): value for name, value in flags.items()}, file)


def write_trials(path: Path, study: optuna.Study) -> None:
    trials = study.trials
    names = list(dict.fromkeys(name for trial in trials for name in trial.user_attrs.get("flags", ())))
    rows: list[Sequence[object]] = [("trial", "state", "score", *names, "failure")]
    for trial in trials:
        values = [trial.user_attrs.get("flags", {}).get(name) for name in names]
        score = trial.value if trial.state.name == "COMPLETE" else None
        rows.append((trial.number, trial.state.name.lower(), score, *values, trial.user_attrs.get("failure")))
    write_bytes(path, tables.to_csv(rows).encode())


def conclusion(tuned: Sequence[float], defaults: Sequence[float], maximize: bool) -> str:
    """From each seed's score, by Welch's interval for a difference of means."""
    difference = fmean(tuned) - fmean(defaults)
    opening = f"Tuned less defaults: {difference:+.4g}"
    if min(len(tuned), len(defaults)) < FEWEST_SEEDS:
        return f"{opening}, with too few seeds for an interval, which needs {FEWEST_SEEDS}."
    if len(set(tuned)) == len(set(defaults)) == 1:
        return f"{opening}, on every seed."
    with warnings.catch_warnings(action="ignore"):  # of precision, where one side has the same score on every seed
        low, high = ttest_ind(tuned, defaults, equal_var=False).confidence_interval(0.95)
    if low <= 0 <= high:
        verdict = "These seeds do not tell them apart."
    else:
        verdict = f"The tuned settings are {'better' if (difference > 0) == maximize else 'worse'}."
    return f"{opening} (95% interval {low:+.4g} to {high:+.4g}). {verdict}"


def _scores(jobs: Sequence[Job], objective: Objective, notes: list[str]) -> dict[Job, float]:
    scores = {}
    for job in jobs:
        if job.state()["status"] != "finished":
            notes.append(f"{job.name} failed, with {failure(job)}")
        elif math.isfinite(score := objective.read(job).score):
            scores[job] = score
        else:
            notes.append(f"{job.name} failed: its {objective.metric} is {score}.")
    return scores


def _final_table(arms: Mapping[str, list[Job]], objective: Objective, maximize: bool, notes: list[str]) -> tables.Table:
    scores = {name: _scores(jobs, objective, notes) for name, jobs in arms.items()}
    rows = [
        [env_id, *(tables.score_cell([own[job] for job in own if job.env_id == env_id]) for own in scores.values())]
        for env_id in objective.targets
    ]
    if failed := [name for name in arms if len(scores[name]) < len(arms[name])]:
        notes.append(f"There is no verdict, since the table leaves out the failed runs of: {', '.join(failed)}.")
    else:
        seeds = {name: objective.by_seed(list(own), list(own.values())) for name, own in scores.items()}
        if any(objective.targets.values()):
            rows.append([f"{objective.aggregation} of the scaled scores", *map(tables.score_cell, seeds.values())])
        notes.append(conclusion(seeds["tuned"], seeds["defaults"], maximize))
    return tables.Table(f"{objective.metric} on fresh seeds: mean ± std", ["environment", *arms], rows)


def conclude(study: optuna.Study, runner: Runner, objective: Objective, seeds: Sequence[int]) -> None:
    best = study.best_trial
    folder = runner.folder
    flags = {"defaults": runner.fixed | constants(study), "tuned": runner.fixed | best.user_attrs["flags"]}
    write_config(folder / "best.yaml", flags["tuned"])
    counts = Counter(trial.state.name for trial in study.trials)
    notes = [
        f"Of {counts.total()} trials, {counts['COMPLETE']} were completed, {counts['PRUNED']} pruned and "
        f"{counts['FAIL']} failed. The best was trial {best.number}, with {best.value:.5g} on the tuning seeds."
    ]
    rows = [[name, str(flags["defaults"].get(name, "")), str(value)] for name, value in flags["tuned"].items()]
    shown = [tables.Table("Flags given", ["flag", *flags], rows)]
    if seeds:
        say(f"Running the defaults and trial {best.number} on the fresh seeds {seeds[0]} to {seeds[-1]}.")
        arms = {name: runner.jobs(own, name, seeds, "final") for name, own in flags.items()}
        runner.run_all([job for pair in zip(*arms.values()) for job in pair])
        shown.append(_final_table(arms, objective, study.direction.name == "MAXIMIZE", notes))
    for table in shown:
        tables.print_table(table)
    say("\n".join(notes))
    write_bytes(folder / "report.md", tables.to_markdown(shown, notes).encode())
    say(f"Wrote best.yaml, report.md and trials.csv in {folder}. To train with the best settings:")
    best_flags = {"config": folder / "best.yaml"} if "config" in runner.script.flags else flags["tuned"]
    say(f"  {shell_line([*runner.script.command(best_flags), '--env-id', runner.env_ids[0]])}")
