"""Tasks whose best policy must not depend on units, offsets, bounds or one freak number."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Sign(gym.Env):
    """Each step shows a number, and pays for naming its sign. Chance is right half of the time."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    max_episode_steps = 10
    calls = 0

    def __init__(self, box, unit=1.0, offset=0.0, obs_unit=1.0, obs_offset=0.0, low=-1.0, high=1.0, freak=None):
        self.unit, self.offset, self.obs_unit, self.obs_offset, self.freak = unit, offset, obs_unit, obs_offset, freak
        self.action_space = Box(low, high, (1,), np.float64) if box else Discrete(2, start=int(low))
        self.middle = (low + high) / 2 if box else low + 0.5

    def show(self):
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 1)
        return self.obs_offset + self.obs_unit * np.array([self.x, self.np_random.uniform(-1, 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        is_right = (np.ravel(action)[0] > self.middle) == (self.x > 0)
        obs, reward = self.show(), self.unit * (self.offset + is_right)
        self.time, Sign.calls = self.time + 1, Sign.calls + 1
        if Sign.calls == 200 and self.freak:
            obs[0], reward = (1e9, reward) if self.freak == "observation" else (obs[0], -1e6)
        return obs, reward, False, self.time == 10, {}


class Retire(gym.Env):
    """Work for a wage, and the clock cuts the episode; or retire for a sum. Work goes on for ever."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, box, wage, final):
        self.wage, self.final = wage, final
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        retires = bool(np.ravel(action)[0] > 0)
        return np.zeros(1, np.float32), float(self.final if retires else self.wage), retires, not retires, {}


class Gamble(Retire):
    """One step. A coin wins 3 or loses 2, and to pass pays 0. Whatever weighs a loss above a gain may pass."""

    def __init__(self, box):
        super().__init__(box, 0, 0)

    def step(self, action):
        bets = bool(np.ravel(action)[0] > 0)
        return np.zeros(1, np.float32), bets * self.np_random.choice([3.0, -2.0]), True, False, {"is_success": bets}


class Cue(gym.Env):
    """One step: name a cue, which is one small channel of an image or one small column of a table."""

    action_space = Discrete(2)

    def __init__(self, table):
        self.shape = (50, 16) if table else (8, 8, 2)
        self.observation_space = Box(-np.inf, np.inf, self.shape) if table else Box(0, 5000, self.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.obs = int(self.np_random.integers(2)), np.zeros(self.shape, np.float32)
        self.obs[..., 0] = self.np_random.uniform(0, 5000, self.shape[:-1])
        self.obs[..., 1] = 0.01 * self.cue
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.cue), True, False, {}


class Last(gym.Env):
    """Only the last step before the time limit pays, and the clock is not shown."""

    observation_space = Box(-1, 1, (1,))
    max_episode_steps = 8

    def __init__(self, box):
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 8.0 * (self.time == 8), False, self.time == 8, {}


class Toll(gym.Env):
    """A step pays the action, and costs its square. At a mean cost of 0.25, the best action is just under 0.5."""

    observation_space = action_space = Box(-1, 1, (1,))
    max_episode_steps = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), False, False, {"cost": float(action[0]) ** 2}
