"""Play episodes with a trained policy. Training, videos and the commands all play through this."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import RunError, UsageError, raised_by_users_code
from cleanrl_utils.base.info import info_numbers, one_reward, stack_info, success_of, success_rate
from cleanrl_utils.base.layers import time_limit
from cleanrl_utils.base.progress import figure
from cleanrl_utils.base.seeding import EVALUATION, env_seeds
from cleanrl_utils.config.run_args import ScriptArgs, laid_over
from cleanrl_utils.policy.acting import decide, first_state
from cleanrl_utils.spaces.encoded import misfit
from cleanrl_utils.spaces.masks import LEGAL

DEFAULT_STEP_CAP = 10_000


@dataclass
class Moment:
    """An episode after `step` actions. The environment is in this state until the next moment is asked for."""

    step: int
    obs: np.ndarray
    reward: float = 0.0
    ended: bool = False
    state: Any = None  # a recurrent policy's, from before it has seen `obs`
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def legal(self) -> Any:
        """A flat task's mask for `obs` as a batch of one, or None."""
        return self.info[LEGAL][None] if LEGAL in self.info else None


def held_out(args: ScriptArgs) -> Any:
    """The flags of a run's evaluations."""
    return replace(args, env_kwargs=laid_over(args.env_kwargs, args.eval_env_kwargs), eval_env_kwargs={})


def open_env(make_env: Callable[[Any], gym.Env], args: ScriptArgs, spaces: Sequence[gym.Space], fix: str) -> gym.Env:
    """The script's own environment, for a policy that was trained on these observations and actions."""
    env = make_env(args)
    for trained, actual in zip(spaces, (env.observation_space, env.action_space)):
        if problem := misfit(trained, actual):
            env.close()
            raise UsageError(f"the policy was trained for {problem}. {fix}")
    set_progress(env, 1.0)
    return env


def episode_seeds(seed: int, episodes: int) -> list[int]:
    return env_seeds(seed, episodes, EVALUATION)


def step_cap(env: gym.Env, requested: int | None) -> int:
    return requested or time_limit(env) or DEFAULT_STEP_CAP


def play(policy: Any, env: gym.Env, seed: int, max_steps: int, deterministic: bool = True) -> Iterator[Moment]:
    """One episode, from its reset. A policy with an `initial_state` is recurrent, and its state is carried."""
    state = first_state(policy)
    with raised_by_users_code("the environment"):
        first_obs, info = env.reset(seed=seed)
    moment = Moment(0, np.array(first_obs), state=state, info=info)
    yield moment
    while not moment.ended and moment.step < max_steps:
        with torch.inference_mode():
            actions, state = decide(policy, torch.from_numpy(moment.obs[None]), state, moment.legal, deterministic)
        action = actions.numpy().astype(env.action_space.dtype)[0]
        with raised_by_users_code("the environment"):
            next_obs, reward, terminated, truncated, info = env.step(action)
        reward, ended = one_reward(reward), bool(terminated or truncated)
        moment = Moment(moment.step + 1, np.array(next_obs), reward, ended, state, info)
        if not (np.isfinite(moment.reward) and np.isfinite(next_obs).all()):
            what = "an observation" if np.isfinite(moment.reward) else "a reward"
            raise RunError(f"the environment returned {what} that is NaN or infinite, in evaluation.")
        yield moment


@dataclass
class Evaluation:
    returns: list[float]
    capped: int  # episodes that the step cap cut short
    cap: int
    successes: list[float | None] = field(default_factory=list)  # None where an episode did not say
    reports_success: bool = False  # whether the task is known to, even if none of these episodes did
    info: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # each episode's "last" and "mean"

    @property
    def success_rate(self) -> float | None:
        return success_rate(self.successes, self.reports_success)

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    def __str__(self) -> str:
        text = f"{figure(self.mean)} +- {figure(self.std)} over {len(self.returns)} episodes"
        if self.success_rate is not None:
            text += f", success {self.success_rate:.0%}"
        if self.capped:
            text += f" ({self.capped} cut at {self.cap:,} steps; --max-episode-steps gives a task a time limit)"
        return text


def _last_and_mean(steps: np.ndarray) -> dict[str, float]:
    """Over the steps that set it. An array counts as the mean of its numbers."""
    values = steps.reshape(len(steps), -1).mean(1)
    values = values[~np.isnan(values)]
    return {"last": float(values[-1]), "mean": float(values.mean())} if len(values) else {}


def evaluate_policy(
    policy: Any,
    env: gym.Env,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    deterministic: bool = True,
    success_at: str = "last",
    info_keys: Sequence[str] = (),
) -> Evaluation:
    evaluation = Evaluation([], 0, step_cap(env, max_steps))
    infos = []
    for episode_seed in episode_seeds(seed, episodes):
        total, success, steps = 0.0, math.nan, []
        for moment in play(policy, env, episode_seed, evaluation.cap, deterministic):
            total += moment.reward
            if moment.step and success_at == "any":
                success = np.fmax(success, success_of(moment.info))
            if moment.step and info_keys:
                steps.append(info_numbers(moment.info, info_keys))
        success = float(np.fmax(success, success_of(moment.info)))
        evaluation.returns.append(total)
        evaluation.successes.append(None if math.isnan(success) else success)
        evaluation.capped += not moment.ended
        infos.append({name: _last_and_mean(column) for name, column in stack_info(steps).items()})
    for name in dict.fromkeys(name for info in infos for name in info if info[name]):
        evaluation.info[name] = {kind: [info.get(name, {}).get(kind) for info in infos] for kind in ("last", "mean")}
    return evaluation
