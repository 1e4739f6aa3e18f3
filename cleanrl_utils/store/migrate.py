"""The one door for stored data: whatever an older checkpoint or config lacks is filled in here, as it is loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.config.flags import convert, field_types
from cleanrl_utils.config.rules import Before, rules_of_kind
from cleanrl_utils.spaces.encoded import build_space
from cleanrl_utils.spaces.images import VECTOR, has_axes, layout_with_rows_at, likely_layouts
from cleanrl_utils.spaces.nesting import name_of

# Flags that some stored configs lack, each with the value that behaves as runs did without it. A flag whose default
# does that needs no row.
BEFORE_THE_FLAG: dict[str, Any] = {
    "stagger_episodes": False,
    "novelty_coef": 0.0,
    "centre_rewards": False,
    "kl_limit": 0,
    "vector_env": False,
    "match_gymnasium": False,
}
# Flags that had a rule before configs recorded `automatic`, each with a flag that only the script with that rule has.
HAD_A_RULE = {"gamma": "anneal_std", "init_logstd": "anneal_std", "learning_rate": "rnn", "rnn_size": "rnn"}
HAD_A_RULE |= {"qrnn_window": "rnn"}


# Configs


def _records_automatic(config: Mapping[str, Any]) -> bool:
    return "automatic" in config


def convert_stored(cls: type, config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """As `convert`, for the complete config that a run wrote."""
    before = {name: value for name, value in BEFORE_THE_FLAG.items() if name in field_types(cls)}
    before |= {name: rule.value for name, rule in rules_of_kind(cls, Before)}  # flags of a user's own
    values = convert(cls, before | dict(config), source)
    if not _records_automatic(config) and "stagger_episodes" in values:
        is_dm_control = values.get("env_id", "").startswith("dm_control/") and values.get("env_backend") != "envpool"
        if is_dm_control and not values.get("max_episode_steps"):
            values["stagger_episodes"] = False  # that release did not see their time limit, and so never staggered
    return values


def was_automatic(config: Mapping[str, Any]) -> set[str]:
    """The flags that a run left to a rule. One that was edited afterwards no longer counts."""
    if not _records_automatic(config):  # bfloat16 must not be forced on a slow processor
        return {"bfloat16"} if config.get("bfloat16") else set()
    return {name for name, became in config["automatic"].items() if config.get(name) == became}


def may_have_been_automatic(config: Mapping[str, Any], name: str) -> bool:
    return not _records_automatic(config) or name in was_automatic(config)


# Checkpoints


def _layout_before_the_flag(space: Any) -> str:
    """How ppo_structured.py read an entry before there was --read-as."""
    if not has_axes(space):
        return VECTOR
    shape = space.shape
    axis = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), -abs(shape[i] - shape[i + 1]), i))
    shortest = 16 if len(shape) == 2 and space.dtype.kind == "f" else 5
    return layout_with_rows_at(axis, len(shape)) if min(shape[axis : axis + 2]) >= shortest else VECTOR


def _fill_in_layouts(description: dict[str, Any]) -> list[str]:
    """Changes the stored observation space in place, and returns the --read-as that reads the task as it was read."""
    entries, layouts = {}, {}
    if description.get("kind") == "Packed":
        entries = {name_of(path) or "obs": build_space(part) for path, part in description["entries"]}
        layouts = description["layouts"] = {name: _layout_before_the_flag(part) for name, part in entries.items()}
    elif description.get("kind") == "Box":
        if description["low"].ndim == 3:
            source = entries["obs"] = build_space(description.get("source", description))
            layouts["obs"] = "hwc" if "source" in description and source.shape[2] < source.shape[0] else "chw"
        description |= {"layout": layouts.get("obs", VECTOR), "mask": [0, None]}
    return [f"{name}={layout}" for name, layout in layouts.items() if likely_layouts(entries[name]) != [layout]]


def complete_checkpoint(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """The checkpoint, with every key that the support code reads."""
    defaults = {"script_is_builtin": True, "run_name": path.resolve().parent.name, "recent_successes": []}
    defaults |= {"script_sha256": None, "code_sha256": checkpoint.get("script_sha256"), "env_sha256": None}
    if "read_as" not in checkpoint["config"]:
        checkpoint["config"]["read_as"] = _fill_in_layouts(checkpoint["spaces"].get("observation", {}))
    return (defaults | checkpoint) | {
        "config": {"critic_only_keys": [], "wrappers": {}} | checkpoint["config"],
        "metrics": {"episodes": len(checkpoint.get("recent_returns", []))} | checkpoint["metrics"],
        "random_states": {"mps": []} | checkpoint.get("random_states", {}),
    }
