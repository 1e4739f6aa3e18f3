"""Step a user's `gymnasium.vector.VectorEnv`, of arrays or tensors, in any of the three autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from cleanrl_utils.base.errors import RunError, UsageError, raised_by_users_code
from cleanrl_utils.base.info import SUCCESS_KEYS, info_value, stack_info, success_of
from cleanrl_utils.envs.inspection import layers, time_limit
from cleanrl_utils.envs.vector import Envs, Step
from cleanrl_utils.spaces.encoded import Encoded, encoding_of, leaves, pick

OF_SINGLE_ENVS = gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv
PROBE_STEPS = 3


def _each_leaf(value: Any, function: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_leaf(item, function) for key, item in value.items()}
    is_nested = isinstance(value, tuple) and not all(isinstance(item, str) for item in value)  # texts come as a tuple
    return tuple(_each_leaf(item, function) for item in value) if is_nested else function(value)


def to_numpy(value: Any) -> Any:
    """Copies, since a simulator may write into the same buffers again."""
    return _each_leaf(value, lambda leaf: np.array(leaf.numpy(force=True) if torch.is_tensor(leaf) else leaf))


def _info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's share of a batched info, in which `_key` says who has set `key`."""
    own = {}
    for key, value in info.items():
        if f"_{key}" not in info or info[f"_{key}"][index]:
            is_batched = np.ndim(value) > 0 if not isinstance(value, list) else True
            own[key] = _info_of(value, index) if isinstance(value, Mapping) else value[index] if is_batched else value
    return own


def masks_method(env: VectorEnv) -> Callable[[], Any] | None:
    """What gives a batch of masks: its own `action_masks`, or else those of the environments that it holds."""
    inner = env.unwrapped
    own = next(filter(callable, (getattr(layer, "action_masks", None) for layer in layers(env))), None)
    if own is None and isinstance(inner, OF_SINGLE_ENVS) and all(inner.call("has_wrapper_attr", "action_masks")):
        return lambda: np.fromiter(inner.call("action_masks"), object)
    return own


class Simulator:
    """A VectorEnv seen in NumPy arrays. It is given tensors if it gives tensors."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.action_space: Any = env.single_action_space
        self._device: torch.device | None = None
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        try:
            self.mode = AutoresetMode(mode)
        except ValueError:
            env.close()
            raise UsageError(
                f"{type(env.unwrapped).__name__} does not say when it resets an environment. Set its "
                'metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED.'
            ) from None

    @property
    def device(self) -> str:
        """Where its tensors are, or else where it says that it runs."""
        return str(self._device or getattr(self.env.unwrapped, "device", None) or "cpu")

    def _as_its_own(self, value: Any) -> Any:
        if self._device is None:
            return value
        return _each_leaf(value, lambda leaf: torch.as_tensor(leaf, device=self._device))

    def reset(self, seeds: Sequence[int] | None = None, mask: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        takes_a_list = isinstance(self.env.unwrapped, OF_SINGLE_ENVS)
        seed: Any = seeds and (list(seeds) if takes_a_list else seeds[0])
        options = None if mask is None else {"reset_mask": mask if takes_a_list else self._as_its_own(mask)}
        with raised_by_users_code("the environment"):
            obs, info = self.env.reset(seed=seed, options=options)
        first = pick(obs, next(leaves(self.env.single_observation_space))[0])
        self._device = first.device if torch.is_tensor(first) else None
        return to_numpy(obs), info

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        with raised_by_users_code("the environment"):
            obs, *columns, info = self.env.step(self._as_its_own(actions))
        reward, terminated, truncated = (to_numpy(column).reshape(self.env.num_envs) for column in columns)
        return to_numpy(obs), reward.astype(np.float64), terminated.astype(bool), truncated.astype(bool), info

    def random_actions(self) -> Any:
        return self.env.action_space.sample()

    def last_observation(self, info: Mapping[str, Any], index: int) -> Any:
        """Of an episode that a SAME_STEP environment has just reset, or None if it was not kept."""
        final = info.get("final_obs", info.get("final_observation"))
        if isinstance(final, Mapping | tuple):
            return to_numpy(_each_leaf(final, lambda leaf: leaf[index]))
        return None if final is None else to_numpy(final[index])

    def info_of(self, info: Mapping[str, Any], index: int, ended: bool, keys: Sequence[str]) -> dict[str, Any]:
        """The info of one environment's step. Only what leads to these keys is looked at."""

        def wanted(source: Mapping[str, Any]) -> dict[str, Any]:
            return {name: source[name] for name in source if any(key.startswith(str(name).lstrip("_")) for key in keys)}

        final = info.get("final_info") if ended else None
        if final is None:
            return _info_of(wanted(info), index)
        return _info_of(wanted(final), index) if isinstance(final, Mapping) else final[index]


