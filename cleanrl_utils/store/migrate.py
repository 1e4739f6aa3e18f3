"""The one door for stored data: whatever an older checkpoint, config or summary lacks is filled in here."""

import math
import pickletools
import re
import shlex
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cleanrl_utils.base.sources import digest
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
    "mask_actions": False,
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


# Summaries


def _script_in(checkpoint: Path) -> tuple[str, bool]:
    """Its name, and whether it is one of ours. The pickle is only scanned, which runs nothing and needs no torch."""
    found: dict[object, object] = {}
    with zipfile.ZipFile(checkpoint) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    key = None
    for operation, argument, _ in pickletools.genops(data):
        if key == "config":  # both come before it
            break
        if not operation.name.endswith("PUT"):
            found[key] = operation.name if argument is None else argument
            key = argument
    return str(found["script"]), found.get("script_is_builtin") != "NEWFALSE"


def complete_summary(summary: dict[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """With the hashes of the run's script and, if it is unfinished, the command that resumes it. W&B has no folder."""
    if not summary.get("code_sha256"):
        copies = sorted(folder.glob("*.py"), key=lambda path: (len(path.name), path.name)) if folder else []
        hashes = "+".join(dict.fromkeys(digest([copy]) or "" for copy in copies))
        summary["code_sha256"] = hashes if len(copies) > 1 else summary.get("script_sha256") or hashes
    if folder and summary.get("status") != "finished" and not summary.get("resume_command"):
        with suppress(OSError, ValueError, KeyError, StopIteration, zipfile.BadZipFile):
            script, is_ours = _script_in(folder / "checkpoint.pt")
            words = ["-m", f"cleanrl.{script}"] if is_ours else [str(folder / f"{script}.py")]
            summary["resume_command"] = shlex.join(["python", *words, "--resume", str(folder)])
    return summary


# Checkpoints


def _layout_before_the_flag(space: Any) -> str:
    """How ppo_structured.py read an entry before there was --read-as."""
    from cleanrl_utils.spaces.images import VECTOR, has_axes, layout_with_rows_at

    if not has_axes(space):
        return VECTOR
    shape = space.shape
    axis = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), -abs(shape[i] - shape[i + 1]), i))
    shortest = 16 if len(shape) == 2 and space.dtype.kind == "f" else 5
    return layout_with_rows_at(axis, len(shape)) if min(shape[axis : axis + 2]) >= shortest else VECTOR


def _fill_in_layouts(description: dict[str, Any]) -> list[str]:
    """Changes the stored observation space in place, and returns the --read-as that reads the task as it was read."""
    from cleanrl_utils.spaces.encoded import build_space  # not at the top, so that listing runs loads no torch
    from cleanrl_utils.spaces.images import VECTOR, likely_layouts
    from cleanrl_utils.spaces.nesting import name_of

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
    defaults |= {"env_states": None}
    defaults |= {"script_sha256": None, "code_sha256": checkpoint.get("script_sha256"), "env_sha256": None}
    if "read_as" not in checkpoint["config"]:
        observation = checkpoint["spaces"].get("observation", {})
        checkpoint["config"]["read_as"] = _fill_in_layouts(observation)
        if observation.get("kind") == "Packed" and not observation["mask"][0]:  # it looked in fewer places for one
            checkpoint["config"]["mask_actions"] = False
    return (defaults | checkpoint) | {
        "config": {"critic_only_keys": [], "wrappers": {}} | checkpoint["config"],
        "metrics": {"episodes": len(checkpoint.get("recent_returns", []))} | checkpoint["metrics"],
        "random_states": {"mps": []} | checkpoint.get("random_states", {}),
    }


# Parts of a checkpoint. They are fitted to what loads them, so a user's copy of an older script gets them as they are.

RENAMED = {
    r"^actor_mean\.|^actor\.linear\.": "actor.",
    r"^actor[._]logstd$": "distribution.logstd",
    r"^(actor\.)?scaler\.": "distribution.to_env.",
    r"^(parts\.\d+)\.scaler\.": r"\1.to_env.",
}
DERIVED = ("missing", "places", "start", "first")  # buffers that now follow from the action space
MAY_BE_ABSENT = ("brake", "novelty", "limit_prize")  # these start afresh


