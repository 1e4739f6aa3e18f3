"""Step environments with EnvPool's C++ simulators, under the ids that Gymnasium uses."""

import functools
import re
import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import UsageError, first_line, import_extra
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.making import make_gym_env
from cleanrl_utils.envs.vector import Envs, SingleEnv, Step
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.opengl import ensure_envpool_draws, ensure_opengl, load_egl_first
from cleanrl_utils.spaces.encoded import Encoded

_CONTACTS = {"post_constraint": True, "use_contact_force": True, "contact_cost_weight": 0.0}
# Without these options, the contact forces in their observations are 0.
AS_GYMNASIUM: dict[str, Any] = {"Humanoid-v4": _CONTACTS, "HumanoidStandup-v4": {"post_constraint": True}}


def envpool_id(env_id: str) -> str:
    """dm_control/ball_in_cup-catch-v0 is BallInCupCatch-v1 there."""
    if match := re.fullmatch(r"dm_control/(.+)-v0", env_id):
        return "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", match[1])) + "-v1"
    return env_id


@functools.cache
def _dm_control_keys(env_id: str) -> set[str]:
    """EnvPool gives all tasks of a domain the same entries, including some that dm_control hides."""
    with closing(make_gym_env(ScriptArgs(env_id=env_id))) as env:
        return set(env.observation_space)  # type: ignore[call-overload]


class EnvPoolEnvs(Envs):
    def __init__(self, args: ScriptArgs, num_envs: int) -> None:
        load_egl_first()
        self._envpool = import_extra("envpool", "envpool")
        self._id = envpool_id(args.env_id)
        if self._id not in self._envpool.list_all_envs():
            raise UsageError(f"EnvPool does not have {args.env_id}. Use --env-backend gymnasium.")
        as_gymnasium = getattr(args, "match_gymnasium", False)
        self._options = (AS_GYMNASIUM.get(self._id, {}) if as_gymnasium else {}) | args.env_kwargs
        self._options |= {"num_envs": num_envs, "num_threads": min(num_envs, thread_count(args))}
        if args.max_episode_steps:
            self._options["max_episode_steps"] = args.max_episode_steps
        if args.render_mode:
            ensure_envpool_draws()
            size = {"render_width": args.video_size, "render_height": args.video_size * 3 // 4}
            self._options |= {"render_mode": args.render_mode, **size}
        try:
            with warnings.catch_warnings(action="ignore"):  # about the precision of its own bounds
                spec = self._envpool.make_spec(self._id, **self._options)
                space, action_space = spec.observation_space, spec.action_space
        except Exception as error:
            raise UsageError(
                f"EnvPool cannot create {args.env_id} ({first_line(error)}). Check --env-kwargs."
            ) from None
        self.max_episode_steps = spec.config.max_episode_steps
        self._step_seconds = getattr(spec.config, "ctrl_dt", None)
        self._pool: Any = None
        self._keys = sorted(space) if isinstance(space, gym.spaces.Dict) else None  # as Gymnasium flattens them
        if self._keys and as_gymnasium and args.env_id.startswith("dm_control/"):
            if args.capture_video:
                ensure_opengl()  # before dm_control is imported
            self._keys = [key for key in self._keys if key in _dm_control_keys(args.env_id)]
        flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),), space.dtype or np.float64)
        if self._keys:
            flat = Encoded(gym.spaces.Dict({key: space[key] for key in self._keys}))
        super().__init__(num_envs, flat, action_space)

    def single(self, args: ScriptArgs) -> gym.Env:
        env = SingleEnv(self, args.log_info, (lambda: self._pool.render()[0]) if args.render_mode else None)
        env.metadata = {"render_fps": self._step_seconds and 1 / self._step_seconds}
        return env

    def _flatten(self, obs: Any) -> np.ndarray:
        parts = [obs] if self._keys is None else [obs[key] for key in self._keys]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        self.close()
        with warnings.catch_warnings(action="ignore"):  # a pool takes its seeds only when it is made
            self._pool = self._envpool.make_gymnasium(self._id, seed=list(seeds), **self._options)
        return self._flatten(self._pool.reset()[0])

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        return self._flatten(self._pool.reset(np.flatnonzero(chosen).astype(np.int32))[0])

    def _step(self, actions: np.ndarray) -> Step:
        obs, reward, terminated, truncated, info = self._pool.step(actions.astype(self.action_space.dtype))
        self._keep_columns(info)
        obs = final_obs = self._flatten(obs)
        if (ended := terminated | truncated).any():  # left alone, it would spend the next step resetting
            obs = obs.copy()
            obs[ended] = self._restart(ended)
        return Step(obs, reward.astype(np.float64), terminated, truncated, final_obs)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
