"""The entries of nested Dict and Tuple spaces, and their dotted names."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError, did_you_mean

Path = tuple[Any, ...]  # the keys and indices that lead to an entry of a nested observation


def leaves(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The entries of nested Dict and Tuple spaces, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def pick(obs: Any, path: Path) -> Any:
    try:
        for key in path:
            obs = obs[key]
    except (KeyError, IndexError, TypeError):
        raise UsageError(f"the observation has no entry {name_of(path)}, and its space has. Add it.") from None
    return obs


def as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def unlike_its_space(path: Path, problem: str, space: gym.Space) -> UsageError:
    label = f"the observation's entry {name_of(path)}" if path else "the observation"
    return UsageError(f"{label} {problem}, and should be in {space!s:.200}. Make them agree.")


def entry_of(obs: Any, path: Path, space: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """[*batch, *space.shape]. It may come flat or with more axes of 1, but not in a shape that NumPy would repeat."""
    value, shape = as_array(pick(obs, path)), batch + space.shape
    if value.shape != shape and value.squeeze().shape not in (tuple(n for n in shape if n != 1), (math.prod(shape),)):
        raise unlike_its_space(path, f"has the shape {value.shape[len(batch) :]} in place of {space.shape}", space)
    return value.reshape(shape)


def is_named(name: str, keys: Sequence[str]) -> bool:
    """Whether one of the keys names this entry, or a Dict that holds it."""
    return any(name == key or name.startswith(f"{key}.") for key in keys)


def names_left(names: Collection[str], flag: str, keys: Sequence[str]) -> list[str]:
    """The entries that a flag's keys do not name. Each key must name one, and one must be left."""
    for key in keys:
        if "" in names:
            raise UsageError(f"{flag} names entries of a Dict observation or a Tuple, and this task's is neither.")
        if not any(is_named(name, [key]) for name in names):
            hint = did_you_mean(key, names)
            raise UsageError(f"{flag}: there is no entry {key}.{hint} There are: {', '.join(names)}.")
    if not (left := [name for name in names if not is_named(name, keys)]):
        raise UsageError(f"{flag} leaves the actor nothing to see. Name fewer entries.")
    return left
