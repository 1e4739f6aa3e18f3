"""Evaluate, film and draw the policy. It is rebuilt from a snapshot, as the commands do, so training is not touched."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from cleanrl_utils.base.curriculum import set_progress
from cleanrl_utils.base.errors import RunError, UsageError, first_line, raised_by_users_code, warn
from cleanrl_utils.base.info import one_reward
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.config.run_args import PixelArgs, ScriptArgs
from cleanrl_utils.envs.adapter import unadapted
from cleanrl_utils.envs.copies import SideBySide
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.multi_agent.matches import judge
from cleanrl_utils.policy import video
from cleanrl_utils.policy.best import score_of
from cleanrl_utils.policy.evaluation import Evaluation, evaluate_policy, held_out, open_env
from cleanrl_utils.policy.pictures import draw_pictures
from cleanrl_utils.run.logger import Logger
from cleanrl_utils.run.scores import stored_evaluation
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store.checkpoint import Checkpoint


def _plays_itself(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint["config"].get("self_play")) and "pool" in checkpoint


class Watchers:
    def __init__(
        self, args: ScriptArgs, make_env: Callable[[Any], gym.Env], load_policy: Callable[[Checkpoint], Any]
    ) -> None:
        self._args, self._make_env, self._load_policy = held_out(args), make_env, load_policy
        self._is_held_out = bool(args.eval_env_kwargs)
        self._has_borrowed = False
        self.picture_interval = args.picture_interval if isinstance(args, PixelArgs) else 0

    def prepare(self, stack: ExitStack, envs: Envs) -> None:
        """Open the environments that will be watched, so that a mistake in one comes before there is a run."""
        self._envs = envs
        with own_random_streams(self._args.seed):
            if self._is_held_out:
                try:
                    self._try_a_copy()
                except UsageError as error:
                    raise UsageError(f"with --eval-env-kwargs, {error}") from None
            elif self._args.eval_episodes and (":" in self._args.env_id or self._args.wrappers):  # a user's own code
                with suppress(RunError):  # there may be no second copy, and training reports any other fault in full
                    self._try_a_copy()
            if self._args.capture_video:
                fix = "It must observe the same when it is drawn, or else leave --capture-video out."
                camera = video.open_camera(functools.partial(self._open, fix=fix), self._args)
                self._camera = stack.enter_context(closing(camera))

    def _try_a_copy(self) -> None:
        """A reset and a random step, as Gymnasium's checker takes them. Under a mask, that step might be illegal."""
        with closing(self._open(self._args)) as adapted, raised_by_users_code("the environment"):
            env = unadapted(adapted)
            env.reset(seed=0)
            if not getattr(adapted.observation_space, "mask_size", 0):
                one_reward(env.step(env.action_space.sample())[1])

    def _open(self, args: ScriptArgs, fix: str = "Evaluation needs the same spaces.") -> gym.Env:
        return open_env(self._make_env, args, (self._envs.observation_space, self._envs.action_space), fix)

    @contextmanager
    def _evaluation_env(self) -> Iterator[gym.Env]:
        """A new one, or else a copy that is training: a real robot cannot be opened twice."""
        with own_random_streams(self._args.seed), ExitStack() as stack:
            try:
                env: gym.Env = stack.enter_context(closing(SideBySide(self._open, self._args)))
            except RunError as error:
                if self._is_held_out or (borrowed := self._envs.lend()) is None:
                    raise
                if not self._has_borrowed:
                    warn(f"Evaluation borrows a training environment, and cuts its episode, since {error}")
                env, self._has_borrowed = borrowed, True
                set_progress(env, 1.0)
            yield env

    def evaluate(self, snapshot: Checkpoint) -> Evaluation:
        args = self._args
        with self._evaluation_env() as env:
            policy = self._load_policy(snapshot)
            result = (judge if _plays_itself(snapshot) else evaluate_policy)(
                policy, env, args.eval_episodes, args.seed, args.eval_max_steps, success_at=args.success_at
            )
        result.reports_success = snapshot["metrics"].get("success_rate") is not None
        return result

    def score_best_again(self, folder: Path, snapshot: Checkpoint) -> None:
        """best.pt's score is none to compare with once a resume has changed the evaluation, or the pool has changed."""
        opponents = {"pool": snapshot["pool"]} if _plays_itself(snapshot) else {}
        if not (self._args.resume or opponents):
            return
        settings = {name: getattr(self._args, name) for name in ("eval_episodes", "eval_max_steps")}
        with suppress(UsageError):  # there may be none
            best = checkpoints.load_checkpoint(folder / "best.pt")
            if opponents or best["config"] | settings != best["config"]:
                result = self.evaluate(best | opponents)
                best["config"] |= settings
                best["metrics"] |= stored_evaluation(result) | {"best_eval_return": result.mean}
                checkpoints.save(best, folder / "best.pt")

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
        with self._evaluation_env() as env:
            for name, image in draw_pictures(self._load_policy(snapshot), env, self._args.seed).items():
                logger.image(f"pictures/{name}", image, snapshot["global_step"])


def keep_if_best(snapshot: Checkpoint, folder: Path) -> None:
    """The best so far is read from the file, which after a kill may be newer than the checkpoint that was resumed."""
    best = metrics = snapshot["metrics"]
    with suppress(UsageError):  # there may be none
        best = max(metrics, checkpoints.load_checkpoint(folder / "best.pt")["metrics"], key=score_of)
    metrics["best_eval_return"] = best["eval_return"]
    if best is metrics:
        checkpoints.save(snapshot, folder / "best.pt")
