"""Play episodes with a trained policy and report their returns.

python -m cleanrl_utils.evaluate RUN_DIR --episodes 10 --json
"""

import copy
import functools
import json
import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from cleanrl_utils.base.errors import UsageError, exit_on_error, warn
from cleanrl_utils.base.progress import figure
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.config.rules import PositiveInt
from cleanrl_utils.config.run_args import laid_over
from cleanrl_utils.envs.copies import SideBySide
from cleanrl_utils.multi_agent.lineup import Lineup
from cleanrl_utils.multi_agent.matches import RANDOM, Match, as_opponent, play_match
from cleanrl_utils.policy import grid
from cleanrl_utils.policy.evaluation import Evaluation, evaluate_policy
from cleanrl_utils.policy.trained import PolicyArgs, Trained, check_output, open_trained
from cleanrl_utils.spaces.nesting import is_named
from cleanrl_utils.store.checkpoint import checkpoint_path


@dataclass(kw_only=True)
class Args(PolicyArgs):
    """Play episodes with a trained policy and report their returns."""

    episodes: PositiveInt = 10  # episodes to play; against an opponent, from each side
    opponent: str | None = None  # for a game: random, or another run; by default random, after self-play
    deterministic: bool = True  # take the likeliest action; --no-deterministic samples, as training does
    max_steps: PositiveInt | None = None  # cap on an episode; by default the run's own
    success_at: Literal["last", "any"] | None = None  # the steps at which success counts; by default the run's own
    log_info: tuple[str, ...] = ()  # keys of the environment's info, to report each episode's last and mean value
    grid: tuple[str, ...] = ()  # evaluate at each mix of the environment's arguments: friction=0.4,1 mass=1,1.5
    out: str | None = None  # the grid's picture, a .png, .svg or .pdf; by default grid.png in the run's folder
    overwrite: bool = False  # replace --out if it exists
    json: bool = False  # print {"mean", "std", "returns", "success_rate"}, with "info" or "seats", and nothing else


def evaluate(args: Args) -> Evaluation:
    trained = open_trained(args)
    return _evaluate(args, trained, trained.args)


def _evaluator(args: Args, policy: Any) -> Callable[..., Evaluation]:
    """`evaluate_policy`, or for a game against an opponent, what takes the same arguments."""
    if not isinstance(policy, Lineup):
        if args.opponent is not None:
            raise UsageError("--opponent is for a run of ppo_multi_agent.py. Leave it out.")
    elif args.opponent not in (None, "random"):
        other = open_trained(replace(args, run_dir=str(args.opponent))).policy
        return functools.partial(play_match, [as_opponent(other, policy)])
    elif args.opponent or policy.self_play:
        return functools.partial(play_match, [RANDOM])
    return evaluate_policy


def _evaluate(args: Args, trained: Trained, task: Any) -> Evaluation:
    task.log_info = args.log_info
    max_steps, success_at = args.max_steps or task.eval_max_steps, args.success_at or task.success_at
    play, settings = _evaluator(args, trained.policy), (args.episodes, task.seed, max_steps, args.deterministic)
    with own_random_streams(task.seed), closing(SideBySide(trained.make_env, task)) as env:
        result = play(trained.policy, env, *settings, success_at, info_keys=args.log_info)
    if unseen := [key for key in args.log_info if not any(is_named(name, [key]) for name in result.info)]:
        warn(f"--log-info: no step's info had {' or '.join(unseen)}. Check the spelling.")
    is_same_task = task.env_id == trained.checkpoint["config"]["env_id"]
    result.reports_success = is_same_task and trained.checkpoint["metrics"].get("success_rate") is not None
    return result


def _evaluate_grid(args: Args) -> tuple[grid.Axes, list[Evaluation]]:
    """Every point plays the same seeds. All are opened first, so that a bad value is refused at once."""
    axes, trained = grid.read_axes(args.grid), open_trained(args)
    picture = Path(args.out).expanduser() if args.out else checkpoint_path(args.run_dir).with_name("grid.png")
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--out must end in .png, .svg or .pdf, and {picture.name} does not.")
    check_output(picture, args.overwrite or not args.out)
    tasks = []
    for point in grid.points_of(axes):
        tasks.append(task := copy.copy(trained.args))
        task.env_kwargs = functools.reduce(laid_over, grid.as_kwargs(point), task.env_kwargs)
        try:
            trained.make_env(task).close()
        except UsageError as error:
            raise UsageError(f"--grid at {point}: {error}") from None
    results = [_evaluate(args, trained, task) for task in tasks]
    grid.draw(axes, results, picture)
    warn(f"Wrote {picture}")
    return axes, results


def _as_json(result: Evaluation, args: Args) -> dict[str, Any]:
    names = ["mean", "std", "returns", "success_rate"] + ["info"] * bool(args.log_info)
    seats = {"seats": result.seats()} if isinstance(result, Match) else {}
    return {name: getattr(result, name) for name in names} | seats


def _over_episodes(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{figure(fmean(known))} ({figure(min(known))} to {figure(max(known))})"


def _report_grid(args: Args) -> None:
    with redirect_stdout(sys.stderr):
        axes, results = _evaluate_grid(args)
    rows = [{"at": point} | _as_json(result, args) for point, result in zip(grid.points_of(axes), results)]
    print(json.dumps({"grid": rows}) if args.json else grid.table(axes, results))
    if capped := sum(result.capped for result in results):
        warn(f"{capped} episodes were cut at {results[0].cap:,} steps.")


def main(args: Args) -> None:
    if args.grid:
        return _report_grid(args)
    if args.out:
        raise UsageError("--out is for the picture of --grid. Give that too, or leave --out out.")
    with redirect_stdout(sys.stderr):  # an environment's own printing stays out of the result
        result = evaluate(args)
    if args.json:
        print(json.dumps(_as_json(result, args)))
        if result.capped:
            warn(f"Return: {result}")
    else:
        print(f"Return: {result}")
        for name, values in result.info.items():
            print(f"{name}: last {_over_episodes(values['last'])}, mean {_over_episodes(values['mean'])}")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
