"""Join the other processes that torchrun has started, and settle the flags that each of them trains with."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.base.jobs import Place
from cleanrl_utils.base.progress import say, silenced
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.base.sources import digest
from cleanrl_utils.config.checks import check_args
from cleanrl_utils.config.flags import convert, flag
from cleanrl_utils.config.rules import FREE, HARDWARE, flags_with
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.config.values import as_stored
from cleanrl_utils.hardware import ranks
from cleanrl_utils.hardware.channel import Channel
from cleanrl_utils.store.resolve import flag_values, given_flags, resolve_args

A = TypeVar("A", bound=ScriptArgs)


@contextmanager
def joined(args: A, script: Path, place: Place) -> Iterator[A]:
    """Yield the checked flags, with this process's share of --num-envs and --total-timesteps."""
    with closing(Channel(place)) as channel, StopSignals(), silenced() if place.rank else nullcontext():
        args = _agreed(args, script, channel)
        _check_shares(args, place.count)
        ranks.share = ranks.Share(channel, args.num_envs, args.total_timesteps)
        try:
            with _own_gpu(args, place):
                yield _own_part(args, len(ranks.share.envs))
        finally:
            ranks.share = None


def whole(args: A) -> A:
    """The flags of the run, from those of this process."""
    if ranks.share is None:
        return args
    args = copy.copy(args)
    args.num_envs, args.total_timesteps = ranks.share.num_envs, ranks.share.total_timesteps
    return args


def _own_part(args: A, num_envs: int) -> A:
    updates = args.num_iterations
    args.num_envs = num_envs
    args.total_timesteps = updates * args.batch_size
    if getattr(args, "compile", False):
        say("--compile is off: the processes exchange gradients in the middle of the step that it makes one graph of.")
    if hasattr(args, "compile"):
        args.compile = False
    return args


def _agreed(args: A, script: Path, channel: Channel) -> A:
    """Only the first process reads a checkpoint, so that the machines need no shared folder."""
    cls, given = type(args), given_flags(args)
    asked = as_stored({name: value for name, value in given.items() if name not in flags_with(cls, FREE)})
    _check_alike(channel.gather([digest([script]), asked]), script, channel.place)
    if channel.place.rank == 0:
        settled = resolve_args(args, script)
        channel.from_first([as_stored(flag_values(settled)), sorted(settled._given)])
        return settled
    own = {name: given[name] for name in given.keys() & flags_with(cls, HARDWARE)}
    values, passed = channel.from_first(None)
    check_args(settled := cls(**convert(cls, values | own)))
    settled._given = frozenset([*passed, *own])  # a --cuda that was typed means more than the default
    return settled


def _check_alike(requests: list[tuple[str, Mapping[str, Any]]], script: Path, place: Place) -> None:
    first_code, first = requests[0]
    for rank, (code, flags) in enumerate(requests):
        if code != first_code:
            raise UsageError(f"{place.name_of(rank)} runs other code than the first. Give all the same {script.name}.")
        if names := sorted(name for name in {*first, *flags} if first.get(name, ...) != flags.get(name, ...)):
            raise UsageError(
                f"{place.name_of(rank)} and the first differ in {', '.join(map(flag, names))}. "
                "Give every machine the same flags."
            )


def _check_shares(args: ScriptArgs, count: int) -> None:
    if args.num_envs < count:
        raise UsageError(
            f"--num-envs {args.num_envs} is the total, and leaves some of the {count} processes without an "
            "environment. Start fewer processes, or raise it."
        )
    if (steps := args.num_envs // count * args.num_steps) < args.num_minibatches:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} is too many for a process's share of a batch, {steps} steps. "
            "Lower it, or start fewer processes."
        )


def _own_gpu(args: ScriptArgs, place: Place) -> Any:
    """A context in which "cuda" means a different GPU in each process of a machine, as far as they go round."""
    may_use_one = (args.device == "cuda" if args.device else args.cuda) and torch.cuda.is_available()
    return torch.cuda.device(place.local_rank % torch.cuda.device_count()) if may_use_one else nullcontext()
