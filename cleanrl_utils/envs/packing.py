"""Wrap an environment so that its nested observation and its action mask come as one array, and its action too."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import RunError, UsageError, did_you_mean, raised_by_users_code
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.inspection import first_reset, layers
from cleanrl_utils.envs.vector_envs import Simulator, VectorEnvs, masks_method
from cleanrl_utils.spaces.masks import MaskLayout
from cleanrl_utils.spaces.nesting import Path, is_named, leaves, name_of, pick
from cleanrl_utils.spaces.packed import MASK, NUMERIC, Joined, Packed, action_entries, choices_of, joined_space


def _check_keys(flag: str, keys: Sequence[str], names: Sequence[str]) -> None:
    for key in keys:
        if names == [""]:
            raise UsageError(f"{flag} names entries of a Dict or Tuple observation, and this task's is neither.")
        if not any(is_named(name, [key]) for name in names):
            hint = did_you_mean(key, names)
            raise UsageError(f"{flag}: there is no entry {key}.{hint} There are: {', '.join(names)}.")


def _usable_entries(space: gym.Space, ignore_keys: Sequence[str]) -> dict[Path, gym.Space]:
    _check_keys("--ignore-keys", ignore_keys, [name_of(path) for path, _ in leaves(space)])
    entries = {path: part for path, part in leaves(space) if not is_named(name_of(path), ignore_keys)}
    unusable = {name_of(path): type(part).__name__ for path, part in entries.items() if not isinstance(part, NUMERIC)}
    if "" in unusable:
        raise UsageError(f"the observation is a {unusable['']} space, which no network here reads. Wrap it in a Box.")
    if unusable:
        names = " or ".join(f"{name} (a {kind} space)" for name, kind in unusable.items())
        raise UsageError(
            f"no network here reads the observation's entry {names}. "
            f"Leave it out with --ignore-keys {shlex.join([*ignore_keys, *unusable])}"
        )
    return {path: part for path, part in entries.items() if 0 not in (part.shape or ())}


def _check_actions(space: gym.Space) -> None:
    if not (entries := action_entries(space)):
        raise UsageError(f"the action space {space} is empty. Give it an entry.")
    for name, part in entries.items():
        if not isinstance(part, NUMERIC) or (isinstance(part, gym.spaces.Box) and part.low.dtype.kind != "f"):
            raise UsageError(f"{name} is {part}. Make it a Box of floats, Discrete, MultiDiscrete or MultiBinary.")


class Pack(gym.Wrapper):
    """The mask is the observation's entry action_mask, or else `action_masks()`, or else info["action_mask"]."""

    observation_space: Any
    action_space: Any

    def __init__(self, env: gym.Env, args: ScriptArgs, ignore_keys: Sequence[str], mask_actions: bool) -> None:
        super().__init__(env)
        _check_actions(env.action_space)
        entries = _usable_entries(env.observation_space, ignore_keys)
        self.action_space = joined_space(env.action_space)
        self.masks = MaskLayout(env.action_space)
        self.seeks_mask = mask_actions and self.masks.size > 0
        self.mask_path: Path | None = None
        self.mask_method: Callable[[], Any] | None = None
        has_mask = self.seeks_mask and self._find_mask(args)
        others = {path: part for path, part in entries.items() if not (has_mask and MASK in path)}
        sizes = args.frame_stack or 1, self.masks.size * has_mask
        self.observation_space = Packed(others, *sizes, self.mask_path, sees_mask=len(others) < len(entries))
        names = [name_of(field.path) for field in self.observation_space.fields.values()]
        _check_keys("--critic-only-keys", args.critic_only_keys, names)
        if all(is_named(name, args.critic_only_keys) for name in names):
            raise UsageError("--ignore-keys and --critic-only-keys leave the actor nothing to see. Name fewer entries.")

    def _find_mask(self, args: ScriptArgs) -> bool:
        """Only a reset shows whether `info` has one. It also shows a mask of the wrong form before a run begins."""
        paths = (path[: path.index(MASK) + 1] for path, _ in leaves(self.env.observation_space) if MASK in path)
        self.mask_path = next(paths, None)
        methods = (getattr(layer, "action_masks", None) for layer in layers(self.env))
        self.mask_method = next(filter(callable, methods), None)
        with own_random_streams(args.seed), raised_by_users_code(f"resetting {args.env_id}"):
            info = first_reset(self.env, args.env_id)
            if self.mask_path is None and self.mask_method is None and MASK not in info:
                return False
            self.masks.check(self.masks.flat(self.raw_mask(*self.env.reset(seed=0), self.mask_method)))
        return True

    def raw_mask(self, obs: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
        if self.mask_path is not None:
            return pick(obs, self.mask_path)
        if method is not None:
            return method()
        if MASK not in info:
            raise UsageError('info["action_mask"] is missing. Set it in every reset, and every step that goes on.')
        return info[MASK]

    def check_no_late_mask(self, info: Mapping[str, Any]) -> None:
        if self.seeks_mask and MASK in info:
            raise UsageError('info["action_mask"] was missing from the first reset. Set it in every reset too.')

    def frame(self, obs: Any, info: Mapping[str, Any], ended: bool) -> np.ndarray:
        """Nothing is chosen in an episode's last state, so its mask may be empty or missing."""
        try:
            mask: Any = True
            if not self.observation_space.mask_size:
                self.check_no_late_mask(info)
            elif not ended:
                mask = self.masks.check(self.masks.flat(self.raw_mask(obs, info, self.mask_method)))
            elif self.observation_space.sees_mask:  # the critic values it as it is
                mask = self.masks.flat(self.raw_mask(obs, info, None))
            return self.observation_space.pack(obs, mask)
        except UsageError as error:
            raise RunError(str(error)) from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._stack = np.tile(self.frame(obs, info, False), self.observation_space.frames)
        return self._stack, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if isinstance(self.action_space, Joined):
            action = self.action_space.split(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        frame = self.frame(obs, info, terminated or truncated)
        if len(frame) < len(self._stack):
            frame = self._stack = np.concatenate([self._stack[len(frame) :], frame])
        return frame, reward, terminated, truncated, info


def pack(env: gym.Env, args: ScriptArgs, ignore_keys: Sequence[str] = (), mask_actions: bool = True) -> gym.Env:
    """Observations as a `Packed` space, and Dict or Tuple actions as a `Joined` one."""
    try:
        return Pack(env, args, ignore_keys, mask_actions)
    except UsageError as error:
        env.close()
        raise UsageError(f"this script cannot train {args.env_id}: {error}") from None


class PackingSimulator(Simulator):
    """Does for a user's VectorEnv what `single` does for one environment."""

    def __init__(self, env: gym.vector.VectorEnv, single: Pack) -> None:
        super().__init__(env)
        self._single, self._method, self.action_space = single, masks_method(env), single.action_space

    def _frames(self, obs: Any, info: Mapping[str, Any], will_act: np.ndarray) -> np.ndarray:
        single, batch = self._single, (self.env.num_envs,)
        try:
            self._legal = np.ones((*batch, single.masks.size), bool)
            if not single.observation_space.mask_size:
                single.check_no_late_mask(info)
            elif will_act.any() or single.observation_space.sees_mask:
                self._legal = single.masks.flat(single.raw_mask(obs, info, self._method), batch)
                single.masks.check(self._legal[will_act])
            return single.observation_space.pack(obs, self._legal, batch)
        except UsageError as error:
            raise RunError(str(error)) from None

    def reset(self, seeds: Sequence[int] | None = None, mask: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seeds, mask)
        return self._frames(obs, info, np.ones(self.env.num_envs, bool) if mask is None else mask), info

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if isinstance(space := self._single.action_space, Joined):
            actions = space.split(actions)
        obs, reward, terminated, truncated, info = super().step(actions)
        will_act = ~(terminated | truncated) | (self.mode == gym.vector.AutoresetMode.SAME_STEP)
        return self._frames(obs, info, will_act), reward, terminated, truncated, info

    def last_observation(self, info: Mapping[str, Any], index: int) -> Any:
        last = super().last_observation(info, index)
        return None if last is None else self._single.frame(last, {}, True)

    def random_actions(self) -> Any:
        """Legal ones."""
        masks, rows = self._single.masks, self.env.num_envs
        chances = self._legal * (1 + self.env.action_space.np_random.random(self._legal.shape))
        parts = iter(np.split(chances, masks.counts.cumsum(), 1))
        columns = []
        for space in action_entries(self.action_space).values():
            if isinstance(space, gym.spaces.Box):
                space.seed(0)
                columns.append(np.stack([space.sample().ravel() for _ in range(rows)]))
            columns += [first + next(parts).argmax(1) for first in choices_of(space)[0]]
        return np.column_stack(columns).reshape(rows, *self.action_space.shape).astype(self.action_space.dtype)


class PackedVectorEnvs(VectorEnvs):
    def __init__(self, env: gym.vector.VectorEnv, single: Pack, max_episode_steps: int | None) -> None:
        frame = single.observation_space.with_frames(1)
        as_bytes = gym.spaces.Box(0, 255, frame.shape, np.uint8)
        super().__init__(env, as_bytes, max_episode_steps, PackingSimulator(env, single))
        self.observation_space = frame

    def stack_frames(self, frames: int) -> None:
        self.observation_space, self._frames = self.observation_space.with_frames(frames), frames
