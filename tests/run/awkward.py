"""Environments whose numbers could mislead a run."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Coin(gym.Env):
    """Half the episodes win 1 at once, and the rest lose 1 at the time limit. The true mean is 0."""

    observation_space = action_space = Box(-1, 1, (1,))
    max_episode_steps = 60

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.wins = 0, bool(self.np_random.random() < 0.5)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        lost = self.time == self.max_episode_steps
        return np.zeros(1, np.float32), float(self.wins) - lost, self.wins, lost, {"is_success": self.wins}


class Glitch(gym.Env):
    """Noise, but for the given steps of each copy, at which the reward or the second number is huge."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, rewards_at=(), observations_at=(), named=False):
        self.rewards_at, self.observations_at, self.named, self.total = rewards_at, observations_at, named, 0
        numbers = Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = Dict(speed=numbers, flags=Box(0, 1, (3,), np.uint8)) if named else numbers

    def observe(self, is_huge=False):
        numbers = np.array([0, 1e6]) if is_huge else self.np_random.normal(size=2)
        return {"speed": numbers, "flags": np.zeros(3, np.uint8)} if self.named else numbers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.total += 1
        reward = -1e6 if self.total in self.rewards_at else self.np_random.normal()
        return self.observe(self.total in self.observations_at), reward, False, self.total % 10 == 0, {}
