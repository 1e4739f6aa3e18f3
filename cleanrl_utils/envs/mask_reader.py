"""Find where an environment keeps its action mask, and read it there."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import RunError, UsageError, raised_by_users_code
from cleanrl_utils.base.layers import layers
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.inspection import first_reset
from cleanrl_utils.spaces.actions import as_choices
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import Path, leaves, pick

MASK_KEYS = ("action_mask", "action_masks")


def masks_method(env: Any) -> Callable[[], Any] | None:
    """What gives its `action_masks`, a method or an attribute. A batch that has none asks its environments."""
    for layer in layers(env):
        if getattr(layer, "action_masks", None) is not None:
            return lambda: masks() if callable(masks := layer.action_masks) else masks
    inner = env.unwrapped
    holds_envs = isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    if holds_envs and all(inner.call("has_wrapper_attr", "action_masks")):
        return lambda: np.fromiter(inner.call("action_masks"), object)
    return None


def _mask_path(space: gym.Space, key: str) -> Path | None:
    paths = (path[: path.index(key) + 1] for path, _ in leaves(space) if key in path)
    return next(paths, None)


def _mask_key(info: Mapping[str, Any]) -> str | None:
    return next(filter(info.__contains__, MASK_KEYS), None)


def find_mask(env: gym.Env, info: Mapping[str, Any]) -> tuple[Path | None, Callable[[], Any] | None, str | None]:
    """Its path in the observation, its method and its key in `info`. The first that is not None counts.

    An entry `action_masks` is an ordinary one if the mask is anywhere else too, as stored runs have it.
    """
    method, key, space = masks_method(env), _mask_key(info), env.observation_space
    path = _mask_path(space, "action_mask") or (None if method or key else _mask_path(space, "action_masks"))
    return path, method, key


def seeks_mask(args: ScriptArgs, env: gym.Env) -> bool:
    return getattr(args, "mask_actions", False) and MaskLayout(env.action_space).size > 0


def refuse_late_mask(info: Mapping[str, Any]) -> None:
    if key := _mask_key(info):
        raise RunError(f'info["{key}"] was missing from the first reset. Set it in every reset too.')


class MaskReader:
    """The mask is an entry of the observation, or else `action_masks`, or else in `info`. `size` is 0 without one."""

    def __init__(self, env: gym.Env, args: ScriptArgs, wanted: bool) -> None:
        self.layout = MaskLayout(as_choices(env.action_space))
        self.size = 0
        self.path: Path | None = None
        self.method: Callable[[], Any] | None = None
        self.is_seen = False  # whether the networks read it too
        self._is_sought = wanted and self.layout.size > 0
        if self._is_sought:
            # Only a reset shows whether `info` has one. It also shows a mask of the wrong form before a run begins.
            with own_random_streams(args.seed), raised_by_users_code(f"resetting {args.env_id}"):
                obs, info = first_reset(env, args.env_id)
                self.path, self.method, self._key = places = find_mask(env, info)
                if any(places):
                    self.size = self.layout.size
                    self.read(obs, info, True, self.method)

    def holds(self, path: Path) -> bool:
        """Whether this entry of the observation is the mask, or a part of it."""
        return self.path is not None and path[: len(self.path)] == self.path

    def read(
        self, obs: Any, info: Mapping[str, Any], will_act: Any, method: Callable[[], Any] | None
    ) -> np.ndarray | None:
        """[choices], or [envs, choices] if `will_act` is an array. Where nothing is chosen, it may be missing."""
        if not self.size:
            if self._is_sought:
                refuse_late_mask(info)
            return None
        batch = getattr(will_act, "shape", ())
        if not (will_act.any() if batch else will_act) and not self.is_seen:
            return np.ones((*batch, self.size), bool)
        legal = self.layout.flat(self._as_given(obs, info, method), batch)
        if batch or will_act:
            self.layout.check(legal[will_act] if batch else legal)
        return legal | ~will_act[:, None] if batch and not self.is_seen else legal

    def _as_given(self, obs: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
        if self.path is not None:
            return pick(obs, self.path)
        if method is not None:
            return method()
        if self._key is None or self._key not in info:
            raise UsageError(f'info["{self._key}"] is missing. Set it in every reset, and every step that goes on.')
        return info[self._key]
