"""How a run is doing: its recent episodes, its evaluations and the time that it has taken."""

import time
from collections import deque
from typing import Any

from cleanrl_utils.base.info import success_rate
from cleanrl_utils.envs.vector import Episode
from cleanrl_utils.policy.evaluation import Evaluation
from cleanrl_utils.store.checkpoint import Checkpoint

RECENT_EPISODES = 100


class Scores:
    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {"wall_seconds": 0.0, "train_seconds": 0.0, "train_return": None}
        self.returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._successes: deque[float | None] = deque(maxlen=RECENT_EPISODES)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.returns.extend(checkpoint["recent_returns"])
        self._successes.extend(checkpoint["recent_successes"])
        self.metrics |= checkpoint["metrics"]

    def stored(self) -> dict[str, Any]:
        """The metrics are not copied, so that an evaluation reaches the snapshot that it was made from."""
        recent = {"recent_returns": list(self.returns), "recent_successes": list(self._successes)}
        return {"metrics": self.metrics, **recent}

    def start_clocks(self, began: float) -> None:
        """The wall clock counts from `began`, and training from now. Both go on from where a resumed run was."""
        self._wall_origin = began - self.metrics["wall_seconds"]
        self._train_origin = time.monotonic() - self.metrics["train_seconds"]

    def read_clocks(self, is_training: bool = True) -> None:
        self.metrics["wall_seconds"] = time.monotonic() - self._wall_origin
        if is_training:
            self.metrics["train_seconds"] = time.monotonic() - self._train_origin

    @property
    def reports_success(self) -> bool:
        return self.metrics.get("success_rate") is not None

    @property
    def episodes(self) -> int:
        return self.metrics.get("episodes", 0)

    def add_episodes(self, episodes: list[Episode]) -> None:
        self.returns.extend(episode.total_reward for episode in episodes)
        self._successes.extend(episode.success for episode in episodes)
        is_reported = self.reports_success or any(episode.success is not None for episode in episodes)
        self.metrics |= {
            "episodes": self.episodes + len(episodes),
            "train_return": sum(self.returns) / len(self.returns) if self.returns else None,
            "success_rate": success_rate(self._successes, is_reported),
        }

    def add_evaluation(self, result: Evaluation, step: int) -> None:
        self.metrics |= {"eval_return": result.mean, "eval_return_std": result.std, "eval_step": step}
        self.metrics["eval_success_rate"] = result.success_rate

    def summary(self, step: int) -> dict[str, Any]:
        metrics = self.metrics
        evaluated = metrics if metrics.get("eval_step") == step else {}
        return {
            "global_step": step,
            "wall_seconds": metrics["wall_seconds"],
            "sps": step / metrics["train_seconds"] if metrics["train_seconds"] else None,
            "train_return": metrics["train_return"],
            "success_rate": metrics.get("success_rate"),
            **{name: evaluated.get(name) for name in ("eval_return", "eval_return_std", "eval_success_rate")},
            "best_eval_return": metrics.get("best_eval_return"),
        }
