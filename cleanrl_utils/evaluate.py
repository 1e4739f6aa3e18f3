"""Play episodes with a trained policy and report their returns.

python -m cleanrl_utils.evaluate RUN_DIR --episodes 10 --json
"""

import json
import sys
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from cleanrl_utils.base.errors import exit_on_error, warn
from cleanrl_utils.base.progress import figure
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.config.rules import PositiveInt
from cleanrl_utils.policy.evaluation import Evaluation, evaluate_policy
from cleanrl_utils.policy.trained import PolicyArgs, open_trained
from cleanrl_utils.spaces.nesting import is_named


@dataclass(kw_only=True)
class Args(PolicyArgs):
    """Play episodes with a trained policy and report their returns."""

    episodes: PositiveInt = 10  # episodes to play
    deterministic: bool = True  # take the likeliest action; --no-deterministic samples, as training does
    max_steps: PositiveInt | None = None  # cap on an episode; by default the run's own
    success_at: Literal["last", "any"] | None = None  # the steps at which success counts; by default the run's own
    log_info: tuple[str, ...] = ()  # keys of the environment's info, to report each episode's last and mean value
    json: bool = False  # print {"mean", "std", "returns", "success_rate"}, with "info" if asked, and nothing else


def evaluate(args: Args) -> Evaluation:
    trained = open_trained(args)
    task = trained.args
    task.log_info = args.log_info
    max_steps, success_at = args.max_steps or task.eval_max_steps, args.success_at or task.success_at
    with own_random_streams(task.seed), closing(trained.make_env()) as env:
        result = evaluate_policy(
            trained.policy, env, args.episodes, task.seed, max_steps, args.deterministic, success_at, args.log_info
        )
    if unseen := [key for key in args.log_info if not any(is_named(name, [key]) for name in result.info)]:
        warn(f"--log-info: no step's info had {' or '.join(unseen)}. Check the spelling.")
    is_same_task = task.env_id == trained.checkpoint["config"]["env_id"]
    result.reports_success = is_same_task and trained.checkpoint["metrics"].get("success_rate") is not None
    return result


def _over_episodes(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{figure(fmean(known))} ({figure(min(known))} to {figure(max(known))})"


def main(args: Args) -> None:
    with redirect_stdout(sys.stderr):  # an environment's own printing stays out of the result
        result = evaluate(args)
    if args.json:
        names = ["mean", "std", "returns", "success_rate"] + ["info"] * bool(args.log_info)
        print(json.dumps({name: getattr(result, name) for name in names}))
        if result.capped:
            warn(f"Return: {result}")
    else:
        print(f"Return: {result}")
        for name, values in result.info.items():
            print(f"{name}: last {_over_episodes(values['last'])}, mean {_over_episodes(values['mean'])}")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
