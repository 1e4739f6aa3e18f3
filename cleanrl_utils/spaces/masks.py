"""From an action mask, in any of its usual forms, to one row of booleans: a place for each choice of each part."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.actions import action_entries, choices_of
from cleanrl_utils.spaces.nesting import as_array

LEGAL = "legal_choices"  # the key of `info` under which a flat task's row travels


def _is_nested(mask: Any) -> bool:
    """Whether it is a sequence of masks, and not one of numbers."""
    return isinstance(mask, tuple | list) and any(
        part is None or isinstance(part, Mapping | tuple | list) or np.ndim(part) for part in mask
    )


def _ravel(mask: Any, batch: tuple[int, ...]) -> np.ndarray:
    if _is_nested(mask):
        return np.concatenate([_ravel(part, batch) for part in mask], -1)
    return as_array(mask).reshape(*batch, -1)


def _count(space: gym.Space) -> int:
    return sum(int(choices_of(part)[1].sum()) for part in action_entries(space).values())


class MaskLayout:
    def __init__(self, action_space: gym.Space) -> None:
        self._space = action_space
        counts = {name: choices_of(part)[1] for name, part in action_entries(action_space).items()}
        self._labels = [
            name if len(own) == 1 else f"{name}[{index}]" for name, own in counts.items() for index in range(len(own))
        ]
        self.counts = np.concatenate(list(counts.values()))  # of choices, for each part
        self.size = int(self.counts.sum())
        self._starts = self.counts.cumsum() - self.counts

    def flat(self, mask: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """[*batch, size]. A batch is nested with arrays at its ends, or else an object array of single masks."""
        if isinstance(mask, np.ndarray):
            if batch and mask.dtype == object:
                return np.stack([self.flat(row) for row in mask])
            return self._as_booleans(mask.reshape(*batch, -1), self._space, self.size)
        return self._flat(mask, self._space, self.size, batch)

    def _flat(self, mask: Any, space: Any, size: int, batch: tuple[int, ...]) -> np.ndarray:
        if mask is None:
            return np.ones((*batch, size), bool)
        if isinstance(mask, Mapping):
            keys = list(space) if isinstance(space, spaces.Dict) else []
            if unknown := [key for key in mask if key not in keys and str(key)[1:] not in mask]:  # infos have _key
                raise UsageError(f"the action mask has the key {unknown[0]}, and the actions {space} do not.")
            pairs = [(mask.get(key), space[key]) for key in keys]
        elif isinstance(space, spaces.Tuple) and _is_nested(mask) and len(mask) == len(space):
            pairs = list(zip(mask, space))
        else:
            return self._as_booleans(_ravel(mask, batch), space, size)
        return np.concatenate([self._flat(own, part, _count(part), batch) for own, part in pairs], -1)

    def _as_booleans(self, numbers: np.ndarray, space: Any, size: int) -> np.ndarray:
        if numbers.shape[-1] != size:
            raise UsageError(
                f"the action mask has {numbers.shape[-1]} values, and {space} needs {size}: one for each choice of "
                "each discrete part, and for MultiBinary two for each switch, whether it may be off and may be on."
            )
        legal = numbers.astype(bool)
        if numbers.dtype != bool and np.count_nonzero(legal != numbers):
            raise UsageError("the action mask must hold only 1 or True for legal, and 0 or False for illegal.")
        return legal

    def check(self, legal: np.ndarray) -> np.ndarray:
        has_a_choice = np.logical_or.reduceat(legal, self._starts, -1)
        if np.count_nonzero(has_a_choice) < has_a_choice.size:
            where = f" for {self._labels[np.argwhere(~has_a_choice)[0][-1]]}" * (len(self._labels) > 1)
            raise UsageError(
                f"the action mask leaves no legal action{where}. End the episode in such a state, or add an action "
                "that passes."
            )
        return legal
