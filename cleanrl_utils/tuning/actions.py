"""Ask one of our scripts, or a copy, what kinds of action a task has."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cleanrl_utils.base.files import import_file
from cleanrl_utils.spaces.actions import action_entries


def kinds_in(path: Path, words: Sequence[str]) -> set[str]:
    script = import_file(path)
    with script.prepared(script.parse_args(script.Args, words), path) as args, script.make_env(args) as env:
        parts = action_entries(env.action_space).values()
        return {"continuous" if np.issubdtype(part.dtype, np.floating) else "discrete" for part in parts}
