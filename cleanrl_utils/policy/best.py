"""A run's best.pt: the checkpoint that scored highest in its evaluations."""

import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.base.progress import figure
from cleanrl_utils.store.checkpoint import load_checkpoint


def score_of(metrics: Mapping[str, Any]) -> float:
    """Of an evaluated checkpoint: its return, or in self-play its points a game."""
    return metrics["eval_return"] if metrics.get("eval_points") is None else metrics["eval_points"]


def note_on_best(folder: Path) -> str | None:
    """What to say if the folder's best.pt may be better than its last checkpoint, which is what the folder means."""
    with suppress(UsageError):  # there may be none
        best, last = load_checkpoint(folder / "best.pt"), load_checkpoint(folder)
        is_evaluated = last["metrics"].get("eval_step") == last["global_step"]
        best_score = score_of(best["metrics"])
        last_score = score_of(last["metrics"]) if is_evaluated else -math.inf
        if best["global_step"] != last["global_step"] and best_score > last_score:
            outcome = f"scored {figure(last_score)}" if is_evaluated else "was not evaluated"
            return (
                f"The run folder stands for its last checkpoint, of step {last['global_step']:,}, which {outcome}. "
                f"best.pt, of step {best['global_step']:,}, scored {figure(best_score)}. "
                f"To take that one, give {shlex.quote(str(folder / 'best.pt'))} in place of the folder."
            )
    return None
