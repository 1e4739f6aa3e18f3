"""How a run is doing: its recent episodes, its evaluations and the time that it has taken."""

import heapq
import time
from collections import deque
from typing import Any

from cleanrl_utils.base.info import success_rate
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.vector import Envs, Episode
from cleanrl_utils.policy.evaluation import Evaluation
from cleanrl_utils.store.checkpoint import Checkpoint

RECENT_EPISODES = 100
MIN_EPISODES = 10  # one lucky episode does not reach a target
ENDLESS_STEPS = 10_000  # with no time limit to end it, an episode that passes this is not waited for


def oldest_age(envs: Envs) -> int:
    """The steps so far of the longest episode under way."""
    ages = envs.ages
    return int(ages[ages <= max(envs.max_episode_steps or 0, ENDLESS_STEPS)].max(initial=0))


def stored_evaluation(result: Evaluation) -> dict[str, Any]:
    """What a checkpoint's metrics keep of it."""
    metrics = {"eval_return": result.mean, "eval_return_std": result.std, "eval_success_rate": result.success_rate}
    return metrics | {"eval_charts": result.charts, "eval_points": result.points}


class Scores:
    """Short episodes end first, so a mean over those that have ended would favour them.

    Episodes therefore count in the order in which they began, and each waits for all that began before it.
    """

    def __init__(self, num_envs: int) -> None:
        self.metrics: dict[str, Any] = {"wall_seconds": 0.0, "train_seconds": 0.0, "episodes": 0, "finished": False}
        self.metrics |= dict.fromkeys(["train_return", "success_rate", "eval_step"])
        self.returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self.reports_success = False
        self._successes: deque[float | None] = deque(maxlen=RECENT_EPISODES)
        self._num_envs = num_envs
        self._waiting: list[tuple[int, Episode]] = []  # a heap, by the run's step at which each began
        self._longest = 0
        self._is_counting = False

    def restore(self, checkpoint: Checkpoint) -> None:
        self.returns.extend(checkpoint["recent_returns"])
        self._successes.extend(checkpoint["recent_successes"])
        self.metrics |= checkpoint["metrics"]
        self.reports_success = self.metrics["success_rate"] is not None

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

    def add_episodes(self, episodes: list[Episode], steps: range, oldest_age: int) -> None:
        """Those that ended in these steps of the run, after which the oldest episode under way has that age."""
        for episode in episodes:
            began = steps.start + episode.step - (episode.length - 1) * self._num_envs
            heapq.heappush(self._waiting, (began, episode))
            self._longest = max(self._longest, episode.length)
            self.reports_success |= episode.success is not None
        self.metrics["episodes"] += len(episodes)
        # The very first to end would be short ones too, until one has ended that is as long as any under way.
        self._is_counting |= self._longest >= oldest_age
        all_ended_up_to = steps.stop - oldest_age * self._num_envs
        while self._is_counting and self._waiting and self._waiting[0][0] <= all_ended_up_to:
            _, episode = heapq.heappop(self._waiting)
            self.returns.append(episode.total_reward)
            self._successes.append(episode.success)
        if self.returns:
            self.metrics["train_return"] = sum(self.returns) / len(self.returns)
            self.metrics["success_rate"] = success_rate(self._successes, self.reports_success)

    def rule_that_holds(self, args: ScriptArgs) -> str | None:
        """Of those that end a run before its last step."""
        target, seconds = args.target_return, args.max_seconds
        if target is not None and len(self.returns) >= MIN_EPISODES and self.metrics["train_return"] >= target:
            return "target_return"
        return "max_seconds" if seconds is not None and self.metrics["train_seconds"] >= seconds else None

    def add_evaluation(self, result: Evaluation, step: int) -> None:
        self.metrics |= stored_evaluation(result) | {"eval_step": step}

    def summary(self, step: int) -> dict[str, Any]:
        metrics = self.metrics
        evaluated = metrics if metrics["eval_step"] == step else {}
        return {
            "global_step": step,
            "wall_seconds": metrics["wall_seconds"],
            "sps": step / metrics["train_seconds"] if metrics["train_seconds"] else None,
            "train_return": metrics["train_return"],
            "success_rate": metrics["success_rate"],
            **{name: evaluated.get(name) for name in ("eval_return", "eval_return_std", "eval_success_rate")},
            **{tag.replace("/", "_"): value for tag, value in evaluated.get("eval_charts", {}).items()},
            "best_eval_return": metrics.get("best_eval_return"),
        }
