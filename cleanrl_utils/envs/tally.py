"""What passes between a script and its simulator in one iteration, as numbers to log."""

import math
import time
from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import warn
from cleanrl_utils.base.moments import Moments, pooled
from cleanrl_utils.spaces.nesting import is_named

REWARD = "reward"


class Tally:
    def __init__(self, action_space: gym.Space, info_keys: Sequence[str]) -> None:
        self._action_space, self._info_keys = action_space, info_keys
        self._unseen = set(info_keys)
        self.restart()

    def restart(self) -> None:
        self._steps: list[tuple[np.ndarray, ...]] = []
        self._infos: dict[str, list[np.ndarray]] = {}
        self._simulator_seconds, self._began = 0.0, time.monotonic()

    def add(
        self, actions: np.ndarray, rewards: np.ndarray, idle: np.ndarray, info: Mapping[str, np.ndarray], seconds: float
    ) -> None:
        self._steps.append((actions, rewards, idle))
        for name, values in info.items() if self._info_keys else ():
            if is_named(name, self._info_keys):
                self._infos.setdefault(name, []).append(values[~idle].ravel())
        self._simulator_seconds += seconds

    def moments(self) -> dict[str, Moments]:
        """For the steps since the last restart. A chart is the mean under its tag."""
        if not self._steps:
            return {}
        actions, rewards, idle = zip(*self._steps)
        paid = np.concatenate(rewards)[~np.concatenate(idle)]
        share = self._simulator_seconds / max(time.monotonic() - self._began, 1e-9)
        columns = {"charts/simulator_share": np.array([share]), "charts/rewarded_steps": paid != 0}
        if isinstance(space := self._action_space, gym.spaces.Box):
            taken = np.concatenate(actions)
            to_bound = np.minimum(taken - space.low, space.high - taken)
            columns["charts/saturated_actions"] = to_bound <= 1e-6 * np.abs(taken)  # float32 may fall short
        for name, steps in self._infos.items():
            values = np.concatenate(steps)
            columns[f"info/{name}"] = values[~np.isnan(values)]
        moments = {tag: (values.size, float(values.mean()), 0.0) for tag, values in columns.items() if values.size}
        return moments | ({REWARD: (paid.size, float(paid.mean()), float(paid.var()))} if paid.size else {})

    def charts(self, tallies: Sequence[Mapping[str, Moments]] | None = None) -> dict[str, float]:
        """From this tally's moments, or from those of all the processes of a run."""
        tallies = tallies or [self.moments()]
        charts = {}
        for tag in dict.fromkeys(tag for tally in tallies for tag in tally):
            parts = [tally[tag] for tally in tallies if tag in tally]
            _, mean, variance = pooled(parts) if len(parts) > 1 else parts[0]
            if tag == REWARD:
                charts["charts/reward_std"] = math.sqrt(variance)
                charts["charts/reward_rms"] = math.hypot(mean, math.sqrt(variance))
            else:
                charts[tag] = mean
        self._unseen = {key for key in self._unseen if not any(is_named(tag, [f"info/{key}"]) for tag in charts)}
        return charts

    def warn_of_unseen_keys(self) -> None:
        """Call once an episode has ended, since some keys are set only then."""
        if self._unseen:
            warn(f"--log-info: no step's info has had {' or '.join(sorted(self._unseen))} so far. Check the spelling.")
            self._unseen.clear()
