"""What a run says as it starts and ends."""

import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.base.jobs import own_place
from cleanrl_utils.base.progress import clock, figure, say
from cleanrl_utils.config.checks import is_gymnasiums
from cleanrl_utils.config.descriptions import as_typed, grouped
from cleanrl_utils.config.flags import flag
from cleanrl_utils.config.rules import ADDITION, VARIANT
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.policy.best import note_on_best
from cleanrl_utils.policy.evaluation import Evaluation
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.store.run_folder import command_for, is_builtin

ENDINGS = {"target_return": "The return reached --target-return", "max_seconds": "--max-seconds has passed"}
ENDINGS |= {"callback": "The callback ended the run"}


def say_start(args: ScriptArgs, folder: Path, device: object) -> None:
    say(f"{'Resuming' if args.resume else 'Run folder'}: {folder}")
    say(
        f"{args.num_envs} environments x {args.num_steps} steps = batch of {args.batch_size:,}, minibatch of "
        f"{args.minibatch_size:,}, {args.update_epochs} epochs, {args.num_iterations:,} updates, on {device}"
    )


def _as_flag(name: str, value: Any) -> str:
    return (
        flag(name) if value is True else f"{flag(name)} {f'{value:.3g}' if type(value) is float else as_typed(value)}"
    )


def say_additions(args: ScriptArgs, applies: Mapping[str, object]) -> None:
    """An addition is off at False, 0, inf or None."""
    values = {name: value for name, value in vars(args).items() if applies.get(name, True)}
    names = [each.name for each in grouped(type(args)).get(ADDITION, [])]
    additions = [name for name in names if values.get(name) not in (None, 0, math.inf)]
    say("Additions to the paper: " + (", ".join(_as_flag(name, values[name]) for name in additions) or "none"))
    if variants := [name for name in variants_on(args) if name in values]:
        say("Variants: " + ", ".join(_as_flag(name, values[name]) for name in variants))


def variants_on(args: ScriptArgs) -> list[str]:
    """Those that differ from their first default, which a subclass such as RPO's may have changed."""
    defaults = {name: value for parent in type(args).__mro__ for name, value in vars(parent).items()}
    names = [each.name for each in grouped(type(args)).get(VARIANT, [])]
    return [name for name in names if getattr(args, name) != defaults.get(name)]


def say_new_total(step: int, old_total: int, new_total: int) -> None:
    was, now = (max(0.0, 1 - step / total) for total in (old_total, new_total))
    say(
        f"The schedules now end at step {new_total:,}, so {now:.0%} of them remains, where {was:.0%} did. "
        "An annealed step size or clip range moves to that share of its first value. Learned noise is not raised."
    )


def say_already_finished(folder: Path, reason: str) -> None:
    change = "give a larger --total-timesteps" if reason not in ENDINGS else f"raise {flag(reason)}, or set it to none"
    say(f"{folder} is already finished. To extend it, {change}.")


def _own_code_flags(args: ScriptArgs) -> str:
    """The commands import only what is typed."""
    wrappers = args.wrappers
    words = ["--env-id", args.env_id] * (":" in args.env_id)
    words += ["--wrappers", json.dumps(wrappers)] * (not all(map(is_gymnasiums, wrappers)))
    return "".join(f" {shlex.quote(word)}" for word in words)


def resume_command(args: ScriptArgs, script: Path, folder: Path) -> str:
    if args.env_id.startswith("__main__:"):
        return f"train(Args(resume={str(folder)!r}), env=...)"
    command, place = command_for(script), own_place()
    if place.count > 1 and place.is_one_machine:
        command = command.replace("python", f"torchrun --standalone --nproc-per-node {place.count}", 1)
    return f"{command} --resume {shlex.quote(str(folder))}{_own_code_flags(args)}"


def say_end(
    args: ScriptArgs, script: Path, summary: Mapping[str, Any], scores: Scores, result: Evaluation | None
) -> None:
    if ending := ENDINGS.get(summary["stop_reason"]):
        say(f"{ending}.")
    say(
        f"Finished {summary['global_step']:,} steps in {clock(summary['wall_seconds'])}, {summary['sps']:,.0f} steps/s."
    )
    if episodes := len(scores.returns):
        success = "" if summary["success_rate"] is None else f", success {summary['success_rate']:.0%}"
        say(f"Training return: {figure(summary['train_return'])} over the last {episodes} episodes{success}")
    elif scores.metrics["episodes"]:
        say("No training return: only the short episodes have ended, and the long ones are still under way.")
    else:
        say("No training episode ended. If the task has no time limit, give it one with --max-episode-steps.")
    if result:
        say(f"Evaluation return: {result}")
    folder = Path(summary["run_dir"])
    if summary["best_eval_return"] != summary["eval_return"] and (note := note_on_best(folder)):
        say(note)
    say(f"Next:\n  tensorboard --logdir {shlex.quote(str(folder.parent))}")
    if args.env_id.startswith("__main__:"):
        say(f"  load_policy({str(folder)!r}).act(obs)")
        return
    options = ("" if is_builtin(script) else f" --script {shlex.quote(str(script))}") + _own_code_flags(args)
    say(f"  python -m cleanrl_utils.render {shlex.quote(str(folder))}{options} --out policy.mp4")
    say(f"  python -m cleanrl_utils.evaluate {shlex.quote(str(folder))}{options} --episodes 100")
