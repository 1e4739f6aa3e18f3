"""Actions as a script sees them: whole numbers as choices, and nested entries as one array."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.nesting import leaves, name_of

MOST_WHOLE_NUMBERS = 1_000_000  # a wider range only means "unbounded"


def choices_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each part of a discrete space. A Box has no such parts."""
    if isinstance(space, spaces.Box):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), np.int64), np.full(math.prod(space.shape), 2)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(counts).astype(np.int64)


class WholeNumbers(spaces.MultiDiscrete):
    """A Box of integers, with a choice for each number between its bounds. An action is the same array in both."""

    dtype: Any

    def __init__(self, source: spaces.Box) -> None:
        if (source.high.astype(float) - source.low).max(initial=0) >= MOST_WHOLE_NUMBERS:
            raise UsageError(f"the actions {source} are too many to choose from. Narrow the bounds, or use floats.")
        low, high = source.low.astype(np.int64), source.high.astype(np.int64)
        super().__init__(high - low + 1, start=low)
        self.source, self.dtype = source, source.dtype


def as_choices(space: Any) -> Any:
    """The action space, with `WholeNumbers` for each Box of integers in it."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, as_choices(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(as_choices, space))
    return WholeNumbers(space) if isinstance(space, spaces.Box) and space.low.dtype.kind != "f" else space


def action_entries(space: gym.Space) -> dict[str, Any]:
    """The entries of an action by name. One that is not nested has a single entry, `action`."""
    source = space.source if isinstance(space, Joined) else space
    return {name_of(("action", *path)): part for path, part in leaves(source)}


class Joined(gym.Space):
    """A Dict or Tuple action as one vector, in which the numbers of all its entries stand side by side."""

    def __init__(self, source: gym.Space) -> None:
        self.source = source
        self._ends = np.cumsum([math.prod(part.shape) for part in action_entries(source).values()])
        super().__init__((int(self._ends[-1]),), np.float64)

    def split(self, joined: np.ndarray) -> Any:
        """From [..., numbers] to the action as the environment takes it, or a batch of them."""
        pieces = iter(np.split(joined, self._ends[:-1], -1))

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build(part) for part in space)
            value = next(pieces).reshape(joined.shape[:-1] + space.shape).astype(space.dtype)
            return value if isinstance(space, spaces.Box) else value[()]

        return build(self.source)

    def __repr__(self) -> str:
        return repr(self.source)


def joined_space(space: gym.Space) -> Any:
    return Joined(space) if isinstance(space, spaces.Dict | spaces.Tuple) else space


def join(actions: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """From a batch of each entry, named as in `action_entries`, to a batch of `joined_space`."""
    if "action" in actions:
        return actions["action"]
    return torch.cat([value.cpu().reshape(len(value), -1).double() for value in actions.values()], 1)
