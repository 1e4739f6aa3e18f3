"""Read --target-scores: for each environment, the scores that count as 0 and as 1."""

import math
from collections.abc import Sequence
from contextlib import suppress

from cleanrl_utils.base.errors import UsageError


def checked_range(env_id: str, scores: Sequence[float | str]) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, scores)
        if math.isfinite(high - low) and low != high:
            return low, high
    raise UsageError(f"the target scores of {env_id} must be two different numbers, as in Pendulum-v1=-1200,-150.")


def read_targets(entries: Sequence[str], env_ids: Sequence[str]) -> dict[str, tuple[float, float]]:
    """From `Pendulum-v1=-1200,-150`. Either every environment has an entry, or none has."""
    pairs = (entry.partition("=") for entry in entries)
    targets = {env_id: checked_range(env_id, scores.split(",")) for env_id, _, scores in pairs}
    if targets and (missing := [env_id for env_id in env_ids if env_id not in targets]):
        raise UsageError(f"--target-scores has nothing for {', '.join(missing)}. Give ENV=LOW,HIGH for each.")
    return targets
