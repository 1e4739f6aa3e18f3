"""When a run evaluates, draws and films its policy, and saves."""

import math
import time
from pathlib import Path

from cleanrl_utils.base.progress import say
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.policy.evaluation import Evaluation
from cleanrl_utils.run.logger import Logger
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.run.watchers import Watchers, keep_if_best
from cleanrl_utils.store.checkpoint import Checkpoint

CHECKPOINT_SECONDS = 60


class Schedule:
    """Each method takes the snapshot of the last update."""

    def __init__(
        self, args: ScriptArgs, folder: Path, watchers: Watchers, scores: Scores, logger: Logger, signals: StopSignals
    ) -> None:
        self._args, self._folder, self._watchers = args, folder, watchers
        self._scores, self._logger, self._signals = scores, logger, signals

    def _is_due(self, snapshot: Checkpoint, interval: int | None) -> bool:
        step = snapshot["global_step"]
        return bool(step and interval and step // interval > (step - self._args.batch_size) // interval)

    def save_is_due(self, snapshot: Checkpoint, saved_at: float) -> bool:
        if self._args.checkpoint_interval is None:
            return time.monotonic() - saved_at > CHECKPOINT_SECONDS
        return self._is_due(snapshot, self._args.checkpoint_interval)

    def evaluate_if_owed(self, snapshot: Checkpoint) -> None:
        step = snapshot["global_step"]
        is_due = self._args.eval_episodes and self._is_due(snapshot, self._args.eval_interval)
        if is_due and self._scores.metrics["eval_step"] != step:
            say(f"step {step:,}: evaluation return {self._evaluate(snapshot)}")

    def watch_if_due(self, snapshot: Checkpoint) -> None:
        args = self._args
        self.evaluate_if_owed(snapshot)
        if self._is_due(snapshot, self._watchers.picture_interval):
            self._watchers.draw_pictures(snapshot, self._logger)
        clip_interval = math.ceil(args.num_iterations * args.batch_size / args.video_clips)
        if args.capture_video and self._is_due(snapshot, clip_interval):
            self._watchers.record_video(snapshot, self._folder, self._logger)

    def watch_at_the_end(self, snapshot: Checkpoint) -> Evaluation | None:
        if self._watchers.picture_interval:
            self._watchers.draw_pictures(snapshot, self._logger)
        if self._args.capture_video:
            self._watchers.record_video(snapshot, self._folder, self._logger)
        if not self._args.eval_episodes:
            return None
        say(f"Saved. Evaluating over {self._args.eval_episodes} episodes.")
        return self._evaluate(snapshot)

    def _evaluate(self, snapshot: Checkpoint) -> Evaluation:
        self._watchers.score_best_again(self._folder, snapshot)
        result = self._watchers.evaluate(snapshot)
        with self._signals.hold():
            rate = {} if result.success_rate is None else {"eval/success_rate": result.success_rate}
            self._logger.scalars({"eval/mean_return": result.mean} | rate | result.charts, snapshot["global_step"])
            self._scores.add_evaluation(result, snapshot["global_step"])
            keep_if_best(snapshot, self._folder)
        return result
