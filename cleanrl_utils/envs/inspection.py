"""Look at an environment before it is trained on, for the mistakes that would otherwise pass in silence."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.base.layers import layers
from cleanrl_utils.spaces.actions import action_entries
from cleanrl_utils.spaces.nesting import Path, entry_of, leaves, name_of, pick, unlike_its_space
from cleanrl_utils.spaces.packed import NUMERIC

OLD_API = "That is the old gym API. Update the environment, or wrap it in Shimmy's GymV21CompatibilityV0."
LEARNING_WRAPPERS: list[tuple[Any, str]] = [
    ((gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation), "--norm-obs"),
    ((gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward), "--norm-reward"),
]


@contextmanager
def closed_if_refused(env: gym.Env, env_id: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        env.close()
        raise UsageError(f"this script cannot train {env_id}: {error}") from None


def check_actions(space: gym.Space) -> None:
    if not (entries := action_entries(space)):
        raise UsageError(f"the action space {space} is empty. Give it an entry.")
    for name, part in entries.items():
        if not isinstance(part, NUMERIC):
            raise UsageError(f"{name} is {part}. Make it a Box, Discrete, MultiDiscrete or MultiBinary.")


def refuse_entries(unusable: Mapping[Path, gym.Space], fix: str) -> None:
    if () in unusable:
        kind = type(unusable[()]).__name__
        raise UsageError(f"the observation is a {kind} space, which no network here reads. Wrap it to give a Box.")
    if names := " or ".join(f"{name_of(path)} (a {type(part).__name__} space)" for path, part in unusable.items()):
        raise UsageError(f"no network here reads the observation's entry {names}. Leave it out with {fix}")


def check_flattens(space: gym.Space) -> None:
    unusable = {}
    for path, part in leaves(space):
        try:
            gym.spaces.flatdim(part)
        except (NotImplementedError, ValueError):
            unusable[path] = part
    kept = [key for key in getattr(space, "keys", list)() if all(path[0] != key for path in unusable)]
    wrapper = json.dumps({"gymnasium.wrappers.FilterObservation": {"filter_keys": kept}}, default=str)
    refuse_entries(unusable, f"--wrappers {shlex.quote(wrapper)}" if kept else "a wrapper.")


def check_observation(obs: Any, space: gym.Space) -> None:
    """For what NumPy would hide, by broadcasting or rounding, when it is copied into an array of the space's kind."""
    for path, part in leaves(space):
        if not isinstance(part, gym.spaces.Box):
            pick(obs, path)
            continue
        value = entry_of(obs, path, part)
        if part.low.dtype.kind != "f" and value.dtype.kind == "f" and (value != value.round()).any():
            raise unlike_its_space(path, f"is {value.dtype} with fractions", part)


def first_reset(env: gym.Env, env_id: str) -> tuple[Any, dict[str, Any]]:
    """Reset once, from outside as any user of it would, and check what comes back."""
    with raised_by_users_code(f"resetting {env_id}"):
        try:
            result = env.reset(seed=0)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise UsageError(f"the reset of {env_id} takes no seed. {OLD_API}") from None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"the reset of {env_id} does not return (observation, info). {OLD_API}")
    check_observation(result[0], env.observation_space)
    return result


def refuse_learning_wrappers(env: Any) -> None:
    """What they learn is in no checkpoint, so an evaluation, a resume or an exported policy would lack it."""
    for layer in layers(env):
        for kinds, flag in LEARNING_WRAPPERS:
            if isinstance(layer, kinds) and layer.update_running_mean:
                raise UsageError(
                    f"{type(layer).__name__} learns statistics that are not saved with the run, so evaluation would "
                    f"see another task. Leave it out: {flag}, which is on by default, does the same and is saved."
                )
