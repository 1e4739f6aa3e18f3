"""Open as many copies of a task as evaluation can play at once, where that leaves each seed's episode as it is."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym

from cleanrl_utils.config.checks import is_gymnasiums
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.atari import AtariEnvs
from cleanrl_utils.envs.build import widened
from cleanrl_utils.envs.envpool_envs import EnvPoolEnvs
from cleanrl_utils.envs.registry import is_stock
from cleanrl_utils.envs.simulator import OneOfVector
from cleanrl_utils.envs.vector import Envs

MOST_COPIES = 10  # beyond these, making one costs more than it saves of the policy's time
LARGEST_BATCH = 256


class SideBySide(gym.Wrapper):
    """The environment itself, and `for_episodes` gives it company. Closing it closes those too.

    A user's own environment stays alone: its copies may share a generator, or each begin at the first of a dataset.
    """

    def __init__(self, make_env: Callable[[Any], gym.Env], args: ScriptArgs) -> None:
        super().__init__(make_env(args))
        self._make_env, self._args, self._opened = make_env, args, ExitStack()

    def for_episodes(self, episodes: int) -> list[gym.Env] | Envs:
        inner: Any = self.unwrapped
        simulator = getattr(inner, "envs", None)
        has_own_seeds = isinstance(inner, OneOfVector) and inner.metadata.get("seed_list")
        has_plain_wrappers = all(map(is_gymnasiums, self._args.wrappers))
        if episodes > 1 and has_plain_wrappers and (has_own_seeds or isinstance(simulator, EnvPoolEnvs)):
            batches = -(-episodes // LARGEST_BATCH)
            envs = widened(self.env, dataclasses.replace(self._args, num_envs=-(-episodes // batches)))
            self._opened.enter_context(envs).set_progress(1.0)
            return envs
        copies = [self.env]
        if has_plain_wrappers and (isinstance(simulator, AtariEnvs) or (inner.spec and is_stock(inner.spec))):
            while len(copies) < min(episodes, MOST_COPIES):
                copies.append(self._opened.enter_context(closing(self._make_env(self._args))))
        return copies

    def close(self) -> None:
        with self._opened:
            super().close()
