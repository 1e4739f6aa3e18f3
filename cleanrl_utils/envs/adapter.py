"""Wrap an environment as a script sees it: a network's input for its observation, and one array for its action."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import RunError, UsageError
from cleanrl_utils.config.checks import check_memory
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.inspection import check_actions, closed_if_refused, refuse_entries
from cleanrl_utils.envs.mask_reader import MaskReader
from cleanrl_utils.spaces.actions import Joined, action_entries, as_choices, joined_space
from cleanrl_utils.spaces.encoded import Encoded
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.images import VECTOR, given_layouts, layout_of
from cleanrl_utils.spaces.masks import LEGAL
from cleanrl_utils.spaces.nesting import leaves, name_of, names_left
from cleanrl_utils.spaces.packed import NUMERIC, Packed


class Adapter(gym.Wrapper):
    """A `Packed` observation holds its mask. That of an `Encoded` one comes in info[LEGAL]."""

    observation_space: Any
    action_space: Any

    def __init__(self, env: gym.Env, space: Encoded | Packed, masks: MaskReader) -> None:
        super().__init__(env)
        self.observation_space, self.masks = space, masks
        self.action_space = joined_space(as_choices(env.action_space))
        self._is_packed = isinstance(space, Packed)
        self._is_joined = isinstance(self.action_space, Joined)
        is_encoded = isinstance(env.observation_space, Encoded)  # by a batched simulator's own adapter
        self._encode: Any = space.encode if isinstance(space, Encoded) and not is_encoded else np.asarray
        self._stack: np.ndarray | None = None

    def to_env(self, action: Any) -> Any:
        """One action or a batch."""
        return self.action_space.split(action) if self._is_joined else action

    def frame(
        self, obs: Any, info: Mapping[str, Any], will_act: Any, method: Callable[[], Any] | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """One frame, and the mask that travels beside it. For a batch, `will_act` is an array and not a bool."""
        space, batch = self.observation_space, getattr(will_act, "shape", ())
        try:
            legal = self.masks.read(obs, info, will_act, method)
            if self._is_packed:
                return space.pack(obs, legal, batch), None
        except UsageError as error:
            raise RunError(str(error)) from None
        if batch:
            return space.encode_batch(obs), legal
        return self._encode(obs), legal

    def _observe(self, obs: Any, info: dict[str, Any], will_act: bool) -> tuple[np.ndarray, dict[str, Any]]:
        if self._is_packed or self.masks.size:
            frame, legal = self.frame(obs, info, will_act, self.masks.method)
        else:  # the same, sooner
            frame, legal = self._encode(obs), None
        self._stack = stacked(self._stack, frame, self.observation_space.frames)
        return self._stack, info if legal is None else {**info, LEGAL: legal}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._stack = None
        return self._observe(*self.env.reset(seed=seed, options=options), will_act=True)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self.to_env(action))
        obs, info = self._observe(obs, info, will_act=not (terminated or truncated))
        return obs, reward, terminated, truncated, info


def unadapted(env: gym.Env) -> gym.Env:
    return env.env if isinstance(env, Adapter) else env


def _output_count(masks: MaskReader, action_space: gym.Space) -> int:
    boxes = [part for part in action_entries(as_choices(action_space)).values() if isinstance(part, gym.spaces.Box)]
    return masks.layout.size + sum(math.prod(box.shape) for box in boxes)


def _flat_layout(space: Any, args: ScriptArgs, keep_images: bool) -> str:
    given = given_layouts({name_of(path) or "obs": part for path, part in leaves(space)}, args.read_as)
    if keep_images and isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        return layout_of("obs", space, given)
    if set(given.values()) - {VECTOR}:
        raise UsageError("it flattens this observation. Leave --read-as out, or use ppo_structured.py.")
    return VECTOR


def flatten(env: gym.Env, args: ScriptArgs, keep_images: bool = False, mask_actions: bool = False) -> gym.Env:
    """Observations as one vector, in which a Discrete is one-hot; or images with their channels first.

    With `mask_actions`, a task's action mask is read, and the batch has it in `legal`.
    """
    with closed_if_refused(env, args.env_id):
        inner: Any = env.observation_space
        frames, size = args.frame_stack or 1, gym.spaces.flatdim(inner)
        layout, masks = _flat_layout(inner, args, keep_images), MaskReader(env, args, mask_actions)
        frame_bytes, inputs = (4 * size, size) if layout == VECTOR else (size, 0)
        check_memory(args, frames, frame_bytes, inputs, _output_count(masks, env.action_space))
        is_ready = layout == "chw" or (isinstance(inner, gym.spaces.Box) and len(inner.shape) == 1)
        if is_ready and frames == 1 and not masks.size and as_choices(env.action_space) is env.action_space:
            return env
        source = inner.source if isinstance(inner, Encoded) else inner
        return Adapter(env, Encoded(source, frames, layout, masks.size, masks.path), masks)


def pack(env: gym.Env, args: ScriptArgs, ignore_keys: Sequence[str] = (), mask_actions: bool = True) -> gym.Env:
    """Observations as a `Packed` space, and Dict or Tuple actions as a `Joined` one."""
    with closed_if_refused(env, args.env_id):
        check_actions(env.action_space)
        kept = names_left([name_of(path) for path, _ in leaves(env.observation_space)], "--ignore-keys", ignore_keys)
        usable = {path: part for path, part in leaves(env.observation_space) if name_of(path) in kept}
        unusable = {path: part for path, part in usable.items() if not isinstance(part, NUMERIC)}
        refuse_entries(unusable, f"--ignore-keys {shlex.join([*ignore_keys, *map(name_of, unusable)])}")
        masks = MaskReader(env, args, mask_actions)
        masks.is_seen = any(map(masks.holds, usable))
        entries = {path: part for path, part in usable.items() if 0 not in part.shape and not masks.holds(path)}
        layouts = given_layouts({name_of(path) or "obs": part for path, part in entries.items()}, args.read_as)
        space = Packed(entries, args.frame_stack or 1, masks.size, masks.path, masks.is_seen, layouts)
        names_left([name_of(each.path) for each in space.fields.values()], "--critic-only-keys", args.critic_only_keys)
        inputs = sum(math.prod(each.space.shape) for each in space.fields.values() if each.kind in ("vector", "bits"))
        check_memory(args, space.frames, space.frame_bytes, inputs, _output_count(masks, env.action_space))
        return Adapter(env, space, masks)
