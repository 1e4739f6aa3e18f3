"""The one door for stored data: whatever an older checkpoint or config lacks is filled in here, as it is loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.config.flags import convert, field_types
from cleanrl_utils.config.rules import Before, rules_of_kind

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


def complete_checkpoint(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """The checkpoint, with every key that the support code reads."""
    defaults = {"script_is_builtin": True, "run_name": path.resolve().parent.name, "recent_successes": []}
    return (defaults | checkpoint) | {
        "config": {"critic_only_keys": [], "wrappers": {}} | checkpoint["config"],
        "metrics": {"episodes": len(checkpoint.get("recent_returns", []))} | checkpoint["metrics"],
        "random_states": {"mps": []} | checkpoint.get("random_states", {}),
    }
