"""Tell an environment how far the run is, through all its wrappers and down to those that a VectorEnv holds."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from cleanrl_utils.base.errors import raised_by_users_code
from cleanrl_utils.base.layers import layers


def set_progress(env: Any, share: float) -> None:
    """The innermost comes first, so that a wrapper which passes on another share has the last word."""
    with raised_by_users_code("the environment's set_progress"):
        for layer in reversed(list(layers(env))):
            for held in layer.envs if isinstance(layer, SyncVectorEnv) else ():
                set_progress(held, share)
            if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", "set_progress")):
                layer.call("set_progress", share)
            if method := getattr(layer, "set_progress", None):
                method(share)
