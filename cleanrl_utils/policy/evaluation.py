"""Play episodes with a trained policy. Training, videos and the commands all play through this."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import RunError, UsageError, raised_by_users_code
from cleanrl_utils.base.info import (
    SUCCESS_KEYS,
    all_finite,
    info_numbers,
    one_reward,
    stack_info,
    success_of,
    success_rate,
)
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


def _actions(policy: Any, moments: Sequence[Moment], deterministic: bool) -> tuple[np.ndarray, Sequence[Any]]:
    """One call of the policy for all these episodes. Returns the action and the next state of each."""
    first, obs = moments[0], torch.from_numpy(np.array([moment.obs for moment in moments]))
    state = None if first.state is None else torch.cat([moment.state for moment in moments])
    legal = None if first.legal is None else np.concatenate([moment.legal for moment in moments])
    with torch.inference_mode():
        actions, state = decide(policy, obs, state, legal, deterministic)
    return actions.numpy(), [None] * len(moments) if state is None else state.split(1)


def _next(env: gym.Env, moment: Moment, action: np.ndarray, state: Any) -> Moment:
    obs, reward, terminated, truncated, info = env.step(action)
    reward, obs = float(reward) if isinstance(reward, float) else one_reward(reward), np.array(obs)
    if not (math.isfinite(reward) and all_finite(obs)):
        what = "an observation" if math.isfinite(reward) else "a reward"
        raise RunError(f"the environment returned {what} that is NaN or infinite, in evaluation.")
    return Moment(moment.step + 1, obs, reward, bool(terminated or truncated), state, info)


def _play_copies(
    policy: Any, envs: Sequence[gym.Env], seeds: Sequence[int], max_steps: int, deterministic: bool
) -> Iterator[tuple[int, Moment]]:
    """Each moment, with its episode's number. Every seed is played to its end, so short episodes gain no weight."""
    waiting, free, dtype = deque(enumerate(seeds)), list(envs), envs[0].action_space.dtype
    playing: list[tuple[int, gym.Env, Moment]] = []
    while playing or waiting:
        while free and waiting:
            env, (episode, seed) = free.pop(), waiting.popleft()
            with raised_by_users_code("the environment"):
                obs, info = env.reset(seed=seed)
            playing.append((episode, env, moment := Moment(0, np.array(obs), state=first_state(policy), info=info)))
            yield episode, moment
        actions, states = _actions(policy, [moment for _, _, moment in playing], deterministic)
        with raised_by_users_code("the environment"):
            moves = zip(playing, actions.astype(dtype), states)
            stepped = [(episode, env, _next(env, moment, *move)) for (episode, env, moment), *move in moves]
        playing = []
        for episode, env, moment in stepped:
            yield episode, moment
            if moment.ended or moment.step >= max_steps:
                free.append(env)
            else:
                playing.append((episode, env, moment))


def _play_batches(
    policy: Any, envs: Any, seeds: Sequence[int], max_steps: int, deterministic: bool
) -> Iterator[tuple[int, Moment]]:
    """The same on an `Envs`, of which only the first episodes count."""
    for first in range(0, len(seeds), envs.num_envs):
        own = list(seeds[first : first + envs.num_envs])
        obs, playing = envs.reset(own + own[:1] * (envs.num_envs - len(own))), list(range(len(own)))
        state = first_state(policy, envs.num_envs)
        while playing:
            with torch.inference_mode():
                actions, state = decide(policy, torch.from_numpy(obs), state, envs.legal, deterministic)
            ages, step = envs.ages, envs.step(actions.numpy())
            obs, ended = step.obs, (step.terminated | step.truncated).tolist()
            rewards = np.where(envs.idle, 0.0, step.reward).tolist()
            columns = [(name, rows) for name, rows in envs.info.items() if not np.isnan(rows).all()]
            age = int(ages[playing[0]]) + 1
            for index in playing:
                info = {name: rows[index] for name, rows in columns}
                yield first + index, Moment(age, obs[index], rewards[index], ended[index], info=info)
            playing = [index for index in playing if not ended[index] and age < max_steps]


def play(policy: Any, env: gym.Env, seed: int, max_steps: int, deterministic: bool = True) -> Iterator[Moment]:
    """One episode, from its reset. A policy with an `initial_state` is recurrent, and its state is carried."""
    return (moment for _, moment in _play_copies(policy, [env], [seed], max_steps, deterministic))


@dataclass
class Evaluation:
    returns: list[float]
    capped: int  # episodes that the step cap cut short
    cap: int
    successes: list[float | None] = field(default_factory=list)  # None where an episode did not say
    reports_success: bool = False  # whether the task is known to, even if none of these episodes did
    info: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # each episode's "last" and "mean"
    charts: dict[str, float] = field(default_factory=dict)  # further figures to log, by tag
    points: float | None = None  # what best.pt is chosen by, where the return would say too little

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
    """An `env` with `for_episodes` plays several at once, under one call of the policy."""
    evaluation = Evaluation([0.0] * episodes, 0, step_cap(env, max_steps), [None] * episodes)
    players: Any = env.for_episodes(episodes) if hasattr(env, "for_episodes") else [env]
    if not isinstance(players, list):
        players.keep_info(*SUCCESS_KEYS, *info_keys)
    play_all = _play_copies if isinstance(players, list) else _play_batches
    steps: dict[int, list[dict[str, np.ndarray]]] = defaultdict(list)
    infos: list[dict[str, dict[str, float]]] = [{}] * episodes
    for episode, moment in play_all(policy, players, episode_seeds(seed, episodes), evaluation.cap, deterministic):
        if not moment.step:
            continue
        evaluation.returns[episode] += moment.reward
        is_last = moment.ended or moment.step >= evaluation.cap
        if (is_last or success_at == "any") and not math.isnan(success := success_of(moment.info)):
            evaluation.successes[episode] = max(success, evaluation.successes[episode] or success)
        if info_keys:
            steps[episode].append(info_numbers(moment.info, info_keys))
        if is_last:
            evaluation.capped += not moment.ended
            infos[episode] = {name: _last_and_mean(rows) for name, rows in stack_info(steps.pop(episode, [])).items()}
    for name in dict.fromkeys(name for info in infos for name in info if info[name]):
        evaluation.info[name] = {kind: [info.get(name, {}).get(kind) for info in infos] for kind in ("last", "mean")}
    return evaluation
