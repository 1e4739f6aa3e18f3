"""Read numbers from the observation, the reward and the `info` that an environment returns with a step."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cleanrl_utils.base.errors import RunError, UsageError

SUCCESS_KEYS = ("is_success", "success")


def all_finite(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size


def info_value(info: Any, key: str) -> Any:
    """None if it is not there. `a.b` and `a/b` also look inside info["a"]."""
    if key in info:
        return info[key]
    for part in re.split("[./]", key):
        info = info.get(part) if isinstance(info, Mapping) else None
    return info


def as_numbers(value: Any, key: str) -> np.ndarray:
    try:
        return np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float64)  # tensors, on any device
    except (ValueError, TypeError):
        raise RunError(f"info[{key!r}] should be a number or an array, and is {value!r:.200}.") from None


def _terms(terms: Mapping[Any, Any], key: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in terms.items():
        if isinstance(value, Mapping):
            yield from _terms(value, f"{key}.{name}")
        elif not str(name).startswith("_"):  # a batch's `_name` says who has set `name`
            with suppress(RunError):  # a text among the terms
                yield f"{key}.{name}", as_numbers(value, key)


def info_numbers(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Each key's value, NaN if it is not there. A dict gives each of its terms, as `key.term`."""
    numbers: dict[str, np.ndarray] = {}
    for key in keys:
        value = info_value(info, key)
        if value is None:  # its terms may have come apart already
            prefix = f"{key}."
            value = {name[len(prefix) :]: info[name] for name in info if str(name).startswith(prefix)} or None
        numbers.update(_terms(value, key) if isinstance(value, Mapping) else [(key, as_numbers(value, key))])
    return numbers


def stack_info(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """[rows, ...] for each name, with NaN where a row lacks it."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = np.stack(np.broadcast_arrays(*[row.get(name, math.nan) for row in rows]))
        except ValueError:
            raise RunError(f"info[{name!r}] does not always have the same shape. Give it one.") from None
    return columns


def one_reward(reward: Any) -> float:
    numbers = np.asarray(reward.tolist() if hasattr(reward, "tolist") else reward)
    if numbers.size != 1 or numbers.dtype.kind not in "biuf":
        raise UsageError(
            f"the reward must be one number, and the environment gave {reward!r:.200}. "
            "Add several up in a wrapper, and put each in info for --log-info."
        )
    return float(numbers.item())


def success_of(info: Mapping[str, Any]) -> float:
    """NaN if this step says nothing of success."""
    for key in SUCCESS_KEYS:
        if info.get(key) is not None and not isinstance(info[key], str | Mapping):
            return float(as_numbers(info[key], key).mean())
    return math.nan


def success_rate(successes: Sequence[float | None], is_reported: bool = False) -> float | None:
    """Some tasks set their key only when they succeed. So once it has been seen, silence is a failure."""
    if not successes or not (is_reported or any(success is not None for success in successes)):
        return None
    return sum(success or 0.0 for success in successes) / len(successes)
