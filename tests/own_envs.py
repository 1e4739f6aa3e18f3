"""Environments as users write them: unregistered, batched, with Dict observations, or with faults."""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode


class Aim(gym.Env):
    """Three steps, each paying for an action near `goal`. Only `secret` tells what the step pays besides."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, discrete=False, shift=0.0, pair=(0, 0)):
        assert isinstance(pair, tuple)
        entries = [("side", Discrete(2, start=3)), ("goal", Box(-1, 1, (1,))), ("secret", Box(-1, 1, (2,)))]
        self.observation_space, self.shift = Dict(entries), shift  # from pairs, so not in sorted order
        self.action_space = Discrete(2) if discrete else self.action_space

    def look(self):
        numbers = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        self.seen = {"side": 3 + int(self.np_random.integers(2)), "goal": numbers[:1], "secret": numbers[1:]}
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        miss = abs(float(np.sum(action)) - float(self.seen["goal"][0]) - self.shift)
        info = {"time": self.time, "terms": {"miss": miss}, "is_success": miss < 0.5}
        return self.look(), float(self.seen["secret"][0]) - miss, False, self.time == 3, info


class Doubled(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Clock(gym.Env):
    """Observes [steps so far, its number]. Even numbers terminate after 3 steps, odd ones are truncated after 5."""

    observation_space, action_space = Box(0, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, number=0):
        self.number = number

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0, self.number]), {}

    def step(self, action):
        self.time += 1
        terminated, truncated = self.number % 2 == 0 and self.time == 3, self.time == 5
        info = {"time": self.time, "success": terminated}
        return np.float32([self.time, self.number]), 1.0, terminated, truncated, info


def synced(num_envs, mode="NextStep"):
    return gym.vector.SyncVectorEnv([lambda n=n: Clock(n) for n in range(num_envs)], autoreset_mode=mode)


def two_tasks(num_envs, mode):
    return synced(2, mode)


def wrapped(num_envs, wrapper):
    return getattr(gym.wrappers.vector, wrapper)(synced(num_envs))


def in_processes(num_envs):
    return gym.vector.AsyncVectorEnv([lambda n=n: Clock(n) for n in range(num_envs)], shared_memory=False)


class Clocks(gym.vector.VectorEnv):
    """`Clock` as one batch of tensors or arrays, always in the same buffer."""

    single_observation_space, single_action_space = Clock.observation_space, Clock.action_space
    max_episode_steps = 5

    def __init__(self, num_envs, mode="NextStep", tensors=False, masks=True, max_episode_steps=None):
        self.num_envs, self.tensors, self.masks = num_envs, tensors, masks
        self.metadata = {"autoreset_mode": mode and AutoresetMode(mode), "reset_mask": masks}
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.obs = np.stack([np.zeros(num_envs), np.arange(num_envs)], 1).astype(np.float32)
        self.ended = np.zeros(num_envs, bool)

    def out(self, array):
        return torch.from_numpy(array) if self.tensors else array

    def reset(self, *, seed=None, options=None):
        chosen = np.asarray(options["reset_mask"]) if options and self.masks else slice(None)
        self.obs[chosen, 0], self.ended[chosen] = 0, False
        return self.out(self.obs), {}

    def step(self, actions):
        assert torch.is_tensor(actions) == self.tensors and actions.shape == (self.num_envs, 1)
        mode, rewards = self.metadata["autoreset_mode"], np.where(self.ended, -100.0, 1.0)
        assert mode == AutoresetMode.NEXT_STEP or not self.ended.any()
        self.obs[:, 0] = np.where(self.ended, 0, self.obs[:, 0] + 1)
        terminated, truncated = (self.obs[:, 1] % 2 == 0) & (self.obs[:, 0] == 3), self.obs[:, 0] == 5
        self.ended = terminated | truncated
        info = {"time": self.out(self.obs[:, 0].copy()), "success": self.out(terminated)}
        if mode == AutoresetMode.SAME_STEP:
            info["final_obs"] = self.out(self.obs.copy())
            self.obs[self.ended, 0], self.ended = 0, np.zeros_like(self.ended)
        return self.out(self.obs), self.out(rewards), self.out(terminated), self.out(truncated), info


gym.register("Clocks-v0", vector_entry_point=Clocks, max_episode_steps=5)
THE_ONLY_ONE, FIRST_PROCESS = Clock(), os.getpid()


def always_the_same():
    return THE_ONLY_ONE


class Growing(Clock):
    made = 0

    def __init__(self):
        super().__init__()
        Growing.made += 1
        self.action_space = Box(-1, 1, (Growing.made,))


class Troubled(Clock):
    """At its 40th step, in any process or only in a worker."""

    def __init__(self, trouble=None, in_worker=False):
        super().__init__()
        self.trouble, self.total = trouble, 0
        self.is_spared = in_worker and os.getpid() == FIRST_PROCESS
        if trouble == "child":
            (child := multiprocessing.get_context("fork").Process(target=int)).start()
            child.join()

    def step(self, action):
        self.total += 1
        if self.total == 40 and not self.is_spared:
            if self.trouble == "exit":
                sys.exit(0)
            while self.trouble == "hang":
                try:
                    Path("hanging").write_text(str(os.getpid()))
                    time.sleep(1000)
                except:  # noqa: E722
                    pass
        obs, _, *rest = super().step(action)
        return obs, random.random(), *rest


class Camera(Clock):
    observation_space = Box(0, 255, (36, 36, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset()
        return np.zeros((36, 36, 3), np.uint8), {"action_mask": np.ones(2)}

    def step(self, action):
        obs, *rest = super().step(action)
        return np.full((36, 36, 3), obs[0], np.uint8), *rest
