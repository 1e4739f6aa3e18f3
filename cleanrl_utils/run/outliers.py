"""Name the step at which a reward, or a number of an observation, lies far outside all that came before it."""

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.errors import warn
from cleanrl_utils.envs.vector import Step
from cleanrl_utils.hardware import ranks
from cleanrl_utils.spaces.packed import Packed

FAR = 1_000  # times the width of the range so far
LEAST_WIDTH = 1.0  # a number that has only trembled, as a sparse reward does far from its goal, has no scale yet
LAST_REWARD_SHARE = 0.01  # the reward that ends an episode is often a prize or a fine, so it counts for less
FIRST_VALUES = 100  # other than 0, before a number is judged: a contact force may begin with a graze
BATCH_BYTES = 1 << 22  # steps are judged together, which costs far less than one by one


class _Range:
    """The lowest and the highest value so far of each of several numbers."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = np.array([low]), np.array([high])
        self._count = np.zeros(1, int)

    def widen(self, values: np.ndarray) -> tuple[int, int, int, str] | None:  # [steps, envs, numbers]
        """Returns the first outlier's place in `values`, and the range before it in words."""
        numbers = values.shape[2]
        # Each is [steps + 1, numbers]: before each step, and after the last.
        lows = np.minimum.accumulate(np.vstack([np.broadcast_to(self._low, numbers), values.min(1)]))
        highs = np.maximum.accumulate(np.vstack([np.broadcast_to(self._high, numbers), values.max(1)]))
        counts = np.cumsum(np.vstack([np.broadcast_to(self._count, numbers), np.count_nonzero(values, 1)]), 0)
        self._low, self._high, self._count = lows[-1], highs[-1], counts[-1]
        widths = highs - lows
        has_scale = (widths[:-1] > 0) & (counts[:-1] >= FIRST_VALUES)
        is_far = has_scale & (widths[1:] > FAR * np.maximum(widths[:-1], LEAST_WIDTH))
        if not is_far.any():
            return None
        time, number = np.argwhere(is_far)[0]
        env = np.abs(values[time, :, number] - lows[time, number]).argmax()
        return time, env, number, f"between {lows[time, number]:.3g} and {highs[time, number]:.3g}"


class Outliers:
    """Says so once for rewards, and once for observations. Each process watches its own environments."""

    def __init__(self, observation_space: gym.Space, num_envs: int) -> None:
        self._space = observation_space
        self._num_envs = num_envs  # of the whole run
        self._rewards = _Range(0.0, 0.0)
        self._entries: dict[str, _Range] = {}
        self._named: set[str] = set()
        self.restart(0)

    def restart(self, global_step: int) -> None:
        self._steps: list[Step] = []
        self._global_step = global_step  # before the first of those

    def add(self, step: Step) -> None:
        self._steps.append(step)
        if len(self._steps) * step.obs.nbytes > BATCH_BYTES:
            self.look()

    def look(self) -> None:
        if not self._steps:
            return
        obs, rewards, terminated, truncated, final_obs = zip(*self._steps)
        paid = np.array(rewards, np.float64)
        if found := self._rewards.widen(np.where(terminated, LAST_REWARD_SHARE * paid, paid)[..., None]):
            time, env, _, before = found
            self._say("reward", time, env, f"the reward was {paid[time, env]:.3g}", before)
        if obs[0].dtype.kind == "f" or isinstance(self._space, Packed):
            entries = self._float_entries(np.array(obs))
            for time in np.flatnonzero(np.any(truncated, axis=1)).tolist():  # two observations: take the larger
                for name, last in self._float_entries(final_obs[time][truncated[time]]).items():
                    first = entries[name][time, truncated[time]]
                    entries[name][time, truncated[time]] = np.where(np.abs(last) > np.abs(first), last, first)
            for name, values in entries.items():
                values = values.reshape(*paid.shape, -1)
                if found := self._entries.setdefault(name, _Range(np.inf, -np.inf)).widen(values):
                    time, env, number, before = found
                    what = f"number {number} of {name} was {values[time, env, number]:.3g}"
                    self._say("observation", time, env, what, before)
        self.restart(self._global_step + len(paid) * self._num_envs)

    def _float_entries(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        if not isinstance(self._space, Packed):
            return {"the observation": rows}
        records = rows.view(self._space.record)
        names = [name for name in records.dtype.names or () if records[name].dtype.kind == "f"]
        return {f"the observation's entry {name}": records[name] for name in names}

    def _say(self, kind: str, time: int, env: int, what: str, before: str) -> None:
        if kind not in self._named:
            self._named.add(kind)
            step = self._global_step + time * self._num_envs + ranks.own(range(self._num_envs))[env] + 1
            warn(
                f"Warning at step {step:,}: {what}, where it had always been {before}. "
                "Unless that is meant, the environment has a fault, such as a physics step that blew up."
            )
