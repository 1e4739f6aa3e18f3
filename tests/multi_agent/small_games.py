"""Games whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Spaces:
    metadata = {"render_modes": ["rgb_array"]}
    render_mode = None

    def observation_space(self, agent):
        return self.sees[agent]

    def action_space(self, agent):
        return self.does[agent]

    def seed(self, seed):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)


class Signal(Spaces, ParallelEnv):
    """Only the speaker sees the goal, and only the listener's second move is paid. They can score 1; by chance, 1/2."""

    def __init__(self, unit=1.0, offset=0.0):
        self.possible_agents, self.unit, self.offset = ["speaker", "listener"], unit, offset
        self.sees = {"speaker": spaces.Discrete(2), "listener": spaces.Box(0, 1, (3,))}
        self.does = {"speaker": spaces.Discrete(3), "listener": spaces.Discrete(2, start=5)}

    def reset(self, seed=None, options=None):
        self.seed(seed)
        self.agents, self.goal, self.has_spoken = self.possible_agents[:], int(self.rng.integers(2)), False
        return {"speaker": self.goal, "listener": np.zeros(3, np.float32)}, {agent: {} for agent in self.agents}

    def step(self, actions):
        is_over, self.has_spoken = self.has_spoken, True
        is_right = is_over and actions["listener"] == 5 + self.goal
        obs = {"speaker": self.goal, "listener": np.eye(3, dtype=np.float32)[actions["speaker"]]}
        values = (
            self.unit * is_right + self.offset * is_over,
            is_over,
            False,
            {"is_success": is_right, "goal": self.goal},
        )
        self.agents = [] if is_over else self.agents
        return obs, *(dict.fromkeys(self.possible_agents, value) for value in values)


class Roles(Spaces, ParallelEnv):
    """Two agents that see the same must pull to 10 and to 30. A third must pick the one switch setting that pays."""

    def __init__(self, names=("arm_0", "arm_1", "switch")):
        self.possible_agents = list(names)
        self.sees = dict.fromkeys(names, spaces.Dict(bias=spaces.Box(0, 1, (1,)), secret=spaces.Box(0, 1, (2,))))
        self.does = dict(zip(names, [spaces.Box(0, 40, (1,))] * 2 + [spaces.MultiDiscrete([2, 3])]))
        self.progress = -1.0

    def set_progress(self, share):
        self.progress = share

    def observe(self):
        return dict.fromkeys(self.possible_agents, {"bias": np.ones(1, np.float32), "secret": self.rng.random(2)})

    def reset(self, seed=None, options=None):
        self.seed(seed)
        self.agents = self.possible_agents[:]
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        first, second, switch = (actions[agent] for agent in self.possible_agents)
        assert all(self.does[agent].contains(action) for agent, action in actions.items())
        rewards = -abs(first[0] - 10) / 10, -abs(second[0] - 30) / 10, -float(switch.tolist() != [1, 2])
        flags = [dict.fromkeys(self.agents, value) for value in (True, False, {"progress": self.progress})]
        self.agents = []
        return self.observe(), dict(zip(self.possible_agents, rewards)), *flags


