"""Evaluate, film and draw the policy. It is rebuilt from a snapshot, as the commands do, so training is not touched."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from cleanrl_utils.base.errors import RunError, UsageError, first_line, warn
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.run_args import PixelArgs, ScriptArgs
from cleanrl_utils.policy import video
from cleanrl_utils.policy.evaluation import Evaluation, evaluate_policy
from cleanrl_utils.policy.pictures import draw_pictures
from cleanrl_utils.run.logger import Logger
from cleanrl_utils.spaces.encoded import misfit
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store.checkpoint import Checkpoint


class Watchers:
    def __init__(
        self, args: ScriptArgs, make_env: Callable[[Any], gym.Env], load_policy: Callable[[Checkpoint], Any]
    ) -> None:
        self._args, self._make_env, self._load_policy = args, make_env, load_policy
        draws = isinstance(args, PixelArgs)
        self.picture_interval: int = getattr(args, "picture_interval", 0) if draws else 0

    def open_camera(self, stack: ExitStack, observation_space: gym.Space) -> None:
        if self._args.capture_video:
            with own_random_streams(self._args.seed):
                self._camera = stack.enter_context(closing(video.open_camera(self._make_env, self._args)))
            if problem := misfit(observation_space, self._camera.observation_space):
                raise UsageError(
                    f"--capture-video: training observes {problem} when it is drawn. Make them agree, or leave the "
                    "flag out."
                )

    def evaluate(self, snapshot: Checkpoint) -> Evaluation:
        args = self._args
        with own_random_streams(args.seed), closing(self._make_env(args)) as env:
            result = evaluate_policy(
                self._load_policy(snapshot), env, args.eval_episodes, args.seed, args.eval_max_steps
            )
        result.reports_success = snapshot["metrics"].get("success_rate") is not None
        return result

    def record_video(self, snapshot: Checkpoint, folder: Path, logger: Logger) -> None:
        args, step = self._args, snapshot["global_step"]
        path = Path("videos", folder.resolve().name, f"step-{step:09d}.mp4")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with own_random_streams(args.seed):
                video.record(self._load_policy(snapshot), self._camera, path, args, max_frames=args.video_max_frames)
        except (OSError, RunError) as error:
            warn(f"There is no video of step {step:,} ({first_line(error)}). Training goes on.")
        else:
            logger.video(path, step)

    def draw_pictures(self, snapshot: Checkpoint, logger: Logger) -> None:
        with own_random_streams(self._args.seed), closing(self._make_env(self._args)) as env:
            for name, image in draw_pictures(self._load_policy(snapshot), env, self._args.seed).items():
                logger.image(f"pictures/{name}", image, snapshot["global_step"])


def keep_if_best(snapshot: Checkpoint, folder: Path) -> None:
    """The best so far is read from the file, which after a kill may be newer than the checkpoint that was resumed."""
    metrics = snapshot["metrics"]
    with suppress(UsageError):
        metrics["best_eval_return"] = checkpoints.load_checkpoint(folder / "best.pt")["metrics"]["eval_return"]
    if metrics["eval_return"] >= metrics.get("best_eval_return", -math.inf):
        metrics["best_eval_return"] = metrics["eval_return"]
        checkpoints.save(snapshot, folder / "best.pt")
