"""Wrap one environment so that its observation is a network's input: flat or channels first, with frames stacked."""

from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.packing import Pack
from cleanrl_utils.spaces.encoded import Encoded, encoding_of, is_image


class Encode(gym.Wrapper):
    observation_space: Any

    def __init__(self, env: gym.Env, frames: int, as_image: bool) -> None:
        super().__init__(env)
        inner = env.observation_space
        is_encoded = isinstance(inner, Encoded)  # by a batched simulator's adapter
        self.observation_space = space = Encoded(getattr(inner, "source", inner), frames, as_image)
        self._encode: Any = np.asarray if is_encoded else space.encode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._stack = np.concatenate([self._encode(obs)] * self.observation_space.frames)
        return self._stack, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = self._encode(obs)
        if len(obs) < len(self._stack):
            obs = self._stack = np.concatenate([self._stack[len(obs) :], obs])
        return obs, reward, terminated, truncated, info


def flatten(env: gym.Env, args: ScriptArgs, keep_images: bool = False) -> gym.Env:
    """Observations as one vector, in which a Discrete is one-hot; or images with their channels first."""
    space, frames = env.observation_space, args.frame_stack or 1
    as_image = keep_images and is_image(space)
    is_flat = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
    is_ready = is_flat or (as_image and encoding_of(space).shape == space.shape)
    return env if is_ready and frames == 1 else Encode(env, frames, as_image)


def before_encoding(env: gym.Env) -> gym.Env:
    is_encoding = isinstance(env, Encode | Pack | gym.wrappers.FlattenObservation)
    return env.env if is_encoding else env  # type: ignore[attr-defined]
