"""The entries of nested Dict and Tuple spaces, and their dotted names."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium import spaces

Path = tuple[Any, ...]  # the keys and indices that lead to an entry of a nested observation


def leaves(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, gym.Space]]:
    """The entries of nested Dict and Tuple spaces, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def pick(obs: Any, path: Path) -> Any:
    for key in path:
        obs = obs[key]
    return obs


def is_named(name: str, keys: Sequence[str]) -> bool:
    """Whether one of the keys names this entry, or a Dict that holds it."""
    return any(name == key or name.startswith(f"{key}.") for key in keys)
