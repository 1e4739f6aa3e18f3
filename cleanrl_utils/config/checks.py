"""Refuse flag values that cannot work, before anything is written."""

import itertools
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.config.flags import check_ranges, flag
from cleanrl_utils.config.rules import Check, Layers, rules_of_kind
from cleanrl_utils.config.run_args import ScriptArgs


def check_args(args: ScriptArgs) -> None:
    check_ranges(args)
    if not args.exp_name or len(args.exp_name.encode()) > 120 or not args.exp_name.isprintable():
        raise UsageError("--exp-name becomes part of a folder's name: give 1 to 120 bytes of printable text.")
    if args.render_mode or "human" in (kwargs.get("render_mode") for kwargs in (args.env_kwargs, args.eval_env_kwargs)):
        raise UsageError("a run opens no window, so leave render_mode out. To see the policy, use --capture-video.")
    _check_batches(args)
    for name, rule in rules_of_kind(type(args), Check):
        if problem := rule.problem(getattr(args, name), args):
            raise UsageError(f"{flag(name)} {problem}.")


def _check_batches(args: ScriptArgs) -> None:
    batch = f"--num-envs {args.num_envs} x --num-steps {args.num_steps} = {args.batch_size:,} steps"
    if args.total_timesteps < args.batch_size:
        raise UsageError(
            f"--total-timesteps {args.total_timesteps} is less than one batch ({batch}), so nothing would be learned. "
            "Raise it, or make the batch smaller."
        )
    if args.minibatch_size < 1:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} is too many for a batch of {batch}. "
            "Lower it, or make the batch larger."
        )


def is_gymnasiums(name: str) -> bool:
    """Whether it names one of Gymnasium's wrapper classes, which are all that a checkpoint may name."""
    source, _, own_name = name.replace(":", ".").rpartition(".")
    modules = {"": gym.wrappers, "gymnasium.wrappers": gym.wrappers, "gymnasium.wrappers.vector": gym.wrappers.vector}
    return source in modules and own_name in modules[source].__all__ and own_name != "vector"


def memory_limit() -> int:
    """Bytes of memory on this machine, or in this container."""
    limit = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no such file, or "max"
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def check_fits(size: float, what: str, fix: str) -> None:
    if size > (limit := memory_limit()):
        raise UsageError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and there is {limit / 1e9:.1f} GB. {fix}"
        )


def check_memory(args: ScriptArgs, frames: int, frame_bytes: int, inputs: int = 0, outputs: int = 0) -> None:
    """Refuse a network or a rollout buffer that cannot fit. The estimates are on the low side.

    `inputs` are the numbers of one frame that go straight into a dense layer, which an image's do not.
    """
    layers = [(name, rule) for name, rule in rules_of_kind(type(args), Layers) if getattr(args, name) is not None]
    widths = [width for name, rule in layers for width in rule.widths(getattr(args, name), args)]
    weights = sum(a * b for a, b in itertools.pairwise([frames * inputs, *widths, outputs]))
    fixes = {
        f"Lower {' or '.join(flag(name) for name, _ in layers)}.": max(widths, default=0),
        f"Lower --frame-stack, which is {frames:,}.": frames,
        f"The observation flattens to {inputs:,} numbers. Make it smaller, or try ppo_structured.py.": inputs,
        f"The actor needs {outputs:,} outputs, one for each choice of the action. Offer fewer.": outputs,
    }
    check_fits(16 * weights, "The network", max(fixes, key=fixes.__getitem__))
    step_bytes = frames * frame_bytes + outputs + 64 + 8 * max(widths, default=0)
    check_fits(
        2 * args.batch_size * step_bytes,
        f"The rollout buffer, {args.batch_size:,} steps of {step_bytes:,} bytes and a copy of them,",
        f"Lower {'--frame-stack, ' * (frames > 1)}--num-envs or --num-steps, or make the observation smaller.",
    )