class OneOfVector(gym.Env):
    """A VectorEnv of one as an ordinary environment, for evaluation. `make_more` builds the batch for training."""

    def __init__(self, env: VectorEnv, make_more: Any, max_episode_steps: int | None) -> None:
        self._simulator, self.make_more = Simulator(env), make_more
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.max_episode_steps = max_episode_steps or declared_limit(env)
        self.spec = gym.envs.registration.EnvSpec("Single-v0", max_episode_steps=self.max_episode_steps)
        if method := masks_method(env):
            self.action_masks = lambda: self._only(method())

    def _only(self, batch: Any) -> Any:
        return _each_leaf(batch, lambda leaf: leaf[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._simulator.reset(None if seed is None else [seed])
        return self._only(obs), self._simulator.info_of(info, 0, False, ["action_mask"])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        simulator = self._simulator
        batch: Any = create_empty_array(self.action_space)
        obs, reward, terminated, truncated, info = simulator.step(concatenate(self.action_space, [action], batch))
        ended = terminated[0] or truncated[0]
        last = simulator.last_observation(info, 0) if ended else None
        own_info = simulator.info_of(info, 0, ended, [*SUCCESS_KEYS, "action_mask"])
        return self._only(obs) if last is None else last, reward[0], terminated[0], truncated[0], own_info

    def render(self) -> Any:
        frames = self._simulator.env.render()
        return None if frames is None else to_numpy(frames if np.ndim(frames[0]) == 2 else frames[0])

    def close(self) -> None:
        self._simulator.env.close()


def declared_limit(env: VectorEnv) -> int | None:
    inner = env.unwrapped
    if isinstance(inner, gym.vector.AsyncVectorEnv):
        return time_limit(env) or getattr(inner.get_attr("spec")[0], "max_episode_steps", None)
    return time_limit(env) or (time_limit(inner.envs[0]) if isinstance(inner, gym.vector.SyncVectorEnv) else None)


class VectorEnvs(Envs):
    """Episodes that the simulator leaves ended are reset here, by `reset_mask`.

    A NEXT_STEP simulator without that option spends a step on each reset. That step is marked in `idle`.
    """

    def __init__(
        self,
        env: VectorEnv,
        observation_space: gym.Space,
        max_episode_steps: int | None,
        simulator: Simulator | None = None,
    ) -> None:
        encoding = encoding_of(observation_space)
        self._frame = Encoded(encoding.source, 1, encoding.as_image)
        self._simulator = simulator or Simulator(env)
        super().__init__(env.num_envs, self._frame, self._simulator.action_space)
        self.resets_alone = env.num_envs == 1 or isinstance(env.unwrapped, OF_SINGLE_ENVS) or self._obeys_a_mask()
        self.device = self._simulator.device
        own_limit = declared_limit(env)
        self.max_episode_steps = max_episode_steps or own_limit
        self._added_limit = max_episode_steps if max_episode_steps != own_limit else None
        if self._added_limit and not self.resets_alone:
            raise UsageError(
                "--max-episode-steps cannot end one episode of this VectorEnv, which ignores the option reset_mask. "
                "Let it take max_episode_steps as an argument."
            )

    def _obeys_a_mask(self) -> bool:
        """By trial, since nothing declares it: a reset of the first must leave the others where they were."""
        simulator, space, first = self._simulator, self._simulator.env.action_space, np.arange(self.num_envs) == 0
        space.seed(0)
        simulator.reset([0])
        for _ in range(PROBE_STEPS):
            obs, _, terminated, truncated, _ = simulator.step(simulator.random_actions())
            if (terminated | truncated).any():
                break
        others = self._frame.encode_batch(obs)[1:]
        with suppress(RunError):  # it may refuse the option
            kept = np.array_equal(self._frame.encode_batch(simulator.reset(mask=first)[0])[1:], others)
            would_show = not np.array_equal(self._frame.encode_batch(simulator.reset()[0])[1:], others)
            return kept and (would_show or simulator.mode == AutoresetMode.DISABLED)
        return False

    def _reset(self, seeds: Sequence[int]) -> np.ndarray:
        self._awaits_reset = np.zeros(self.num_envs, bool)
        self._last_reward = np.zeros(self.num_envs)
        return self._frame.encode_batch(self._simulator.reset(seeds)[0])

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        return self._frame.encode_batch(self._simulator.reset(mask=None if chosen.all() else chosen.copy())[0])[chosen]

    def _step(self, actions: np.ndarray) -> Step:
        simulator = self._simulator
        obs, reward, terminated, truncated, info = simulator.step(actions.astype(self.action_space.dtype))
        obs = self._frame.encode_batch(obs)
        self.idle, self._awaits_reset = self._awaits_reset, np.zeros(self.num_envs, bool)
        reward[self.idle], terminated[self.idle], truncated[self.idle] = 0.0, False, False
        ended, final_obs = terminated | truncated, obs.copy()
        left_ended = ended
        if simulator.mode == AutoresetMode.SAME_STEP:
            left_ended = np.zeros_like(ended)
            for index in np.flatnonzero(ended).tolist():
                if (last := simulator.last_observation(info, index)) is not None:
                    final_obs[index] = self._frame.encode(last)
                elif not terminated[index]:
                    raise RunError('a time limit needs the last observation. Let the VectorEnv set info["final_obs"].')
        if self._added_limit:
            too_long = (self._clock + 1 - self._started >= self._added_limit) & ~ended
            truncated, left_ended = truncated | too_long, left_ended | too_long
        self._read_info(info, terminated | truncated)
        self._deal_with(left_ended, obs)
        return Step(obs, reward, terminated, truncated, final_obs)

    def _read_info(self, info: Mapping[str, Any], ended: np.ndarray) -> None:
        for index in np.flatnonzero(ended).tolist():
            self._success[index] = success_of(self._simulator.info_of(info, index, True, SUCCESS_KEYS))
        if keys := self.info_keys:
            infos = [self._simulator.info_of(info, index, ended[index], keys) for index in range(self.num_envs)]
            self.info = {key: stack_info([info_value(each, key) for each in infos], key) for key in keys}

    def _deal_with(self, left_ended: np.ndarray, obs: np.ndarray) -> None:
        if not left_ended.any():
            return
        if self.resets_alone or left_ended.all():
            obs[left_ended] = self._restart(left_ended)
        elif self._simulator.mode == AutoresetMode.NEXT_STEP:
            self._awaits_reset = left_ended
        else:
            raise RunError('with autoreset disabled, the VectorEnv must obey reset(options={"reset_mask": mask}).')

    def step(self, actions: np.ndarray) -> Step:
        """An idle step is no part of an episode. It repeats the last reward, where a 0 would distort their scale."""
        step = super().step(actions)
        self._started[self.idle] = self._clock
        self._last_reward = np.where(self.idle, self._last_reward, step.reward)
        return step._replace(reward=self._last_reward)

    def close(self) -> None:
        self._simulator.env.close()