class Turns(Spaces, AECEnv):
    def begin(self, agents):
        self.agents, self.agent_selection = list(agents), agents[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(agents, 0), dict.fromkeys(agents, 0)
        self.terminations, self.truncations = dict.fromkeys(agents, False), dict.fromkeys(agents, False)
        self.infos = {agent: {} for agent in agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.move(agent, action)
        self._accumulate_rewards()
        self._deads_step_first()


class Nim(Turns):
    """Take 1 to 3 stones; whoever takes the last wins. To leave a multiple of 4 wins. The mask is in `info`."""

    def __init__(self, stones=10, stuck_at=None, render_mode=None):
        self.possible_agents, self.stones, self.stuck_at = ["player_0", "player_1"], stones, stuck_at
        self.sees = dict.fromkeys(self.possible_agents, spaces.Discrete(stones + 1))
        self.does = dict.fromkeys(self.possible_agents, spaces.Discrete(3, start=1))

    def reset(self, seed=None, options=None):
        self.begin(self.possible_agents)
        self.leave(self.stones)

    def leave(self, stones):
        self.left = stones
        self.infos[self.agent_selection] = {"action_mask": (np.arange(1, 4) <= stones) & (stones != self.stuck_at)}

    def observe(self, agent):
        return self.left

    def move(self, agent, action):
        assert 1 <= action <= min(3, self.left)
        self.agent_selection = other = self.agents[1 - self.agents.index(agent)]
        self.leave(self.left - action)
        if not self.left:
            self.rewards = {agent: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)

    def render(self):
        return np.full((32, 32, 3), 20 * self.left, np.uint8)


class Diary:
    """Agents join, leave and are paid by chance. No two observations are alike, and each life is written down.

    A life is a list of moves, each [observation, reward, next observation, ending].
    """

    def __init__(self, lives):
        self.possible_agents, self.lives = ["a_0", "a_1", "a_2", "b_0"], lives
        self.sees = dict.fromkeys(self.possible_agents, spaces.Box(0, 1, (1,), np.float64))
        self.does = dict.fromkeys(self.possible_agents, spaces.Discrete(2))

    def start(self, seed):
        self.seed(seed)
        self.life, self.seen = {}, {agent: self.rng.random(1) for agent in self.possible_agents}

    def note_move(self, agent):
        if agent not in self.life:
            self.life[agent] = []
            self.lives.append(self.life[agent])
        self.life[agent].append([self.seen[agent][0], 0.0, None, None])
        self.seen[agent] = self.rng.random(1)
        self.life[agent][-1][2] = self.seen[agent][0]

    def fates(self):
        """Each agent's reward, termination and truncation, and any agent that joins."""
        rewards = {agent: self.rng.normal() for agent in self.agents}
        endings = {agent: self.rng.choice(["", "terminated", "truncated"], p=[0.86, 0.07, 0.07]) for agent in rewards}
        for agent in self.life.keys() & rewards.keys():
            self.life[agent][-1][1] += rewards[agent]
            if endings[agent]:
                self.life.pop(agent)[-1][3] = endings[agent]
        absent = [agent for agent in self.possible_agents if agent not in self.agents]
        joins = absent[:1] if self.rng.random() < 0.15 else []
        for agent in joins:
            self.seen[agent] = self.rng.random(1)
        flags = [{agent: endings[agent] == name for agent in rewards} for name in ("terminated", "truncated")]
        return rewards, *flags, joins


class ParallelDiary(Diary, Spaces, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        self.agents = ["a_0", "b_0"]
        return {agent: self.seen[agent] for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        for agent in actions:
            self.note_move(agent)
        rewards, terminated, truncated, joins = self.fates()
        obs = {agent: self.seen[agent] for agent in self.agents + joins}
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])] + joins
        return obs, rewards, terminated, truncated, {}


class TurnDiary(Diary, Turns):
    """Whose turn it is goes by chance too, so one agent may move several times in a row, and another wait long."""

    def reset(self, seed=None, options=None):
        self.start(seed)
        self.begin(["a_0", "b_0"])

    def observe(self, agent):
        return self.seen[agent]

    def move(self, agent, action):
        self.note_move(agent)
        self.rewards, self.terminations, self.truncations, joins = self.fates()
        for new in joins:
            self.agents.append(new)
            self.rewards[new] = self._cumulative_rewards[new] = 0
            self.terminations[new] = self.truncations[new] = False
            self.infos[new] = {}
        living = [each for each in self.agents if not (self.terminations[each] or self.truncations[each])]
        self.agent_selection = str(self.rng.choice(living or self.agents))


class Broken(Signal):
    def step(self, actions):
        return 1 / 0
