"""A batch of games, seen agent by agent."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.base.errors import RunError, UsageError, warn
from cleanrl_utils.base.progress import say
from cleanrl_utils.config.checks import check_fits, check_memory
from cleanrl_utils.envs.gym_envs import GymEnvs, _shared
from cleanrl_utils.envs.inspection import closed_if_refused
from cleanrl_utils.envs.vector import Step
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.multi_agent.flags import GameArgs
from cleanrl_utils.multi_agent.game import CLOSED, REWARD, TERMINATED, TRUNCATED, Game
from cleanrl_utils.multi_agent.layout import Team
from cleanrl_utils.multi_agent.sides import (
    FEWEST_STEPS,
    MOST_STEPS,
    find_sides,
    numbered,
    play_at_random,
    result_of,
    side_names,
    sides_by_name,
)
from cleanrl_utils.spaces.images import VECTOR, likely_layouts
from cleanrl_utils.spaces.nesting import leaves

CRITICS = {"state": "state() (MAPPO)", "all": "all agents' observations (MAPPO)", "own": "nothing else (IPPO)"}


class Outcome(NamedTuple):
    """Of one step, each [games, agents]. A move is closed when its agent is to move again, or has finished."""

    closed: np.ndarray
    rewards: np.ndarray  # all that has come since that move, on anyone's turn
    terminated: np.ndarray
    truncated: np.ndarray
    game_over: np.ndarray  # the same for all agents of a game, which has begun again


class Games(GymEnvs):
    """In each step, `look` and `choose` for all who are in `acts`, then `play`. `chosen` is [games, agents]."""

    def __init__(self, first: Game, make_env: Callable[[], Game], processes: int, args: GameArgs) -> None:
        self.layout, self.teams = first.layout, first.layout.teams(args)
        self.sides = np.array(args.sides)
        self.takes_turns, self._args = first.takes_turns, args
        self._outcomes = _shared((args.num_envs, *first.outcome.shape), np.float64)
        self._agent_returns = np.zeros((args.num_envs, len(self.sides)))
        self._moves = np.zeros((args.num_envs, *first.action_space.shape))
        self._learns = np.ones(self._agent_returns.shape, bool)
        self._is_against_random = np.zeros(args.num_envs, bool)
        self._results: dict[str, list[float]] = defaultdict(list)
        self._rewards: list[np.ndarray] = []
        super().__init__(first, make_env, processes, args)

    def _add_environments(self, indices: list[int], make_env: Callable[[], Any]) -> None:
        super()._add_environments(indices, make_env)
        games: Any = self._envs.values()
        if len({id(game.env.unwrapped) for game in games}) < len(games):
            raise UsageError("every call gave the same game object. Make a new one in each call.")

    def _step_own(self) -> list[dict[str, Any]]:
        values = super()._step_own()
        for index, game in self._envs.items():
            self._outcomes[index] = game.outcome  # type: ignore[attr-defined]
        return values

    def _as_one(self) -> Any:
        return None  # the moves that are open could not be closed

    def _reset(self, seeds: Any) -> np.ndarray:
        self._rows = self._last_rows = super()._reset(seeds)
        return self._rows

    def _step(self, actions: np.ndarray) -> Step:
        try:
            step = super()._step(actions)
        except UsageError as error:
            raise RunError(str(error)) from None
        if not self._args.self_play:
            return step
        # Between equals the return says nothing, so a run's episodes are the learner's against the random player.
        self._is_counted = self._is_against_random.copy()
        return step._replace(reward=(self._outcomes[:, REWARD] * self._learns).sum(1) / self._learns.sum(1))

    def seat(self, learns: np.ndarray, is_against_random: np.ndarray) -> None:
        """Say who is learning, [games, agents], and against whom, [games], for the charts and the run's return."""
        self._learns, self._is_against_random = learns, is_against_random

    @property
    def acts(self) -> np.ndarray:  # [games, agents]
        return self._rows[:, self.layout.acts] != 0

    def look(self, team: Team, chosen: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """The networks' inputs, [chosen, input_size], and the legal choices, [chosen, choices]."""
        games, agents = chosen.nonzero()
        legal = self._rows[games[:, None], team.legal[agents]] != 0
        return self._rows[games[:, None], team.inputs[agents]], torch.from_numpy(legal)

    def look_back(self, team: Team, chosen: np.ndarray) -> np.ndarray:
        """The inputs that the last step led to. Where it ended a game, they are that game's last."""
        games, agents = chosen.nonzero()
        return self._last_rows[games[:, None], team.inputs[agents]]

    def choose(self, team: Team, chosen: np.ndarray, actions: Tensor) -> None:
        games, agents = chosen.nonzero()
        self._moves[games[:, None], team.moves[agents]] = actions.numpy(force=True).reshape(len(games), -1)

    def play(self) -> Outcome:
        step = self.step(self._moves)
        is_over, outcomes = step.terminated | step.truncated, self._outcomes.copy()
        self._rows, self._last_rows = step.obs, np.where(is_over[:, None], step.final_obs, step.obs)
        closed, terminated, truncated = (outcomes[:, row] != 0 for row in (CLOSED, TERMINATED, TRUNCATED))
        self._agent_returns += outcomes[:, REWARD]
        self._rewards.append(outcomes[:, REWARD][closed])
        for index in is_over.nonzero()[0].tolist():
            self._note_result(index)
        game_over = is_over[:, None].repeat(closed.shape[1], 1)
        return Outcome(closed, outcomes[:, REWARD] * closed, terminated, truncated, game_over)

    def _note_result(self, index: int) -> None:
        returns, learns = self._agent_returns[index], self._learns[index]
        if not learns.all():
            result = result_of(returns, self.sides, self.sides[learns.argmax()])
            opponent = "random" if self._is_against_random[index] else "pool"
            self._results[f"charts/win_rate_{opponent}"].append(result > 0)
            self._results[f"charts/loss_rate_{opponent}"].append(result < 0)
        elif len(self.teams) > 1:
            for team in self.teams:
                self._results[f"returns/{team.name}"].append(fmean(returns[team.members]))
        returns[:] = 0

    def take_charts(self) -> dict[str, float]:
        """Since the last call. Those of rewards are by each agent's own, since their mean may always be 0."""
        charts = {tag: fmean(values) for tag, values in self._results.items()}
        if (rewards := np.concatenate(self._rewards)).size:
            charts["charts/rewarded_steps"] = float(np.mean(rewards != 0))
            charts["charts/reward_std"] = float(rewards.std())
            charts["charts/reward_rms"] = math.hypot(rewards.mean(), rewards.std())
        self._results.clear()
        self._rewards.clear()
        return charts

    def say_choices(self) -> None:
        args, names = self._args, self.layout.names
        say(f"A step is {'one turn' if self.takes_turns else 'a move of every agent'}.")
        say("Policies: " + "; ".join(f"one for {', '.join(names[i] for i in team.members)}" for team in self.teams))
        say(f"The critic reads the agent's own observation, and {CRITICS[str(args.critic)]}.")
        if args.self_play:
            say(f"Self-play: {' against '.join(side_names(self.sides, names))}. Returns are against a random player.")
        elif self.sides.any():
            say("Self-play is off: all agents learn in every game.")
        else:
            say("Self-play is off: all agents are on one side. If some compete, give --self-play or --sides.")


def _settle(first: Game, args: GameArgs) -> None:
    """Fill in the flags that were left on auto. Random play also shows a game's faults before there is a run."""
    names = first.layout.names
    if args.sides is not None and len(args.sides) != len(names):
        raise UsageError(f"--sides needs a number for each of {', '.join(names)}, in that order.")
    found = find_sides(*play_at_random(first, MOST_STEPS if args.sides is None else FEWEST_STEPS), names)
    first.describe()
    if args.sides is None:
        args.sides = sides_by_name(names) if args.self_play and not any(found) else found
    if args.sides != numbered(list(args.sides)):
        raise UsageError(f"--sides counts from 0, so write --sides {' '.join(map(str, numbered(list(args.sides))))}.")
    if args.self_play and not any(args.sides):
        raise UsageError("--self-play needs two sides, and --sides names one. Leave one of the two flags out.")
    args.self_play = any(args.sides) if args.self_play is None else args.self_play
    args.critic = first.critic


def _check_size(first: Game, args: GameArgs) -> None:
    teams = first.layout.teams(args)
    for team in teams:
        check_memory(args, 1, 0, team.input_size, team.legal.shape[1])
    sizes = [team.input_size for team in teams for _ in team.members]
    size = 16 * args.batch_size * (max(sizes) if first.takes_turns else sum(sizes))
    check_fits(size, "A rollout", "Lower --num-envs or --num-steps, or make the observations smaller.")
    parts = [part for space in first.layout.observation_spaces for _, part in leaves(space.source)]
    if any(VECTOR not in likely_layouts(part) and min(sorted(part.shape)[-2:]) >= 32 for part in parts):
        warn("An observation looks like an image, and this script flattens it: it has no convolutions.")


def make_games(make_env: Callable[[Any], Game], args: GameArgs) -> Games:
    """`args.num_envs` of the script's games. A user's own get workers only when --num-threads asks for them."""
    with ExitStack() as on_error:
        first = make_env(args)
        on_error.callback(first.close)
        _check_size(first, args)
        with closed_if_refused(first, args.env_id):
            _settle(first, args)
        on_error.pop_all()
    may_fork = sys.platform == "linux" and (args.num_threads or ":" not in args.env_id)
    return Games(first, lambda: make_env(args), min(args.num_envs, thread_count(args)) if may_fork else 1, args)
