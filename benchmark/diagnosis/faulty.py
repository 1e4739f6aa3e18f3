"""Tasks with a fault that no flag can cause."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv


class Unpaid(PendulumEnv):
    def step(self, u: Any) -> Any:
        obs, _, *rest = super().step(u)
        return obs, 0.0, *rest


class Blind(CartPoleEnv):
    """The sensors give only noise."""

    def step(self, action: Any) -> Any:
        _, *rest = super().step(action)
        return self.np_random.uniform(-0.05, 0.05, 4).astype(np.float32), *rest


class WearingOut(CartPoleEnv):
    """After 2,500 steps the motor pushes at random, so what was learned stops working."""

    age = 0

    def step(self, action: Any) -> Any:
        self.age += 1
        return super().step(action if self.age < 2500 else int(self.np_random.integers(2)))


class Corridor(gym.Env):
    """Sutton and Barto's example 13.1. All places look alike and one swaps the actions, so only noise gets out."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> Any:
        forward = bool(action) != (self.place == 1)
        self.place = max(0, self.place + (1 if forward else -1))
        return np.ones(1, np.float32), -1.0, self.place == 3, False, {}


class Gamble(gym.Env):
    """Action 1 pays 1, but once in a thousand times -3,000. Action 0 pays nothing, and is the better one."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> Any:
        pay = -3000.0 if self.np_random.random() < 0.001 else 1.0
        return np.ones(1, np.float32), pay * int(action), True, False, {}


class Tempted(CartPoleEnv):
    """A step pays 1, and more the further the pole leans. Upright is safe, and earns the least."""

    def step(self, action: Any) -> Any:
        obs, reward, *rest = super().step(action)
        return obs, reward + 200 * max(0.0, abs(float(obs[2])) - 0.15), *rest


for name, task, limit in [
    ("Unpaid", Unpaid, 200),
    ("Endless", PendulumEnv, None),
    ("Blind", Blind, 500),
    ("WearingOut", WearingOut, 500),
    ("Corridor", Corridor, 100),
    ("Gamble", Gamble, 1),
    ("Tempted", Tempted, 500),
]:
    gym.register(f"{name}-v0", task, max_episode_steps=limit)  # type: ignore[arg-type]
