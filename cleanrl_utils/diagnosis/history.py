"""What the checks know of a run, and what they give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

RETURN = "charts/episodic_return"
LENGTH = "charts/episodic_length"


class Finding(NamedTuple):
    id: str
    evidence: str
    advice: str


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass
class History:
    config: Mapping[str, Any]
    read: Callable[[str], Series]  # a tag's points, or none if it was not logged
    step: int
    episodes: int
    ended: bool  # it has made its last update
    from_start: bool = True  # a resumed run's alerts have not seen the updates before it
    summary: Mapping[str, Any] = field(default_factory=dict)

    def series(self, tag: str) -> Series:
        steps, values = self.read(tag)
        finite = np.isfinite(values)
        return Series(steps[finite], values[finite])

    def values(self, tag: str) -> np.ndarray:
        return self.series(tag).values

    def number(self, flag: str) -> float:
        """A flag's value, or 0 if it has none. Upstream CleanRL's folders hold theirs as text."""
        value = self.config.get(flag)
        try:
            return float(value == "True" or value or 0)
        except (TypeError, ValueError):
            return 0.0

    def is_off(self, flag: str) -> bool:
        return flag in self.config and not self.number(flag)

    @property
    def replays(self) -> bool:
        """As ppo_replay.py does. Its updates are far longer than PPO's, and it steers its own entropy."""
        return "replayed_states" in self.config

    def advise(self, *options: tuple[str, str], otherwise: str) -> str:
        """Each option is a flag and a sentence. Those whose flag this run's script lacks are left out."""
        return " ".join(sentence for flag, sentence in options if flag in self.config) or otherwise


def running_median(values: np.ndarray) -> np.ndarray:
    """Of each three in a row, since one odd update is no finding."""
    return np.sort([values[:-2], values[1:-1], values[2:]], axis=0)[1]


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
