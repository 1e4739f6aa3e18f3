"""Tune a script's flags with Optuna, then run the best and the defaults on fresh seeds. Run it again to go on.

python -m cleanrl_utils.tuner --script cleanrl/ppo.py --env-ids CartPole-v1 --total-timesteps 50000 -- --num-envs 8
"""

import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from cleanrl_utils.base.errors import UsageError, exit_on_error, import_extra
from cleanrl_utils.base.progress import say
from cleanrl_utils.config.flags import flag, parse_flags
from cleanrl_utils.config.rules import Limit, NonNegativeInt, PositiveInt
from cleanrl_utils.results.records import RETURN, TRAIN_RETURN
from cleanrl_utils.results.targets import read_targets
from cleanrl_utils.store.events import FINAL_RETURNS
from cleanrl_utils.tuning.script import Flags, Script, flags_of
from cleanrl_utils.tuning.space import read_space, suggest, usual_space
from cleanrl_utils.tuning.study import Tuner, study_folder

__all__ = ["Args", "Tuner", "tune"]


@dataclass(kw_only=True)
class Args:
    """Tune a script's flags. Those after a lone -- go to the script, and are not tuned. Run it again to go on."""

    script: str  # the script's file
    env_ids: tuple[str, ...]  # environments to tune on
    total_timesteps: PositiveInt | None = None  # steps of each run; by default the script's
    space: tuple[str, ...] = ()  # what to tune, as gamma=0.9,0.99 learning-rate=1e-4:1e-2:log; by default the usual
    num_trials: PositiveInt = 30  # trials in the study; raise it to go on with a finished one
    num_seeds: PositiveInt = 2  # seeds of each trial on each environment
    start_seed: NonNegativeInt = 101  # the first of those
    final_seeds: NonNegativeInt = 5  # fresh seeds for the best settings and the defaults; 0 runs none
    prune: bool = True  # stop a trial whose latest score is below the median of the completed ones
    metric: str | None = None  # the TensorBoard tag to tune; by default the final evaluation's return
    metric_last_n_average_window: PositiveInt = 50  # a run scores the mean of this many last values
    direction: Literal["maximize", "minimize"] = "maximize"  # which way is better
    aggregation_type: Literal["average", "median", "max", "min"] = "average"  # over the environments
    target_scores: tuple[str, ...] = ()  # ENV=LOW,HIGH for each: its 0 and 1; by default the range of a default run
    study_name: str | None = None  # by default the script's name, and a hash of what is tuned and how it is scored
    studies_dir: str = "studies"  # folder that holds the studies' folders
    storage: str | None = None  # Optuna's database URL; by default study.db in the study's folder
    workers: PositiveInt = 1  # runs at once
    timeout: Limit | None = None  # seconds that a run may take before its trial fails
    executor: Literal["local", "slurm"] = "local"  # where the runs go

    slurm_partition: str | None = None  # Slurm partition
    slurm_account: str | None = None  # Slurm account
    slurm_cpus: PositiveInt | None = None  # cores for each run; by default 1
    slurm_gpus: NonNegativeInt | None = None  # GPUs for each run
    slurm_mem: str | None = None  # memory for each run, such as 4G
    slurm_time: str = "24:00:00"  # time for each run: minutes, H:MM:SS or D-H:MM:SS


def _default_metric(script: Script, fixed: Flags) -> str:
    if "eval-episodes" not in script.flags:  # not one of ours
        return RETURN
    return TRAIN_RETURN if str(fixed.get("eval-episodes")) == "0" else FINAL_RETURNS


def _default_name(args: Args, script: Script, *problem: Any) -> str:
    scoring = args.metric_last_n_average_window, args.direction, args.aggregation_type, args.target_scores
    text = json.dumps([args.env_ids, args.start_seed, args.num_seeds, scoring, problem], sort_keys=True, default=str)
    return f"{script.path.stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def tune(args: Args, script_words: Sequence[str] = ()) -> None:
    slurm = {name: value for name, value in asdict(args).items() if name.startswith("slurm_")}
    if args.executor != "slurm" and (given := [name for name in slurm if slurm[name] != getattr(Args, name)]):
        raise UsageError(f"{flag(given[0])} needs --executor slurm.")
    if not args.env_ids:
        raise UsageError("--env-ids needs an environment, such as Pendulum-v1.")
    optuna = import_extra("optuna", "tune")
    script = Script(args.script)
    fixed = flags_of(script_words) | ({"total-timesteps": args.total_timesteps} if args.total_timesteps else {})
    targets = read_targets(args.target_scores, args.env_ids)
    space = read_space(args.space)
    typed_flags = [word[2:].partition("=")[0].replace("_", "-") for word in script_words if word.startswith("--")]
    if both := [name for name in space if name in typed_flags]:
        raise UsageError(f"--{both[0]} is both tuned by --space and fixed after --. Take one of them out.")
    entries = args.space or usual_space(script.flags, typed_flags, script.action_kinds(fixed, args.env_ids))
    if not (space := read_space(entries)):
        raise UsageError(f"none of the usual flags of {args.script} is left to tune. Name some with --space.")
    script.check(space)
    metric = args.metric or _default_metric(script, fixed)
    name = args.study_name or _default_name(args, script, fixed, space, metric)
    database = study_folder(args.studies_dir, name) / "study.db"
    own_storage = import_extra("sqlalchemy", "tune").URL.create("sqlite", database=str(database))
    tuner = Tuner(
        script,
        metric,
        {env_id: targets.get(env_id) for env_id in args.env_ids},
        partial(suggest, space),
        args.direction,
        args.aggregation_type,
        args.metric_last_n_average_window,
        pruner=None if args.prune else optuna.pruners.NopPruner(),
        storage=args.storage or str(own_storage),
        study_name=name,
        flags=fixed,
        workers=args.workers,
        slurm={name.removeprefix("slurm_"): slurm[name] for name in slurm} if args.executor == "slurm" else None,
        timeout=args.timeout,
        start_seed=args.start_seed,
        final_seeds=args.final_seeds,
        scale_by_defaults=True,
        studies_dir=args.studies_dir,
        space=space,
    )
    say(f"Tuning {metric} over --space {' '.join(entries)}")
    tuner.tune(args.num_trials, args.num_seeds)


def main(words: list[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    tune(parse_flags(Args, words[:split]), words[split + 1 :])


if __name__ == "__main__":
    with exit_on_error():
        main(sys.argv[1:])
