"""Look at an environment before it is trained on, for the mistakes that would otherwise pass in silence."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import UsageError, raised_by_users_code, warn
from cleanrl_utils.spaces.encoded import encoding_of, leaves, name_of, pick

OLD_API = "That is the old gym API. Update the environment, or wrap it in Shimmy's GymV21CompatibilityV0."
STRUCTURED = "ppo_structured.py"


def layers(env: Any) -> Iterator[Any]:
    """An environment and all that it wraps, the outermost first."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield (env := env.env)


def time_limit(env: Any) -> int | None:
    """The shortest limit among its TimeLimit wrappers, its spec and any `max_episode_steps` attribute."""
    limits = [getattr(env.spec, "max_episode_steps", None)] if env.spec else []
    for layer in layers(env):
        is_limit = isinstance(layer, gym.wrappers.TimeLimit)
        limits.append(getattr(layer, "_max_episode_steps" if is_limit else "max_episode_steps", None))
    return min((int(n) for n in limits if isinstance(n, int | float | np.integer) and 0 < n < math.inf), default=None)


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


def first_reset(env: gym.Env, env_id: str) -> dict[str, Any]:
    """Reset once, check what comes back, and return its `info`."""
    with raised_by_users_code(f"resetting {env_id}"):
        for layer in (*[each for each in layers(env) if not isinstance(each, gym.Wrapper)], env):
            try:
                result = layer.reset(seed=0)
            except TypeError as error:
                if "unexpected keyword argument 'seed'" not in str(error):
                    raise
                raise UsageError(f"the reset of {env_id} takes no seed. {OLD_API}") from None
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise UsageError(f"the reset of {env_id} does not return (observation, info). {OLD_API}")
    if problem := observation_problem(result[0], env.observation_space):
        raise UsageError(f"in {env_id}, {problem}. Make them agree.")
    return result[1]


def _looks_like_an_image(space: gym.Space) -> bool:
    if not isinstance(space, gym.spaces.Box) or len(space.shape) < 2:
        return False
    return sorted(space.shape)[-2] >= (5 if space.low.dtype.kind != "f" else 16)


def mention_what_is_ignored(env: gym.Env, info: Mapping[str, Any], encoded: gym.Space) -> None:
    """One line for an image that is flattened, and one for a mask that is not applied."""
    if not isinstance(encoded, gym.spaces.Box):  # the script reads the structure for itself
        return
    encoding = encoding_of(encoded)
    entries = {name_of(path): part for path, part in leaves(encoding.source)}
    images = [name for name, part in entries.items() if _looks_like_an_image(part)]
    if images and not encoding.as_image:
        label = f"The entry {images[0]}" if images[0] else "The observation"
        warn(f"{label} looks like an image, and this script flattens it. {STRUCTURED} gives it convolutions.")
    has_method = any(hasattr(layer, "action_masks") for layer in layers(env))
    if has_method or "action_mask" in info or "action_mask" in entries:
        warn(f"This task has an action mask, and this script does not apply it. {STRUCTURED} does.")
