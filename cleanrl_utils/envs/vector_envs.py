"""Step a user's `gymnasium.vector.VectorEnv`, in any of the three autoreset modes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import RunError, UsageError
from cleanrl_utils.base.info import SUCCESS_KEYS, info_numbers, stack_info, success_of
from cleanrl_utils.base.layers import layers
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.adapter import Adapter
from cleanrl_utils.envs.mask_reader import masks_method
from cleanrl_utils.envs.simulator import Simulator
from cleanrl_utils.envs.vector import Envs, Step
from cleanrl_utils.spaces.encoded import Encoded

DECLARE = 'If it obeys reset(options={"reset_mask": mask}), set its metadata["reset_mask"] to True.'


class VectorEnvs(Envs):
    """Episodes that the simulator leaves ended are reset here, by `reset_mask`.

    A NEXT_STEP simulator that does not declare that option spends a step on each reset. That step is marked in `idle`.
    `single` is the script's environment, which says how observations, masks and actions are converted.
    """

    def __init__(self, env: VectorEnv, single: Adapter, args: ScriptArgs) -> None:
        super().__init__(env.num_envs, single.observation_space, single.action_space)
        self._simulator = simulator = Simulator(env)
        self._single, self.frames = single, single.observation_space.frames
        self._any_step_succeeds = args.success_at == "any"
        self._is_declared = simulator.obeys_a_mask or env.metadata.get("reset_mask")
        self.resets_alone = env.num_envs == 1 or simulator.obeys_a_mask or simulator.mode == AutoresetMode.DISABLED
        self.max_episode_steps = args.max_episode_steps or simulator.limit
        self.device = single.unwrapped.simulator.device  # type: ignore[attr-defined]
        self.charted = env.metadata.get("log_info", ())
        self.stateful = [
            each for each in layers(env) if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ]
        if isinstance(self.observation_space, Encoded) and single.masks.size:
            self.legal = np.ones((self.num_envs, single.masks.size), bool)
        if self.max_episode_steps != simulator.limit and not self.resets_alone:
            env.close()
            raise UsageError(
                "--max-episode-steps cannot end one episode of this VectorEnv. "
                f"Let it take max_episode_steps as an argument. {DECLARE}"
            )

    def set_progress(self, share: float) -> None:
        set_progress(self._simulator.env, share)

    def _as_one(self) -> gym.Env:
        self._single.unwrapped.simulator = self._simulator  # type: ignore[attr-defined]
        return self._single

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        self._awaits_reset = np.zeros(self.num_envs, bool)
        obs, info = self._simulator.reset(seeds)
        self._method = masks_method(self._simulator.env)
        self._obs, self.legal = self._single.frame(obs, info, ~self._awaits_reset, self._method)
        return self._obs

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        obs, info = self._simulator.reset(mask=None if chosen.all() else chosen.copy())
        obs, legal = self._single.frame(obs, info, chosen, self._method)
        holds_masks = self._single.masks.size and legal is None  # which need not be given for the others
        if not (self._is_declared or holds_masks):
            self._check_left_alone(obs, ~chosen)
        if self.legal is not None and legal is not None:
            self.legal[chosen] = legal[chosen]
        return obs[chosen]

    def _check_left_alone(self, obs: np.ndarray, others: np.ndarray) -> None:
        if not np.array_equal(obs[others], self._obs[others]):
            raise RunError(f"with autoreset disabled, resetting one environment changed the others. {DECLARE}")

    def _step(self, actions: np.ndarray) -> Step:
        simulator, single = self._simulator, self._single
        obs, reward, terminated, truncated, info = simulator.step(
            single.to_env(actions.astype(self.action_space.dtype))
        )
        self.idle, self._awaits_reset = self._awaits_reset, np.zeros(self.num_envs, bool)
        reward[self.idle], terminated[self.idle], truncated[self.idle] = 0.0, False, False
        ended = terminated | truncated
        has_reset = simulator.mode == AutoresetMode.SAME_STEP
        left_ended = np.zeros_like(ended) if has_reset else ended
        obs, self.legal = single.frame(obs, info, ~left_ended, self._method)
        self._obs, final_obs = obs, obs.copy()
        for index in np.flatnonzero(ended).tolist() if has_reset else ():
            if (last := simulator.last_observation(info, index)) is not None:
                final_obs[index] = single.frame(last, {}, False, None)[0]
            elif not terminated[index]:
                raise RunError('a time limit needs the last observation. Let the VectorEnv set info["final_obs"].')
        if (too_long := self._too_long(ended)) is not None:
            truncated, left_ended = truncated | too_long, left_ended | too_long
        self._read_info(info, ended, terminated | truncated)
        if simulator.env.metadata.get("reports_divergence"):  # such a step ends its episode, and teaches nothing
            self.idle = self.idle | info["diverged"]
        if np.count_nonzero(left_ended):
            if self.resets_alone or left_ended.all():
                obs[left_ended] = self._restart(left_ended)
            else:
                self._awaits_reset = left_ended
        return Step(obs, reward, terminated, truncated, final_obs)

    def _too_long(self, ended: np.ndarray) -> np.ndarray | None:
        """The episodes that this step takes to the time limit, and that the simulator has not ended."""
        limit = self.max_episode_steps
        if not limit or not np.count_nonzero(at_limit := self._started <= self._clock + 1 - limit):
            return None
        too_long = at_limit & ~ended & ~self.idle
        if too_long.any() and not (self.resets_alone or (too_long | ended).all()):
            raise RunError(
                f"the VectorEnv declares a limit of {limit:,} steps, and went past it. "
                f"Let it truncate its episodes there. {DECLARE}"
            )
        return too_long

    def _read_info(self, info: Mapping[str, Any], has_ended: np.ndarray, is_last: np.ndarray) -> None:
        info_of = self._simulator.info_of
        for index in np.flatnonzero(~self.idle if self._any_step_succeeds else is_last).tolist():
            success = success_of(info_of(info, index, has_ended[index], SUCCESS_KEYS))
            if not math.isnan(success):
                self._success[index] = np.fmax(self._success[index], success)
        if (keys := self.info_keys) and (columns := self._simulator.whole_columns(info, keys)) is not None:
            self.info = {}
            self._keep_columns(columns)
        elif keys:
            infos = [info_of(info, index, has_ended[index], keys) for index in range(self.num_envs)]
            self.info = stack_info([info_numbers(each, keys) for each in infos])

    def step(self, actions: np.ndarray) -> Step:
        """An idle step is no part of an episode. It repeats the last reward, where a 0 would distort their scale."""
        earlier = self._last_reward
        step = super().step(actions)
        self._started[self.idle] = self._clock
        self._last_reward = np.where(self.idle, earlier, step.reward)
        return step._replace(reward=self._last_reward)

    def close(self) -> None:
        self._simulator.env.close()
