"""The contract between the scripts and every simulator: a batch of environments that reset themselves."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.base.info import all_finite, info_numbers
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.seeding import env_seeds
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.hardware import ranks
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.nesting import is_named


class Step(NamedTuple):
    """An episode that ends is reset within the same step. So every row is a real transition, unless `Envs.idle`."""

    obs: np.ndarray  # [envs, ...]  what to act on next: a new episode's first observation where one ended
    reward: np.ndarray  # [envs]
    terminated: np.ndarray  # [envs]  the task ended
    truncated: np.ndarray  # [envs]  a time limit cut it short
    final_obs: np.ndarray  # [envs, ...]  the true last observation; valid only in the rows that ended


class Episode(NamedTuple):
    step: int  # the transition that ended it, counted from 1 since the episodes were last taken
    total_reward: float
    length: int
    success: float | None


class Envs(ABC):
    """Subclasses step a simulator. This class checks what it returns, stacks frames and keeps the episodes' returns."""

    max_episode_steps: int | None = None  # the time limit, if the simulator declares one
    device = "cpu"  # where the physics runs
    frames = 1  # observations to stack, where the simulator gives one at a time
    resets_alone = True  # whether one environment can be reset while the others go on
    charted: Sequence[str] = ()  # keys of info that the task itself asks to have logged
    stateful: Sequence[Any] = ()  # the layers of a user's VectorEnv whose state is saved with the run

    def __init__(self, num_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.num_envs = num_envs
        self.observation_space: Any = observation_space  # of one environment
        self.action_space: Any = action_space
        self.created_at = time.monotonic()
        self.info: dict[str, np.ndarray] = {}  # key -> [envs, ...] from the last step, NaN where it was not set
        self.info_keys: tuple[str, ...] = ()
        self.idle = np.zeros(num_envs, bool)  # where the last step only reset an environment, and is no transition
        self.legal: np.ndarray | None = None  # [envs, choices]  for the newest observations, if a flat task has a mask
        self.on_step: Callable[[Step], None] | None = None  # gets each step, before its frames are stacked
        self.tally: Tally | None = None
        self.busy_since: float | None = None  # set while the simulator has control
        self._success = np.full(num_envs, np.nan)  # what each one's episode has said of its success
        self._is_lent = False

    @abstractmethod
    def _reset(self, seeds: Sequence[int]) -> np.ndarray: ...

    @abstractmethod
    def _step(self, actions: np.ndarray) -> Step:
        """The arrays must be new ones, which the caller may keep."""

    def _restart(self, chosen: np.ndarray) -> np.ndarray:
        """Begin new episodes where the mask is true, and return their first observations."""
        raise RunError(f"{type(self).__name__} cannot end an episode early. Use --no-stagger-episodes.")

    def _as_one(self) -> gym.Env | None:
        """What `make_env` would give, but on a simulator of this batch."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def keep_info(self, *keys: str) -> None:
        """Have these keys of the environments' `info` in `self.info` after each step. No others are looked at."""
        self.info_keys = tuple(dict.fromkeys([*self.info_keys, *keys]))

    def set_progress(self, share: float) -> None:
        """Pass on the share of the run that is done, to those of a user's environments that ask for it."""
        return

    def _keep_columns(self, info: Mapping[str, Any]) -> None:
        """From an info with a row for each environment."""
        for name, values in info_numbers(info, self.info_keys).items():
            self.info[name] = values if values.ndim else np.full(self.num_envs, values)

    def lend(self) -> gym.Env | None:
        """For a task that cannot be opened once more. The next step is idle, and begins new episodes everywhere."""
        env = self._as_one()
        self._is_lent = env is not None
        return env

    def retire(self) -> None:
        """No more steps will be taken. Give back what memory can be spared, while one can still be lent."""
        return

    def check_same_task(self, make_env: Callable[[], gym.Env]) -> None:
        """For a batch that is not built from the script's `make_env`: refuse one that makes something else."""
        return

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        self._clock = self._taken_at = 0
        self._episodes: list[Episode] = []
        self._cuts: dict[int, list[int]] = {}
        self._last_reward = np.zeros(self.num_envs)
        return self._begin_episodes(seeds)

    def _begin_episodes(self, seeds: Sequence[int]) -> np.ndarray:
        self._first_seed, self._is_lent = seeds[0], False
        self._returns = np.zeros(self.num_envs)
        self._started = np.full(self.num_envs, self._clock)
        self._is_counted = np.ones(self.num_envs, bool)
        self._success[:] = np.nan
        self.busy_since = time.monotonic()
        obs = self._reset(seeds)
        self.busy_since = None
        _check_finite(obs, "an observation")
        self._stack = stacked(None, obs, self.frames, axis=1)
        return self._stack

    @property
    def ages(self) -> np.ndarray:
        """The steps since each environment's episode began."""
        return self._clock - self._started

    def can_stagger(self) -> bool:
        """Whether first episodes can be cut to shares of the time limit. If not, it says why."""
        if not self.resets_alone:
            say("Staggering is off: this VectorEnv cannot reset one environment alone (metadata['reset_mask']).")
        elif not self.max_episode_steps:
            say("Staggering is off: there is no time limit to spread the episodes over.")
        return self.resets_alone and bool(self.max_episode_steps) and (self.num_envs > 1 or ranks.share is not None)

    def cut_first_episodes(self, lengths: Sequence[int]) -> None:
        """After a reset: truncate each first episode at its length, 0 for never.

        Such an episode is not counted even if it ends by itself, or only the short ones would be.
        """
        for index, length in enumerate(lengths):
            self._cuts.setdefault(length, []).append(index)
            self._is_counted[index] = length == 0

    def stagger(self) -> bool:
        """After a reset: cut the first episode of environment i of n at i / n of the time limit, if that can be."""
        if not (self.can_stagger() and (limit := self.max_episode_steps)):
            return False
        count = ranks.share.num_envs if ranks.share else self.num_envs
        self.cut_first_episodes(ranks.own([limit * index // count for index in range(count)]))
        return True

    def step(self, actions: np.ndarray) -> Step:
        if not all_finite(actions):
            raise RunError("the policy's action is NaN or infinite. Lower --learning-rate, or keep --norm-obs on.")
        if self._is_lent:
            return self._take_back()
        self.busy_since = began = time.monotonic()
        step = self._step(actions)
        _check_finite(step.obs, "an observation")
        _check_finite(step.reward, "a reward")
        self._count_episodes(step)
        if due := [index for index in self._cuts.pop(self._clock, ()) if self._started[index] == 0]:
            step = self._cut(step, np.isin(np.arange(self.num_envs), due))
        self.busy_since = None
        if self.tally:
            self.tally.add(actions, step.reward, self.idle, self.info, time.monotonic() - began)
        if self.on_step:
            self.on_step(step)
        self._last_reward = step.reward
        return self._stacked(step) if self.frames > 1 else step

    def _take_back(self) -> Step:
        self._clock += 1
        obs = self._begin_episodes(env_seeds(self._first_seed, self.num_envs))
        self.idle = np.ones(self.num_envs, bool)
        return Step(obs, self._last_reward, ~self.idle, ~self.idle, obs)

    def _count_episodes(self, step: Step) -> None:
        self._returns += step.reward
        self._clock += 1
        for index in (step.terminated | step.truncated).nonzero()[0].tolist():
            _check_finite(step.final_obs[index], "a final observation")
            position = (self._clock - self._taken_at - 1) * self.num_envs + index + 1
            length, success = self._clock - int(self._started[index]), float(self._success[index])
            total = float(self._returns[index])
            if self._is_counted[index]:
                self._episodes.append(Episode(position, total, length, None if np.isnan(success) else success))
            self._clear_episode(index)

    def _clear_episode(self, chosen: int | np.ndarray) -> None:
        self._returns[chosen], self._started[chosen] = 0.0, self._clock
        self._success[chosen], self._is_counted[chosen] = np.nan, True

    def _cut(self, step: Step, chosen: np.ndarray) -> Step:
        obs, final_obs = step.obs.copy(), step.final_obs.copy()
        final_obs[chosen], obs[chosen] = step.obs[chosen], self._restart(chosen)
        _check_finite(obs, "an observation")
        self._clear_episode(chosen)
        return step._replace(obs=obs, final_obs=final_obs, truncated=step.truncated | chosen)

    def _stacked(self, step: Step) -> Step:
        final_obs = stacked(self._stack, step.final_obs, self.frames, axis=1)
        self._stack = stacked(self._stack, step.obs, self.frames, axis=1)
        fresh = step.terminated | step.truncated | self.idle
        self._stack[fresh] = stacked(None, step.obs[fresh], self.frames, axis=1)
        return step._replace(obs=self._stack, final_obs=final_obs)

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes, self._taken_at = self._episodes, [], self._clock
        return episodes


def without_idle(indices: torch.Tensor, idle: torch.Tensor | None) -> torch.Tensor:
    """Indices into a flattened rollout, with each idle step swapped for a real one, so that the sizes stay the same."""
    if idle is None or not idle.any():
        return indices
    idle = idle.flatten()[indices]
    real = indices[~idle]
    return indices.masked_scatter(idle, real[torch.randint(len(real), (int(idle.sum()),), device=real.device)])


def _check_finite(values: np.ndarray, what: str) -> None:
    if not all_finite(values):
        raise RunError(f"the environment returned {what} that is NaN or infinite. Fix the environment, then resume.")


class SingleEnv(gym.Env):
    """A batch of one as an ordinary environment, so that evaluation runs on the simulator that training used."""

    def __init__(self, envs: Envs, info_keys: Sequence[str], draw: Callable[[], Any] | None = None) -> None:
        self.envs, self._draw = envs, draw
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.max_episode_steps = envs.max_episode_steps
        envs.keep_info(*info_keys)
        self.render_mode = "rgb_array" if draw else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.envs.reset([int(self.np_random.integers(2**31)) if seed is None else seed])[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.envs.step(np.asarray(action)[None])
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        obs = step.final_obs[0] if terminated or truncated else step.obs[0]
        info = {name: rows[0] for name, rows in self.envs.info.items() if is_named(name, self.envs.info_keys)}
        return obs, float(step.reward[0]), terminated, truncated, info

    def render(self) -> Any:
        return self._draw() if self._draw else None

    def close(self) -> None:
        self.envs.close()
