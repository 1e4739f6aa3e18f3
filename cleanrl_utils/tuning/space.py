"""The command's search space: ranges that suit the script, or those given by --space."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.sweep.grid import read_axes, value_words
from cleanrl_utils.tuning.script import Flags, typed

if TYPE_CHECKING:
    from optuna import Trial

# In the notation of --space. A script gets those that it has a flag for.
USUAL = {
    "learning-rate": "1e-4:5e-3:log",
    "gamma": "0.9,0.95,0.98,0.99,0.995,0.999",
    "gae-lambda": "0.8:0.98",
    "clip-coef": "0.1:0.4",
    "update-epochs": "2:12",
    "num-steps": "32,64,128,256",
}
# A Gaussian's noise is set directly, and an entropy bonus does little for it.
EXPLORATION = {"discrete": {"ent-coef": "1e-4:5e-2:log"}, "continuous": {"init-logstd": "-1.5:0"}}
# Convolutions want smaller steps, and an epoch costs much more.
ATARI = {"learning-rate": "1e-4:1.5e-3:log", "update-epochs": "2:5", "gamma": "0.98,0.99,0.995"}
# A rollout is as far back as a gradient goes.
RECURRENT = {"learning-rate": "3e-4:6e-3:log", "rnn-size": "32,64,128", "num-steps": "32,64,128"}
# The other agents' moves are noise in a sampled return, and agents that settle early never find each other.
GAMES = {"gae-lambda": "0.6:0.95", "ent-coef": "3e-3:0.2:log", "num-steps": "16,32,64,128"}


class Range(NamedTuple):
    low: float
    high: float
    log: bool


Space = dict[str, Range | list[str]]


def _range(name: str, text: str) -> Range:
    parts = text.split(":")
    try:
        low, high = (int(part) if part.lstrip("-").isdigit() else float(part) for part in parts[:2])
    except ValueError:
        low = high = math.nan
    log = parts[2:] == ["log"]
    if not -math.inf < low < high < math.inf or (parts[2:] and not log) or (log and low <= 0):
        raise UsageError(
            f"--space {name}={text} is no range. Write LOW:HIGH with LOW below HIGH, or LOW:HIGH:log with both above 0."
        )
    if isinstance(low, int) and isinstance(high, int) and (low, high) == (0, 1):
        raise UsageError(f"--space {name}=0:1 is ambiguous. Write 0.0:1.0 for any number between, or 0,1 for either.")
    return Range(low, high, log)


def read_space(entries: Sequence[str]) -> Space:
    """`NAME=LOW:HIGH`, `NAME=LOW:HIGH:log` or `NAME=A,B,C`. Two whole numbers make a range of whole numbers."""
    space: Space = {}
    for name, values in read_axes(entries, "--space").items():
        is_range = len(values) == 1 and ":" in values[0] and values[0][0] not in '{["'
        space[name] = _range(name, values[0]) if is_range else values
    return space


def usual_space(flags: Collection[str], fixed: Collection[str], action_kinds: Collection[str]) -> list[str]:
    ranges = USUAL | (RECURRENT if "rnn" in flags else ATARI if "clip-rewards" in flags else {})
    for kind in sorted(action_kinds):
        ranges |= EXPLORATION[kind]
    if "self-play" in flags:
        ranges |= {name: text for name, text in GAMES.items() if name in ranges}
    return [f"{name}={text}" for name, text in ranges.items() if name in flags and name not in fixed]


def suggest(space: Space, trial: "Trial") -> Flags:
    flags: Flags = {}
    for name, values in space.items():
        if isinstance(values, list):
            choice = trial.suggest_categorical(name, values)
            words = list(map(typed, value_words(choice)))
            flags[name] = words if choice[0] in "[(" else words[0]
        elif isinstance(values.low, int) and isinstance(values.high, int):
            flags[name] = trial.suggest_int(name, values.low, values.high, log=values.log)
        else:
            value = trial.suggest_float(name, values.low, values.high, log=values.log)
            digits = 3 + max(0, round(math.log10(max(map(abs, values[:2])) / (values.high - values.low))))
            flags[name] = min(max(float(f"{value:.{digits}g}"), values.low), values.high)
    return flags
