"""Say whether a change to a continuous script is better, on ten tasks and the tuning seeds.

python benchmark/panel.py --candidates "--gae-lambda 0.8" ../other/cleanrl/ppo_continuous_action.py --workers 2

A candidate, like the baseline, is flags, a script, or a script and then flags. Each runs from a frozen copy of the
checkout that holds its script. A finished run is used again for as long as its code and its flags stay the same.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from studies.frozen import PACKAGES, code_in, digest_of, freeze, importing_from
from studies.tasks import FIRST_TUNING_SEED, PANEL

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.files import cache_folder
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results import aggregates
from cleanrl_utils.results.local_runs import local_runs
from cleanrl_utils.results.records import RETURN
from cleanrl_utils.results.tables import Table, print_table
from cleanrl_utils.sweep.grid import split_words
from cleanrl_utils.sweep.history import is_done
from cleanrl_utils.sweep.job import Job, Settings
from cleanrl_utils.sweep.local import run_locally
from cleanrl_utils.sweep.view import report

ROOT = Path(__file__).resolve().parent.parent
MAIN_SCRIPT = ROOT / "cleanrl/ppo_continuous_action.py"


@dataclass(kw_only=True)
class Args:
    """Compare changes with a baseline on the panel of tasks."""

    candidates: tuple[str, ...] = ()  # each in quotes: flags, a script, or a script and then flags
    baseline: str = ""  # in the same form; by default this checkout's main script on its defaults
    env_ids: tuple[str, ...] = tuple(PANEL)  # some of the panel's tasks
    num_seeds: int = 3  # seeds for each task, from 101
    steps: int | None = None  # steps of every run, in place of each task's own
    workers: int = 1  # jobs at once, each on one core; 0 only shows what has been run
    runs_dir: str = str(cache_folder() / "panel")  # folder of the frozen code and the run folders


class Arm(NamedTuple):
    label: str
    command: tuple[str, ...]
    folder: Path  # of its runs


class Outcome(NamedTuple):
    """Each is [tasks, seeds], and NaN where no run has finished."""

    returns: np.ndarray
    seconds: np.ndarray


def make_arm(label: str, text: str, runs: Path) -> Arm:
    words = split_words(text, "a candidate")
    script, flags = MAIN_SCRIPT, words
    if words and not words[0].startswith("-"):
        script, flags = Path(words[0]).expanduser().resolve(), words[1:]
    if not script.is_file():
        raise UsageError(f'{words[0]} is no script. Give flags, a script or both, as in "my_ppo.py --gamma 0.99".')
    checkout = next((folder for folder in script.parents if (folder / "cleanrl_utils").is_dir()), ROOT)
    name = script.relative_to(checkout).as_posix() if script.is_relative_to(checkout) else script.name
    copy = freeze(code_in(checkout, PACKAGES) | {name: script.read_bytes()}, runs)
    named_files = [Path(word.rpartition("=")[2]) for word in flags]
    contents = [path.read_bytes() for path in named_files if path.is_file()]
    command = (*importing_from(copy), "python", str(copy / name), *flags)
    return Arm(label, command, runs / digest_of([command, contents]))


def steps_of(env_id: str, args: Args) -> int:
    return args.steps or PANEL[env_id].steps


def seeds_of(args: Args) -> range:
    return range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + args.num_seeds)


def job_of(arm: Arm, env_id: str, seed: int, args: Args) -> Job:
    steps = str(steps_of(env_id, args))
    command = (*arm.command, "--total-timesteps", steps, "--eval-episodes", "0", "--runs-dir", str(arm.folder / steps))
    return Job(command, env_id, seed, arm.folder.parent / ".benchmark", arm.label)


def outcome_of(arm: Arm, args: Args) -> Outcome:
    returns, seconds = np.full((2, len(args.env_ids), args.num_seeds), np.nan)
    for row, env_id in enumerate(args.env_ids):
        runs = local_runs(arm.folder / str(steps_of(env_id, args)), [])
        finished = {run.seed: run for run in runs if run.env_id == env_id and run.status == "finished"}
        for column, seed in enumerate(seeds_of(args)):
            run = finished.get(str(seed))
            if run and (curve := run.read_curve(RETURN)):
                returns[row, column] = curve.score
                seconds[row, column] = run.summary["wall_seconds"]
    return Outcome(returns, seconds)


def mean_of(scores: np.ndarray) -> aggregates.Estimate:
    """The mean of [tasks, seeds], with its interval. Resampling n seeds finds only (n - 1) / n of their variance."""
    seeds = scores.shape[1]
    centres = scores.mean(1, keepdims=True)
    widened = centres + (scores - centres) * np.sqrt(seeds / max(1, seeds - 1))
    return aggregates.estimate("mean", "", aggregates.mean, list(widened))


def verdict_on(difference: aggregates.Estimate) -> str:
    low, high = aggregates.usable_interval(difference) or (0, 0)
    if low > 0:
        return "better"
    return "worse" if high < 0 else "not shown to differ"


def task_table(outcomes: Mapping[str, Outcome], args: Args) -> Table:
    def cell(returns: np.ndarray) -> str:
        return ", ".join("missing" if np.isnan(value) else f"{value:.0f}" for value in returns)

    rows = [
        [env_id, f"{steps_of(env_id, args):,}", *(cell(outcome.returns[row]) for outcome in outcomes.values())]
        for row, env_id in enumerate(args.env_ids)
    ]
    return Table(f"Training returns of seeds from {FIRST_TUNING_SEED}", ["task", "steps", *outcomes], rows)


def summary_table(outcomes: Mapping[str, Outcome], env_ids: Sequence[str]) -> Table:
    """A column for each arm. Differences are taken from the first, between runs of the same task and seed."""
    good_scores = np.array([[PANEL[env_id].good_score] for env_id in env_ids])
    baseline = next(iter(outcomes.values()))
    columns = []
    for outcome in outcomes.values():
        scores = outcome.returns / good_scores
        mean = mean_of(scores)
        task, seed = np.unravel_index(scores.argmin(), scores.shape)
        column = {
            "mean": f"{mean.value:.3f} ({aggregates.interval_text(mean)})",
            "mean of each task's worst seed": f"{scores.min(1).mean():.3f}",
            "worst run": f"{scores.min():.3f} ({env_ids[task]}, seed {FIRST_TUNING_SEED + seed})",
            "core-minutes of training": f"{outcome.seconds.sum() / 60:.1f}",
        }
        if outcome is not baseline:
            difference = mean_of(scores - baseline.returns / good_scores)
            column["time over the baseline's"] = f"{outcome.seconds.sum() / baseline.seconds.sum():.2f}"
            column["difference"] = f"{difference.value:+.3f} ({aggregates.interval_text(difference)})"
            column["verdict"] = verdict_on(difference)
        columns.append(column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[-1]]
    title = f"Shares of a good score on {len(env_ids)} of the {len(PANEL)} tasks, with 95% intervals"
    return Table(title, ["", *outcomes], rows)


def parse_args(words: Sequence[str]) -> Args:
    """A quoted "--gamma 0.99" is a value. The space before it keeps it from being read as a flag of the panel."""
    return parse_flags(Args, [f" {word}" if re.match(r"--[\w-]+ ", word) else word for word in words])


def check(args: Args) -> None:
    if not args.env_ids or set(args.env_ids) - set(PANEL) or len(set(args.env_ids)) < len(args.env_ids):
        raise UsageError(f"--env-ids takes some of these, each once: {' '.join(PANEL)}")
    if args.num_seeds < 1 or args.workers < 0 or (args.steps is not None and args.steps < 1):
        raise UsageError("--num-seeds and --steps must be 1 or more, and --workers 0 or more.")


def main(args: Args) -> bool:
    """Return whether every run has a score. Leaving out a run that failed would flatter its arm."""
    check(args)
    runs = Path(args.runs_dir).expanduser().absolute()
    texts = {"baseline": args.baseline} | {text.strip(): text for text in args.candidates}
    arms = [make_arm(label, text, runs) for label, text in texts.items()]
    # The arms take turns, so that a change in the machine's speed falls on all alike.
    jobs = [job_of(arm, env_id, seed, args) for seed in seeds_of(args) for env_id in args.env_ids for arm in arms]
    to_run = [job for job in dict.fromkeys(jobs) if not is_done(job)]
    if to_run and args.workers:
        (runs / ".benchmark").mkdir(exist_ok=True)
        with StopSignals() as signals:
            signals.held = True
            run_locally(to_run, Settings(threads=1), args.workers, signals)
        if not all(map(is_done, to_run)):
            report(to_run)
    outcomes = {arm.label: outcome_of(arm, args) for arm in arms}
    print_table(task_table(outcomes, args))
    if any(np.isnan(outcome.returns).any() for outcome in outcomes.values()):
        print("There is no verdict while runs are missing. Finish them, or give fewer --env-ids or --num-seeds.")
        return False
    print_table(summary_table(outcomes, args.env_ids))
    return True


if __name__ == "__main__":
    with exit_on_error():
        raise SystemExit(0 if main(parse_args(sys.argv[1:])) else 1)
