"""The rules that end a run before its last step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.run.scores import Scores

Callback = Callable[[dict[str, Any]], Any]

MIN_EPISODES = 10  # one lucky episode does not reach a target
ALL_STEPS = "total_timesteps"


class Stop(BaseException):
    """Leaves the training loop. `Run` catches it and finishes the run."""


def rule_that_holds(args: ScriptArgs, scores: Scores) -> str | None:
    target, seconds = args.target_return, args.max_seconds
    if target is not None and len(scores.returns) >= MIN_EPISODES and scores.metrics["train_return"] >= target:
        return "target_return"
    if seconds is not None and scores.metrics["train_seconds"] >= seconds:
        return "max_seconds"
    return None


def for_callback(step: int, scores: Scores, values: dict[str, float]) -> dict[str, Any]:
    train_return = scores.metrics["train_return"]
    metrics = {"global_step": step, "train_return": np.nan if train_return is None else train_return}
    if scores.metrics["success_rate"] is not None:
        metrics["success_rate"] = scores.metrics["success_rate"]
    return metrics | values


def asks_to_stop(callback: Callback | None, metrics: dict[str, Any]) -> bool:
    """Only a truth value counts, so that a callback may end in `return file.write(...)`."""
    if callback is None:
        return False
    answer = callback(dict(metrics))
    return getattr(answer, "tolist", lambda: answer)() is True
