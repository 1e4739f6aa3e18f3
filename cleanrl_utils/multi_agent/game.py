"""A PettingZoo game as one Gymnasium environment, so that workers, evaluation and video need know nothing of agents.

A step is the moves of all who are to move. Its reward adds up to the mean return of the agents that took part. Each
agent's own share of the step is in `Game.outcome`.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.base.info import info_numbers, one_reward, stack_info, success_of
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.envs.gym_envs import ONE_NUMBER
from cleanrl_utils.multi_agent.flags import Critic, GameArgs
from cleanrl_utils.multi_agent.layout import Layout, row_space
from cleanrl_utils.multi_agent.making import layers_of
from cleanrl_utils.multi_agent.seat import Seat
from cleanrl_utils.spaces.actions import Joined

REWARD, CLOSED, TERMINATED, TRUNCATED = range(4)  # the rows of an outcome
MOST_FOR_A_CRITIC = 2048  # numbers beyond an agent's own observation, unless --critic asks for them


class Moves(Joined):
    """All agents' actions side by side. A sample is a random player's, so it is legal in the game as it stands."""

    def __init__(self, source: spaces.Dict, draw: Callable[[], np.ndarray]) -> None:
        super().__init__(source)
        self._draw = draw

    def sample(self, *_: Any, **__: Any) -> np.ndarray:
        return self._draw()


class Game(gym.Env, ABC):
    """A subclass drives one of PettingZoo's interfaces, and tells `_report` what it has for each agent."""

    takes_turns: bool
    observation_space: Any
    action_space: Any

    def __init__(self, env: Any, args: GameArgs) -> None:
        self.env, self._limit = env, args.max_episode_steps
        self._info_keys, self._any_step_succeeds = args.log_info, args.success_at == "any"
        self.metadata, self.render_mode = getattr(env, "metadata", {}), args.render_mode
        self._agents = list(getattr(env, "possible_agents", ()))
        self._places = {agent: place for place, agent in enumerate(self._agents)}
        if not self._agents or len({str(agent) for agent in self._agents}) < len(self._agents):
            raise UsageError("its possible_agents must name every agent that can take part, each once.")
        with own_random_streams(args.seed), raised_by_users_code(f"resetting {args.env_id}"):
            self._seats = [
                Seat(str(agent), env.observation_space(agent), env.action_space(agent), args.frame_stack or 1)
                for agent in self._agents
            ]
            env.reset(seed=0)
            self.critic, self._state_size = self._choose_critic(args.critic)
        self.max_episode_steps = self._time_limit()
        actions = spaces.Dict([(seat.name, seat.action_space) for seat in self._seats])
        self.action_space = Moves(actions, self._random_moves)
        self.describe()
        self._frames = np.cumsum([0] + [seat.frame_size for seat in self._seats]) + self.layout.state.start
        self.outcome = np.zeros((4, len(self._agents)))
        self._generator = np.random.default_rng(0)

    def describe(self) -> None:
        """Set the observation space. Some masks show only in play, so it may be worth doing again after some."""
        observations = {seat.name: seat.observation_space for seat in self._seats}
        self.observation_space = row_space(observations, sum(seat.masks.size for seat in self._seats), self._state_size)
        self.layout = Layout(self.observation_space, self.action_space)

    def _state(self) -> np.ndarray:
        state = self.env.state()
        is_nested = isinstance(state, (dict, tuple)) and hasattr(self.env, "state_space")
        return np.ravel(spaces.flatten(self.env.state_space, state) if is_nested else state)  # type: ignore[arg-type]

    def _choose_critic(self, asked: Critic | None) -> tuple[Critic, int]:
        """And how many numbers it reads beyond the agent's own. Out of turn, an observation may mean nothing."""
        sizes: dict[Critic, int] = {}
        has_a_method = callable(self.env.unwrapped.state)  # many games use the name for their own data
        with suppress(NotImplementedError):
            if asked in (None, "state") and has_a_method and (state := self._state()).dtype.kind in "biuf":
                sizes["state"] = state.size
        if asked == "all" or not (self.takes_turns or len(self._seats) == 1):
            sizes["all"] = sum(seat.frame_size for seat in self._seats)
        sizes["own"] = 0
        if asked and asked not in sizes:
            raise UsageError("it has no state() that gives numbers. Add one, or use --critic all or --critic own.")
        critic = asked or next(name for name, size in sizes.items() if size <= MOST_FOR_A_CRITIC)
        return critic, sizes[critic]

    def _time_limit(self) -> int | None:
        cycles = None if self.takes_turns else getattr(self.env.unwrapped, "max_cycles", None)
        if not isinstance(cycles, int) or cycles < 1:
            return self._limit
        if (self._limit or 0) > cycles:
            raise UsageError(
                f"it ends after {cycles:,} steps, and --max-episode-steps can only shorten a game. "
                f"""Try --env-kwargs '{{"max_cycles": {self._limit}}}'."""
            )
        return self._limit or cycles

    @abstractmethod
    def _begin(self, seed: int | None) -> None: ...

    @abstractmethod
    def _play(self, actions: dict[Any, Any], is_last: bool) -> None:
        """After the last step that the time limit allows, every agent that is left is to be reported as truncated."""

    def _place_of(self, agent: Any) -> int:
        if agent not in self._places:
            raise UsageError(f"the agent {agent} is not among the game's possible_agents. Add it there.")
        return self._places[agent]

    def _report(self, agent: Any, obs: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        """The agent is to move, or else it has finished. `reward` is all that came since its last move."""
        place = self._place_of(agent)
        seat, outcome, moves = self._seats[place], self.outcome, not (terminated or truncated)
        self._pay(place, reward)
        self._infos.append(info)
        if place in self._waiting:
            self._waiting.remove(place)
            outcome[CLOSED, place] = 1.0
            if not moves:
                outcome[TERMINATED if terminated else TRUNCATED, place] = 1.0
        try:
            if moves or not (terminated or obs is None):
                self._row[self.layout.obs[place]] = seat.see(frame := seat.frame(obs))
                self._show_critic(place, frame)
            if moves:
                legal = seat.legal(obs, info)
                self._row[self.layout.legal[place]] = 1.0 if legal is None else legal
        except UsageError as error:
            raise UsageError(f"for the agent {seat.name}, {error}") from None
        if moves:
            self._moving.append(place)
        else:
            seat.stack = None
            if terminated:
                self._show_critic(place, 0)

    def _pay(self, place: int, reward: Any) -> None:
        self.outcome[REWARD, place] += reward if isinstance(reward, ONE_NUMBER) else one_reward(reward)
        self._took_part.add(place)

    def _show_critic(self, place: int, frame: Any) -> None:
        if self.critic == "all":
            self._row[self._frames[place] : self._frames[place + 1]] = frame

    def _read_state(self) -> None:
        if self.critic == "state":
            if len(state := self._state()) != self._state_size:
                raise UsageError(f"state() gave {self._state_size} numbers, then {len(state)}. Use --critic all.")
            self._row[self.layout.state] = state

    def _finish_step(self) -> np.ndarray:
        acts = self._row[self.layout.acts]
        acts.fill(0.0)
        for place in self._moving:
            acts[place] = 1.0
        return self._row.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator = np.random.default_rng([seed, 1])  # not the stream that the game itself may draw from
        last_outcome, self.outcome = self.outcome, np.zeros_like(self.outcome)
        self._row = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        self._row[-1] = 1
        self._moving: list[int] = []
        self._waiting: set[int] = set()  # for what comes of their last move
        self._took_part: set[int] = set()
        self._infos: list[Any] = []
        self.returns, self._mean_return, self._age = np.zeros(len(self._agents)), 0.0, 0
        for seat in self._seats:
            seat.stack = None
        self._begin(seed)
        self.outcome = last_outcome  # a batch reads it after it has begun the next game
        if not self._moving:
            raise UsageError("no agent is to move after a reset. Have reset() fill the game's `agents`.")
        return self._finish_step(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        layout, actions = self.layout, {}
        for place in self._moving:
            legal = self._row[layout.legal[place]]
            actions[self._agents[place]] = self._seats[place].action(action[layout.moves[place]], legal)
        self._waiting.update(self._moving)
        self._moving, self._infos = [], []
        self.outcome.fill(0.0)
        self._age += 1
        self._play(actions, self._age == self._limit)
        is_over = not self._moving
        for place in list(self._waiting) if is_over else ():  # gone without a word
            self._report(self._agents[place], None, 0.0, True, False, {})
        self.returns += self.outcome[REWARD]
        before, self._mean_return = self._mean_return, sum(self.returns.tolist()) / len(self._took_part)
        truncated = is_over and bool(self.outcome[TRUNCATED].any())
        info = self._mean_info() if is_over or self._info_keys or self._any_step_succeeds else {}
        return self._finish_step(), self._mean_return - before, is_over and not truncated, truncated, info

    def _mean_info(self) -> dict[str, Any]:
        """What is asked for, as a mean over the agents that have said it in this step."""
        if not (infos := [info for info in self._infos if info]):
            return {}
        rows = [info_numbers(info, self._info_keys) | {"is_success": success_of(info)} for info in infos]
        known = {name: column[~np.isnan(column)] for name, column in stack_info(rows).items()}
        return {name: values.mean() for name, values in known.items() if values.size}

    def _random_moves(self) -> np.ndarray:
        moves = np.zeros(self.action_space.shape)
        for place in self._moving:
            legal = self._row[self.layout.legal[place]]
            moves[self.layout.moves[place]] = self._seats[place].random_action(legal, self._generator)
        return moves

    def set_progress(self, share: float) -> None:
        """Tell the game and each of its wrappers that has this method of its own, the innermost first."""
        for layer in reversed(list(layers_of(self.env))):
            if inspect.getattr_static(layer, "set_progress", None):
                layer.set_progress(share)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
