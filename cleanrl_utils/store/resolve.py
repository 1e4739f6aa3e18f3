"""Settle a run's flags: defaults, then a resumed run's config, then --config, then the flags given."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.base.jobs import environment_tags
from cleanrl_utils.config.checks import check_args
from cleanrl_utils.config.config_file import read_config
from cleanrl_utils.config.descriptions import default_of
from cleanrl_utils.config.flags import convert, field_types, flag, read_flags, with_required
from cleanrl_utils.config.other_formats import foreign_format
from cleanrl_utils.config.rules import FREE, INHERITED, flags_with
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.store.checkpoint import checkpoint_path, load_checkpoint, stored_args
from cleanrl_utils.store.migrate import convert_stored, may_have_been_automatic, was_automatic
from cleanrl_utils.store.run_folder import folder_of_job

A = TypeVar("A", bound=ScriptArgs)


def flag_values(args: ScriptArgs) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}


def _build(cls: type[A], values: Mapping[str, Any]) -> A:
    """A field that the class works out for itself is stored with the rest, but cannot be passed."""
    derived = {field.name for field in dataclasses.fields(cls) if not field.init}
    args = cls(**with_required(cls, {name: value for name, value in values.items() if name not in derived}))
    args._given = frozenset(values)
    return args


def given_flags(args: ScriptArgs) -> dict[str, Any]:
    """The values that were passed or assigned, and any others that are not the default."""
    defaults = {field.name: default_of(field) for field in dataclasses.fields(args)}
    return {name: value for name, value in flag_values(args).items() if name in args._given or value != defaults[name]}


def _with_config(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("config") is None:
        return given
    path = given["config"]
    values = read_config(path)
    if advice := foreign_format(values, field_types(cls)):
        raise UsageError(f"{path}: {advice}")
    if {"config", "resume"} <= values.keys():  # a run wrote it, and what it left to a rule is decided again
        values = convert_stored(cls, values, path)
        values |= dict.fromkeys(was_automatic(values))
    else:
        values = convert(cls, values, path)
    if values.get("config") is not None:
        raise UsageError(f"{path} names another config file. Copy that file's values into it.")
    return values | given | {"config": None}


def parse_args(cls: type[A], argv: Sequence[str] | None = None) -> A:
    """A script's `Args` from its command line and config file."""
    return _build(cls, _with_config(cls, read_flags(cls, argv)))


def resolve_args(args: A, script: str | Path) -> A:
    """The checked flags of the run that `args` asks for. `args` itself is left alone."""
    cls = type(args)
    given = _with_config(cls, convert(cls, given_flags(args)))
    given["automatic"] = {}
    args = _build(cls, given)
    if args.resume is None and (folder := folder_of_job(args)) and checkpoint_path(folder).exists():
        given["resume"] = str(folder)
    if given.get("resume") is not None:
        args = _resumed(cls, given, Path(script))
    elif source := args.init_from:
        args = _build(cls, given | _inherited(cls, given, source))
    # Run keeps those that the script then fills in.
    args.automatic = args.automatic | {name: None for name, value in flag_values(args).items() if value is None}
    args._given |= given.keys()
    args.tags = tuple(dict.fromkeys([*args.tags, *environment_tags()]))
    check_args(args)
    return args


def _changes(names: Sequence[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    return ", ".join(f"{flag(name)} (was {old[name]}, now {new[name]})" for name in names)


def _inherited(cls: type[A], given: dict[str, Any], source: str) -> dict[str, Any]:
    """The flags without which another run's weights would mean something else."""
    checkpoint = load_checkpoint(source)
    stored = flag_values(stored_args(cls, checkpoint))
    names = sorted(flags_with(cls, INHERITED))
    if changed := [name for name in names if given.get(name) is not None and given[name] != stored[name]]:
        raise UsageError(
            f"the networks of --init-from do not fit {_changes(changed, stored, given)}. "
            "Leave that out, and it is taken from that run."
        )
    return {name: stored[name] for name in names}


def _resumed(cls: type[A], given: dict[str, Any], script: Path) -> A:
    path = checkpoint_path(given["resume"])
    checkpoint = load_checkpoint(path)
    config = checkpoint["config"]
    if path.name != "checkpoint.pt":
        raise UsageError(
            f"--resume goes on from a run folder's checkpoint.pt. To go on from {path.name}, copy it into a new "
            "folder as checkpoint.pt and give that folder."
        )
    if checkpoint["script"] != script.stem:
        raise UsageError(f"{path} was written by {checkpoint['script']}.py. Resume it with that script.")
    if unknown := sorted(config.keys() - field_types(cls).keys()):  # type: ignore[arg-type]  # a class is hashable
        warn(f"The run has flags that this Args lacks, so they have no effect now: {', '.join(map(flag, unknown))}.")
    stored = flag_values(stored_args(cls, checkpoint))
    free = flags_with(cls, FREE) | {"total_timesteps"}
    automatic = was_automatic(config) & stored.keys()
    settled = {name for name in stored if may_have_been_automatic(config, name)} - free
    given = {name: value for name, value in given.items() if not (value is None and name in settled)}
    typed, hidden = given.get("critic_only_keys", ()), stored.get("critic_only_keys", ())
    if typed and typed != hidden and typed == hidden[: len(typed)]:  # a task adds its own after those that were typed
        warn(f"The run goes on with all of its --critic-only-keys: {' '.join(hidden)}.")
        del given["critic_only_keys"]
    if changed := [name for name in given if name in stored and name not in free and given[name] != stored[name]]:
        raise UsageError(
            f"a resumed run cannot change {_changes(changed, stored, given)}. Leave that out, or start a new run."
        )
    values = stored | dict.fromkeys(automatic & free) | given | {"resume": str(path.parent)}
    values["automatic"] = dict.fromkeys(automatic - free)
    args = _build(cls, values)
    if args.num_iterations * args.batch_size < checkpoint["global_step"]:
        raise UsageError(
            f"the run is at step {checkpoint['global_step']:,}, so --total-timesteps must be at least that."
        )
    return args
