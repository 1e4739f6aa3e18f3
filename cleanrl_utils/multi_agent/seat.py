"""One agent's side of a game: its observation as a vector, its legal choices, and its action from a vector."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.envs.inspection import check_flattens, check_observation
from cleanrl_utils.envs.mask_reader import MASK_KEYS
from cleanrl_utils.spaces.actions import as_choices, choices_of
from cleanrl_utils.spaces.encoded import Encoded
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import leaves, pick
from cleanrl_utils.spaces.packed import NUMERIC


def mask_in(source: Any) -> Any:
    """In an observation or an info, or None."""
    if isinstance(source, dict):
        for key in MASK_KEYS:
            if key in source:
                return source[key]
    return None


def as_declared(obs: Any, space: gym.Space) -> Any:
    """Games often give {"observation": ..., "action_mask": ...} and declare the space of the first entry alone."""
    is_wrapped = isinstance(obs, dict) and "observation" in obs and "observation" not in getattr(space, "keys", tuple)()
    return obs["observation"] if is_wrapped else obs


class Seat:
    def __init__(self, name: str, observation_space: Any, action_space: Any, frames: int) -> None:
        check_flattens(observation_space)
        if not isinstance(action_space, NUMERIC):
            raise UsageError(f"{name} acts in {action_space}. Make that a Box, Discrete, MultiDiscrete or MultiBinary.")
        self.name, self._source, self._frames = name, observation_space, frames
        self.action_space = as_choices(action_space)
        self.frame_size = spaces.flatdim(observation_space)
        parts = dict(leaves(observation_space))
        self._boxes = list(parts) if all(isinstance(part, spaces.Box) for part in parts.values()) else []
        self.masks = MaskLayout(self.action_space)
        self._first, counts = choices_of(self.action_space)
        self._places = counts.cumsum() - counts
        self._start = int(action_space.start) if isinstance(action_space, spaces.Discrete) else None
        self._is_masked = self._is_checked = False
        self.stack: np.ndarray | None = None

    @property
    def observation_space(self) -> Encoded:
        """With a mask, if it declares one or has met one so far."""
        keys = [key for key in MASK_KEYS if isinstance(self._source, spaces.Dict) and key in self._source.spaces]
        size = self.masks.size if keys or self._is_masked else 0
        return Encoded(self._source, self._frames, mask_size=size, mask_path=(keys[0],) if keys and size else None)

    def frame(self, obs: Any) -> np.ndarray:
        obs = as_declared(obs, self._source)
        if not self._is_checked:
            check_observation(obs, self._source)
            self._is_checked = True
        frame: Any
        if self._boxes == [()]:
            frame = np.asarray(obs).ravel()
        elif self._boxes:  # as below, but sooner
            frame = np.concatenate([pick(obs, path) for path in self._boxes], axis=None)
        else:
            frame = spaces.flatten(self._source, obs)
        if len(frame) != self.frame_size:
            raise UsageError(f"the observation has {len(frame)} numbers, and its space {self.frame_size}.")
        return frame

    def see(self, frame: np.ndarray) -> np.ndarray:
        """What the networks read after this frame."""
        if self._frames == 1:
            return frame
        self.stack = stacked(self.stack, frame, self._frames)
        return self.stack

    def legal(self, obs: Any, info: Any) -> Any:
        """A boolean for each choice, or None if there is no mask."""
        mask = mask_in(obs)
        if mask is None:
            mask = mask_in(info)
        if mask is None or not self.masks.size:
            return None
        self._is_masked = True
        return self.masks.check(self.masks.flat(mask))

    def action(self, numbers: np.ndarray, legal: np.ndarray) -> Any:
        """As the game takes it."""
        action: Any
        if self._start is not None:  # one choice, for which plain Python is faster
            action = int(numbers[0])
            choice = action - self._start
            is_legal = 0 <= choice < len(legal) and legal[choice]
        else:
            action = numbers.reshape(self.action_space.shape).astype(self.action_space.dtype)
            choices = numbers.astype(int) - self._first if self.masks.size else self._first
            is_legal = ((choices >= 0) & (choices < self.masks.counts)).all() and legal[choices + self._places].all()
        if not is_legal:
            raise UsageError(
                f"{self.name} was given the illegal action {action}. Its action mask is {legal.astype(int)}, and a "
                "policy has to choose where that is 1."
            )
        return action

    def random_action(self, legal: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Uniform over the legal choices, or between the bounds. Where a bound is missing, it is normal."""
        if self.masks.size:
            parts = np.split(generator.random(len(legal)) + legal, self._places[1:])
            return self._first + [part.argmax() for part in parts]
        low, high = self.action_space.low.ravel(), self.action_space.high.ravel()
        is_bounded = np.isfinite(low) & np.isfinite(high)
        uniform = generator.uniform(np.where(is_bounded, low, 0), np.where(is_bounded, high, 0))
        return np.where(is_bounded, uniform, generator.normal(size=len(low)).clip(low, high))
