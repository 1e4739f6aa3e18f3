"""Ask one of our scripts, or a copy, what kinds of action a task has."""

from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from cleanrl_utils.base.files import import_file


def _kinds(space: gym.Space) -> set[str]:
    space = getattr(space, "source", space)  # several kinds may travel as one array
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return {kind for part in parts for kind in _kinds(part)}
    return {"continuous" if np.issubdtype(space.dtype, np.floating) else "discrete"}


def kinds_in(path: Path, words: Sequence[str]) -> set[str]:
    script = import_file(path)
    with script.prepared(script.parse_args(script.Args, words), path) as args, script.make_env(args) as env:
        return _kinds(env.action_space)
