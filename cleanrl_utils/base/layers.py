"""Look through an environment's wrappers."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np


def layers(env: Any) -> Iterator[Any]:
    """An environment and all that it wraps, the outermost first."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield (env := env.env)


def limit_wrappers(env: Any) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def declared_limit(env: Any) -> int | None:
    """The shortest limit among its TimeLimit wrappers, its spec and any `max_episode_steps` attribute."""
    limits = [getattr(each, "max_episode_steps", None) for each in (env.unwrapped.spec, *layers(env))]
    limits += [wrapper._max_episode_steps for wrapper in limit_wrappers(env)]
    return min((int(n) for n in limits if isinstance(n, int | float | np.integer) and 0 < n < math.inf), default=None)


def time_limit(env: Any) -> int | None:
    """The limit that holds. A TimeLimit wrapper may stand in place of a shorter one that is only declared."""
    return min((int(wrapper._max_episode_steps) for wrapper in limit_wrappers(env)), default=declared_limit(env))
