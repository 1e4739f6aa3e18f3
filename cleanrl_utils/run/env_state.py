"""The state that a user's VectorEnv keeps with a run, for a curriculum that adapts. Each process has its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from cleanrl_utils.base.errors import UsageError, raised_by_users_code
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.hardware import ranks

ARRAY = "$numpy"  # a checkpoint holds tensors and plain values, so an array is stored as {ARRAY: tensor}


def _storable(value: Any, where: str) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, np.generic):
        return _storable(value.item(), where)
    if torch.is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {_storable(key, where): _storable(item, f"{where}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_storable(item, f"{where}[{index}]") for index, item in enumerate(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Give numbers, text, arrays of numbers and tensors, in dicts, lists and tuples."
    )


def _as_given(value: Any) -> Any:
    if isinstance(value, dict):
        return value[ARRAY].numpy().copy() if ARRAY in value else {key: _as_given(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return type(value)(map(_as_given, value))
    return value.clone() if torch.is_tensor(value) else value


def gathered(envs: Envs) -> list[list[Any]] | None:
    """For each process, the state of each layer that has one. All processes call this together."""
    if not envs.stateful:
        return None
    with raised_by_users_code("the environment's state_dict"):
        own = [_storable(layer.state_dict(), f"{type(layer).__name__}.state_dict()") for layer in envs.stateful]
    return ranks.share.channel.gather(own) if ranks.share else [own]


def restore(envs: Envs, states: list[list[Any]] | None) -> None:
    """With more processes than there were, the states are dealt out again from the first."""
    with raised_by_users_code("the environment's load_state_dict"):
        for layer, state in zip(envs.stateful, states[ranks.own_rank() % len(states)] if states else ()):
            layer.load_state_dict(_as_given(state))
