"""PettingZoo's interfaces: all agents move at once, or they take turns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.envs.inspection import closed_if_refused
from cleanrl_utils.multi_agent.flags import GameArgs
from cleanrl_utils.multi_agent.game import TRUNCATED, Game
from cleanrl_utils.multi_agent.making import without_checks


class ParallelGame(Game):
    takes_turns = False

    def _begin(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise UsageError("a ParallelEnv's reset() must return (observations, infos), each a dict by agent.")
        self._report_all(result[0], {}, {}, {}, result[1] or {}, False)

    def _play(self, actions: dict[Any, Any], is_last: bool) -> None:
        result = self.env.step(actions)
        if len(result) != 5 or not all(isinstance(part, Mapping) for part in result):
            raise UsageError(
                "a ParallelEnv's step() must return observations, rewards, terminations, truncations and infos, "
                "each a dict by agent."
            )
        self._report_all(*result, is_last)  # type: ignore[call-arg]

    def _report_all(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any, is_last: bool) -> None:
        """One that has left `agents` with neither flag set has terminated."""
        present = dict.fromkeys(self.env.agents)
        concerned = present | {self._agents[place]: None for place in sorted(self._waiting)}
        for agent in concerned:
            has_ended = terminated.get(agent) or not (agent in present or truncated.get(agent))
            is_cut = truncated.get(agent) or is_last
            if agent not in obs and not (has_ended or is_cut):
                raise UsageError(f"the agent {agent} is in the game's `agents`, and has no observation. Give it one.")
            self._report(agent, obs.get(agent), rewards.get(agent, 0.0), has_ended, is_cut, infos.get(agent))
        for agent in rewards.keys() - concerned.keys():  # paid while out of the game: that is no move's reward
            if rewards[agent]:
                self._pay(self._place_of(agent), rewards[agent])
        if self._moving or self.outcome[TRUNCATED].any():
            self._read_state()


class CycleGame(ParallelGame):
    """What PettingZoo's aec_to_parallel makes of an AECEnv, without observing everything twice."""

    def _begin(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._end_cycle({}, False)

    def _play(self, actions: dict[Any, Any], is_last: bool) -> None:
        env = self.env
        rewards: dict[Any, float] = defaultdict(float)
        for agent in list(env.agents):
            if agent != env.agent_selection or agent not in actions:
                raise UsageError("its agents do not move in a fixed cycle. Give the AECEnv, without aec_to_parallel.")
            env.step(actions[agent])
            for paid, reward in env.rewards.items():
                rewards[paid] += reward
        self._end_cycle(rewards, is_last)

    def _end_cycle(self, rewards: Any, is_last: bool) -> None:
        env = self.env
        obs = {agent: env.observe(agent) for agent in env.agents}
        self._report_all(obs, rewards, env.terminations, env.truncations, env.infos, is_last)
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)


class TurnGame(Game):
    takes_turns = True

    def _begin(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._go_to_next_move(False)

    def _play(self, actions: dict[Any, Any], is_last: bool) -> None:
        self.env.step(*actions.values())
        self._go_to_next_move(is_last)

    def _go_to_next_move(self, is_last: bool) -> None:
        """An agent that has finished takes one more, empty turn, in which it learns its last reward."""
        env = self.env
        for _ in range(len(env.agents) + len(self._agents)):
            if not env.agents:
                return
            agent = env.agent_selection
            _, reward, terminated, truncated, info = env.last(observe=False)
            if not terminated:
                self._read_shared()
            if not (terminated or truncated):
                break
            self._report(agent, None if terminated else env.observe(agent), reward, terminated, truncated, info)
            env.step(None)
        else:
            raise UsageError(f"{agent} has finished, and step(None) does not remove it. Call _was_dead_step there.")
        if not is_last:
            self._report(agent, env.observe(agent), reward, False, False, info)
            return
        for agent in env.agents:
            reward = env._cumulative_rewards[agent]
            self._report(agent, env.observe(agent), reward, env.terminations[agent], True, env.infos[agent])

    def _read_shared(self) -> None:
        self._read_state()
        for agent in self.env.agents if self.critic == "all" else ():
            if (obs := self.env.observe(agent)) is not None:
                self._show_critic(place := self._place_of(agent), self._seats[place].frame(obs))


def as_one_env(env: Any, args: GameArgs) -> Game:
    """A ParallelEnv or an AECEnv as a `Game`."""
    from pettingzoo import AECEnv
    from pettingzoo.utils.conversions import aec_to_parallel_wrapper

    with closed_if_refused(env, args.env_id):
        if type(env) is aec_to_parallel_wrapper:
            return CycleGame(without_checks(env.aec_env), args)
        return TurnGame(without_checks(env), args) if isinstance(env, AECEnv) else ParallelGame(env, args)