def stored_part(checkpoint: Mapping[str, Any], name: str, part: Any) -> Any:
    """What the checkpoint keeps under `name`, in the form that `part.load_state_dict` takes."""
    if hasattr(part, "param_groups"):
        return _moments(checkpoint[name], part, checkpoint["agent"])
    if not hasattr(part, "named_buffers"):
        return checkpoint[name]
    own = part.state_dict()
    if name in MAY_BE_ABSENT and name not in checkpoint:
        return own
    stored = checkpoint[name]
    if name == "agent":
        return _weights(stored, own)
    if all(hasattr(value, "shape") for value in stored.values()):  # a module wrote it
        return stored
    if name == "obs_normalizer":
        stored = _normalizer(stored)
    elif name == "reward_scaler":
        stored = _reward_scaler(stored, checkpoint["config"], own)
    return {
        key: own[key].new_tensor(value or 0) if key in own and isinstance(value, int | float | None) else value
        for key, value in stored.items()
    }


def _without_padding(tensor: Any, wanted: Any, agent: Mapping[str, Any]) -> Any:
    """The actor had as many outputs for each part of an action as for the largest."""
    missing = agent.get("missing", agent.get("actor.missing"))
    is_padded = missing is not None and tensor.shape[:1] == (missing.numel(),) != wanted.shape[:1]
    return tensor[~missing.flatten()] if is_padded else tensor


def _weights(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    weights = {}
    for key, tensor in stored.items():
        names = [key, *(re.sub(old, new, key) for old, new in RENAMED.items())]
        name = next((name for name in names if name in own), key)
        if name not in own:
            if name.rpartition(".")[2] not in DERIVED:
                weights[name] = tensor
        elif name.endswith((".scaler.unit", ".scaler.lowest", ".scaler.highest")) and not tensor.shape:
            weights[name] = tensor.expand_as(own[name])  # one scale served all of an image's channels
        else:
            weights[name] = _without_padding(tensor, own[name], stored)
    return weights


def _moments(stored: Mapping[str, Any], optimizer: Any, agent: Mapping[str, Any]) -> dict[str, Any]:
    weights = dict(enumerate(each for group in optimizer.param_groups for each in group["params"]))
    state = dict(stored["state"])
    for index in state.keys() & weights.keys():
        moments = state[index].keys() & {"exp_avg", "exp_avg_sq"}
        state[index] = state[index] | {
            key: _without_padding(state[index][key], weights[index], agent) for key in moments
        }
    return {**stored, "state": state}


def _normalizer(stored: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(stored.get("count"), int):
        return {**stored, "var": stored["var"] + 1e-8}  # the epsilon that its policy was trained with
    entries = enumerate(map(_normalizer, stored.values()))
    return {f"vectors.{index}.{key}": value for index, entry in entries for key, value in entry.items()}


def _reward_scaler(stored: Mapping[str, Any], config: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Running moments become medians that start at the offset and the scale which the critic has learned in."""
    rewards = stored.get("rewards", stored)
    if not rewards["count"]:
        return dict(own)
    mean = float(rewards["mean"])
    is_centred = config.get("centre_rewards") and stored["lengths"][0] >= stored["lengths"][1]
    offset = mean if is_centred else 0.0
    if "products" in stored:  # of ppo_replay.py
        weights = stored["products"].new_tensor([1.0, -offset])
        scale = math.sqrt(max(0.0, float(weights @ stored["products"] @ weights)) / rewards["count"])
        scale = max(scale, *(abs(reward - offset) / 10 for reward in stored["extremes"]))
    else:
        offset += min(max(0.0, -offset), 3 * math.sqrt(rewards["var"]) or math.inf)
        scale = math.sqrt(stored["var"])
    leak = 1 - config["gamma"] + config["gamma"] / stored["lengths"][0] if is_centred else 0.0
    level = offset / leak if leak else 0.0
    length = len(own["spread.numbers"])
    medians = {"level.numbers": level, "spread.numbers": scale}
    medians = {key: own[key].new_full((length,), value) for key, value in medians.items()}
    return dict(own) | medians | {"level.count": length, "spread.count": length if scale else 0}
