"""Look at an environment before it is trained on, for the mistakes that would otherwise pass in silence."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import UsageError, raised_by_users_code, warn
from cleanrl_utils.base.layers import layers
from cleanrl_utils.spaces.encoded import Encoded
from cleanrl_utils.spaces.images import VECTOR, likely_layouts
from cleanrl_utils.spaces.nesting import leaves, name_of, pick

OLD_API = "That is the old gym API. Update the environment, or wrap it in Shimmy's GymV21CompatibilityV0."
STRUCTURED = "ppo_structured.py"
LEARNING_WRAPPERS: list[tuple[Any, str]] = [
    ((gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation), "--norm-obs"),
    ((gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward), "--norm-reward"),
]


def unusable_entries(space: gym.Space) -> dict[str, gym.Space]:
    """Those that cannot be made into numbers of a fixed size."""
    unusable = {}
    for path, part in leaves(space):
        try:
            gym.spaces.flatdim(part)
        except (NotImplementedError, ValueError):
            unusable[name_of(path)] = part
    return unusable


def observation_problem(obs: Any, space: gym.Space) -> str | None:
    """What NumPy would hide, by broadcasting or rounding, when it is copied into an array of the space's kind."""
    for path, part in leaves(space):
        label = f"the observation's entry {name_of(path)}" if path else "the observation"
        try:
            value = pick(obs, path)
        except (KeyError, IndexError, TypeError):
            return f"{label} is declared in observation_space, but is missing"
        if isinstance(part, gym.spaces.Box):
            value = np.asarray(value)
            if value.squeeze().shape != part.low.squeeze().shape and value.shape != (part.low.size,):
                return f"{label} has the shape {value.shape}, but observation_space declares {part.shape}"
            if part.low.dtype.kind != "f" and value.dtype.kind == "f" and (value != value.round()).any():
                return f"{label} is {value.dtype} with fractions, but observation_space declares {part.dtype}"
    return None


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
    if problem := observation_problem(result[0], env.observation_space):
        raise UsageError(f"in {env_id}, {problem}. Make them agree.")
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


def mention_a_flattened_image(space: Encoded, read_as: Sequence[str]) -> None:
    for path, part in leaves(space.source):
        if not space.as_image and not read_as and VECTOR not in likely_layouts(part):
            label = f"The entry {name_of(path)}" if path else "The observation"
            warn(f"{label} looks like an image, and this script flattens it. {STRUCTURED} gives it convolutions.")
            return
