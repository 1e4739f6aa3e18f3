"""A user's `gymnasium.vector.VectorEnv`, of arrays or tensors, seen in NumPy; and one of its environments alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.base.info import SUCCESS_KEYS
from cleanrl_utils.base.layers import layers, time_limit
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.mask_reader import MASK_KEYS, masks_method
from cleanrl_utils.spaces.nesting import leaves, pick

OF_SINGLE_ENVS = SyncVectorEnv | AsyncVectorEnv
# Other wrappers may keep something for each environment, and forget it for all of them at any reset.
KEEP_NOTHING = (
    gym.vector.VectorObservationWrapper,
    gym.vector.VectorActionWrapper,
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.DictInfoToList,
)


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


def _wanted(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    def is_wanted(name: str) -> bool:
        return any(key.startswith(name) or name.startswith(f"{key}.") for key in keys)

    return {name: info[name] for name in info if is_wanted(str(name).lstrip("_"))}


def _is_whole(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(_is_whole(item) and not str(key).startswith("_") for key, item in value.items())
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _as_a_dict(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Undoes DictInfoToList."""
    batched: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        batched[key] = np.fromiter((info.get(key) for info in infos), object)
        batched[f"_{key}"] = [key in info for info in infos]
    return batched


class Simulator:
    """A VectorEnv seen in NumPy arrays. It is given tensors if it gives tensors."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self._device: torch.device | None = None
        # Without shared memory, Gymnasium's workers go on to reset an ended episode even after we have reset it.
        self._resets_late = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        self._all_ended = False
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

    @property
    def limit(self) -> int | None:
        """Its own time limit, or else the longest of those of the environments that it holds."""
        inner, limits = self.env.unwrapped, []
        if isinstance(inner, SyncVectorEnv):
            limits = [time_limit(env) for env in inner.envs]
        elif isinstance(inner, AsyncVectorEnv):
            limits = [getattr(spec, "max_episode_steps", None) for spec in inner.get_attr("spec")]
        return time_limit(self.env) or (max(filter(None, limits)) if limits and all(limits) else None)

    @property
    def obeys_a_mask(self) -> bool:
        """Whether it declares, as Gymnasium's own batches do in their manual, that it obeys the option reset_mask."""
        *wrappers, inner = layers(self.env)
        is_declared = self.env.metadata.get("reset_mask") or (
            isinstance(inner, OF_SINGLE_ENVS) and not self._resets_late
        )
        return bool(is_declared) and all(isinstance(wrapper, KEEP_NOTHING) for wrapper in wrappers)

    def _as_its_own(self, value: Any) -> Any:
        if self._device is None:
            return value
        return _each_leaf(value, lambda leaf: torch.as_tensor(leaf, device=self._device))

    def reset(self, seeds: Sequence[int] | None = None, mask: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        if self._resets_late and self._all_ended and self.mode == AutoresetMode.NEXT_STEP:
            self.step(self.env.action_space.sample())  # it ignores these
        takes_a_list = isinstance(self.env.unwrapped, OF_SINGLE_ENVS)
        seed: Any = seeds and (list(seeds) if takes_a_list or self.env.metadata.get("seed_list") else seeds[0])
        options = None if mask is None else {"reset_mask": mask if takes_a_list else self._as_its_own(mask)}
        with raised_by_users_code("the environment"):
            obs, info = self.env.reset(seed=seed, options=options)
        first = pick(obs, next(leaves(self.env.single_observation_space))[0])
        self._device = first.device if torch.is_tensor(first) else None
        return to_numpy(obs), _as_a_dict(info) if isinstance(info, list) else info

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        with raised_by_users_code("the environment"):
            obs, *columns, info = self.env.step(self._as_its_own(actions))
        reward, terminated, truncated = map(to_numpy, columns)
        if reward.size != (count := self.env.num_envs):
            raise UsageError(f"the reward must be one number for each environment, and its shape is {reward.shape}.")
        terminated, truncated = terminated.reshape(count).astype(bool), truncated.reshape(count).astype(bool)
        self._all_ended = self._resets_late and bool((terminated | truncated).all())
        info = _as_a_dict(info) if isinstance(info, list) else info
        return to_numpy(obs), reward.reshape(count).astype(np.float64), terminated, truncated, info

    def last_observation(self, info: Mapping[str, Any], index: int) -> Any:
        """Of an episode that a SAME_STEP environment has just reset, or None if it was not kept."""
        final = info.get("final_obs", info.get("final_observation"))
        if isinstance(final, Mapping | tuple):
            return to_numpy(_each_leaf(final, lambda leaf: leaf[index]))
        return None if final is None else to_numpy(final[index])

    def info_of(self, info: Mapping[str, Any], index: int, ended: bool, keys: Sequence[str]) -> dict[str, Any]:
        """The info of one environment's step. Only what leads to these keys is looked at."""
        final = info.get("final_info") if ended else None
        if final is None:
            return _info_of(_wanted(info, keys), index)
        return _info_of(_wanted(final, keys), index) if isinstance(final, Mapping) else final[index]

    def whole_columns(self, info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any] | None:
        """What leads to these keys, if that is arrays of numbers in which every environment has a row."""
        wanted = _wanted(info, keys)
        return wanted if "final_info" not in info and _is_whole(wanted) else None


class OneOfVector(gym.Env):
    """One environment of a batch, for evaluation. Any others copy its actions, and are not looked at.

    They may be different tasks, so an episode's seed picks which one it is. `make_more` builds the batch for training.
    """

    def __init__(self, env: VectorEnv, make_more: Callable[[int], VectorEnv], args: ScriptArgs) -> None:
        self.simulator, self.make_more = Simulator(env), make_more
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.max_episode_steps = args.max_episode_steps or self.simulator.limit
        self._keys = [*SUCCESS_KEYS, *MASK_KEYS, *args.log_info]
        self._index = 0

    @property
    def action_masks(self) -> Any:
        method = masks_method(self.simulator.env)
        return None if method is None else self._own(method())

    def set_progress(self, share: float) -> None:
        set_progress(self.simulator.env, share)

    def simulation(self) -> tuple[Any, Any] | None:
        """The MjModel and MjData of a robot."""
        method = getattr(self.simulator.env.unwrapped, "simulation", None)
        return method(self._index) if callable(method) else None

    def _own(self, batch: Any) -> Any:
        return _each_leaf(batch, lambda leaf: leaf[self._index])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        count = self.simulator.env.num_envs
        self._age, self._index = 0, (seed or 0) % count
        obs, info = self.simulator.reset(None if seed is None else [seed] * count)
        return self._own(obs), self.simulator.info_of(info, self._index, False, self._keys)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        simulator, count, own = self.simulator, self.simulator.env.num_envs, self._index
        empty: Any = create_empty_array(self.action_space, count)
        obs, reward, terminated, truncated, info = simulator.step(
            concatenate(self.action_space, [action] * count, empty)
        )
        ended = terminated | truncated
        if simulator.mode == AutoresetMode.DISABLED and ended.any() and not ended[own]:
            simulator.reset(mask=ended)
        last = simulator.last_observation(info, own) if ended[own] else None
        self._age += 1
        is_cut = truncated[own] or self._age == self.max_episode_steps
        own_info = simulator.info_of(info, own, ended[own], self._keys)
        return self._own(obs) if last is None else last, reward[own], terminated[own], is_cut, own_info

    def render(self) -> Any:
        frames = self.simulator.env.render()
        return None if frames is None else to_numpy(frames if np.ndim(frames[0]) == 2 else frames[self._index])

    def close(self) -> None:
        self.simulator.env.close()
