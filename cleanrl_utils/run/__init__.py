"""`Run` is all that goes on around a training loop. It says when; the modules beside it say how."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import torch

from cleanrl_utils.base.errors import DISK_ERRORS, RunError, disk_error, warn
from cleanrl_utils.base.files import file_name, write_bytes, write_json
from cleanrl_utils.base.jobs import job_id, refuse_torchrun
from cleanrl_utils.base.progress import ProgressBar, say
from cleanrl_utils.base.seeding import env_seeds, own_random_streams
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.envs.tally import Tally
from cleanrl_utils.envs.vector import Envs, Episode
from cleanrl_utils.hardware import ranks
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.devices import why_there
from cleanrl_utils.policy import hub
from cleanrl_utils.policy.evaluation import Evaluation
from cleanrl_utils.run import console, stopping
from cleanrl_utils.run.alerts import Alerts
from cleanrl_utils.run.checkpointer import Checkpointer
from cleanrl_utils.run.follower import Follower
from cleanrl_utils.run.joining import whole
from cleanrl_utils.run.logger import Logger, check_wandb
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.run.team import team_for
from cleanrl_utils.run.watchdog import Watchdog
from cleanrl_utils.run.watchers import Watchers, keep_if_best
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store import run_folder
from cleanrl_utils.store.checkpoint import Checkpoint

CHECKPOINT_SECONDS = 60

Summary = dict[str, Any]


class Run:
    """A context manager around the training loop, which calls `end_iteration` after each update.

    `state` names all that has a `state_dict`, the "agent" among them. It is restored on a resume, and copied after
    every good update. That copy is what gets saved, so the loop can be stopped at any line.

    Under torchrun this is the first process's. It counts the whole run's steps, and the others get a `Follower`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if ranks.is_first() else Follower(*args, **kwargs)

    def __init__(
        self,
        args: ScriptArgs,
        script: str | Path,
        envs: Envs,
        state: Mapping[str, Any],
        make_env: Callable[[Any], gym.Env],
        load_policy: Callable[[Checkpoint], Any],
        callback: stopping.Callback | None = None,
    ) -> None:
        if ranks.share is None:
            refuse_torchrun(Path(script).name)
        self._own_args = args  # this process's share, by which its hardware is chosen
        args = whole(args)
        self.args, self.script, self.envs, self.state = args, Path(script), envs, state
        self.make_env, self.load_policy, self.callback = make_env, load_policy, callback
        self.global_step = 0
        self.final_step = args.num_iterations * args.batch_size
        self.status = "running"
        self._stop_reason = stopping.ALL_STEPS
        self._scores = Scores()
        self._checkpointer = Checkpointer(args, self.script, envs, state, self._scores)
        self._alerts = Alerts(self._checkpointer.config)
        self._watchers = Watchers(args, make_env, load_policy)
        self._tally = Tally(envs.action_space, args.log_info)
        self._team = team_for(envs, state, self._tally)
        self._signals = StopSignals()

    # Starting

    def __enter__(self) -> Self:
        args = self.args
        with ExitStack() as stack:
            self._prepare(stack)
            self._signals.held = True
            stack.enter_context(self._signals)
            known = Path(args.resume) if args.resume else run_folder.folder_of_job(args, job_id())
            self.folder = known or run_folder.create_folder(args)
            stack.callback(run_folder.lock_folder(self.folder).release)
            if args.resume:
                self._restore()
            self._checkpointer.identity["run_name"] = self.folder.resolve().name
            self._checkpointer.take_snapshot(self.global_step)
            self._already_finished = self.status == "finished"
            if not self._already_finished:
                self._open_files(stack)
                self._watchdog = stack.enter_context(ExitStack())
                self._watchdog.enter_context(Watchdog(self.envs, self._save_if_possible, self._give_up))
            self._stack = stack.pop_all()
        self._scores.start_clocks(self.envs.created_at)
        try:
            self._signals.held = False
            self._team.start([str(self.folder), self.global_step, self.iterations.stop])
        except BaseException as error:
            with self._stack:
                self._stop(error)
            raise
        self._tally.restart()
        return self

    def _prepare(self, stack: ExitStack) -> None:
        """All that may be refused comes before there is a folder."""
        args = self.args
        if args.track:
            check_wandb(args)
        if args.upload_model:
            hub.check_login()
        with own_random_streams(args.seed):
            self.envs.check_same_task(lambda: self.make_env(args))
        if args.init_from and not args.resume:
            self._checkpointer.start_from(args.init_from)
        self.envs.keep_info(*args.log_info)
        self.envs.tally = self._tally
        self._watchers.prepare(stack, self.envs)
        self._about_the_team = self._team.meet()

    def _restore(self) -> None:
        checkpoint, metrics = self._checkpointer.restore(self.folder), self._scores.metrics
        self.global_step = checkpoint["global_step"]
        at_the_end = self.global_step == self.final_step
        reason = stopping.ALL_STEPS if at_the_end else stopping.rule_that_holds(self.args, self._scores)
        if metrics.get("finished") and reason:
            self.status, self._stop_reason = "finished", metrics.get("stop_reason", reason)
            console.say_already_finished(self.folder, reason)
            return
        if metrics.get("finished"):
            say(f"The finished policy will be kept as {self._checkpointer.keep_finished(self.folder)}")
            metrics["finished"] = False
        old_total = checkpoint["config"]["total_timesteps"] // self.args.batch_size * self.args.batch_size
        if old_total != self.final_step:
            console.say_new_total(self.global_step, old_total, self.final_step)

    def _open_files(self, stack: ExitStack) -> None:
        config, run_id = self._checkpointer.config, self._checkpointer.identity["run_id"]
        try:
            self._write_summary()
            write_json(self.folder / "config.json", config)
            self._keep_script()
            self.logger = Logger(self.folder, self.global_step, self.args, config, run_id)
        except (OSError, RunError) as error:
            self.status = "failed"
            with suppress(OSError):
                self._write_summary()
            raise disk_error(error, self.folder) if isinstance(error, OSError) else error from None
        stack.callback(self._close_logger)
        reason = why_there(self.state["agent"], self._own_args, self.envs.device)
        console.say_start(self.args, self.folder, f"{self._device} ({reason})")
        if self._about_the_team:
            say(self._about_the_team)
        self._bar = stack.enter_context(closing(ProgressBar(self.final_step)))

    def _keep_script(self) -> None:
        copy = self.folder / self.script.name
        if copy.exists() and copy.read_bytes() != self.script.read_bytes():
            copy = copy.with_suffix(f".from-step-{self.global_step}.py")
            warn(f"{self.script.name} has changed since this run began. The new code is kept as {copy.name}.")
        write_bytes(copy, self.script.read_bytes())

    # What the training loop uses

    @property
    def env_seeds(self) -> list[int]:
        """One seed for each environment. A resumed run gets new ones, so that it does not replay its first episodes."""
        return list(ranks.own(env_seeds(self.args.seed, self.args.num_envs, step=self.global_step)))

    @property
    def iterations(self) -> range:
        """The updates still to be made, counted from 0."""
        return range(
            self.global_step // self.args.batch_size, 0 if self._already_finished else self.args.num_iterations
        )

    def name_additions(self, **applies: object) -> None:
        """Print the additions and variants that are on. Give `flag=False` for one that cannot act in this run."""
        if not self._already_finished:
            console.say_additions(self.args, applies)

    def end_iteration(self, metrics: Mapping[str, Any]) -> None:
        """Log an update's metrics under their TensorBoard tags, then stop, evaluate and save as it is time to."""
        scores, values = self._scores, {tag: float(value) for tag, value in metrics.items()}
        self._check_finite(values)
        values, episodes = self._team.pool(values)
        self._make_up_evaluation()
        if groups := getattr(self.state.get("optimizer"), "param_groups", None):
            values.setdefault("charts/learning_rate", float(groups[0]["lr"]))
        with self._signals.hold():
            self._log_episodes(episodes)
            self.global_step += self.args.batch_size
            scores.read_clocks()
            values["charts/SPS"] = self.global_step / scores.metrics["train_seconds"]
            self.logger.scalars(values, self.global_step)
            self.logger.flush()
            self._checkpointer.take_snapshot(self.global_step)
        self._bar.show(
            self.global_step, scores.metrics["train_return"], values["charts/SPS"], scores.metrics["success_rate"]
        )
        self._alerts.check(self.global_step, values, scores.episodes)
        if scores.episodes:
            self._tally.warn_of_unseen_keys()
        rule = stopping.rule_that_holds(self.args, scores)
        reason = self._team.reason_to_stop(self.callback, stopping.for_callback(self.global_step, scores, values), rule)
        if self.global_step == self.final_step:
            return
        if reason:
            self._stop_reason = reason
            raise stopping.Stop
        self._do_what_is_due()
        self._tally.restart()

    def _check_finite(self, values: dict[str, float]) -> None:
        # Explained variance is NaN by definition when all returns are equal.
        bad = [tag for tag, value in values.items() if not math.isfinite(value) and "explained_variance" not in tag]
        if not bad and not torch.nn.utils.get_total_norm(self.state["agent"].parameters()).isfinite():
            bad = ["the weights"]
        if bad:
            raise RunError(
                f"the loss became NaN or infinite after step {self.global_step:,} (in {', '.join(bad)}). "
                "Lower --learning-rate, and check the scale of the observations and rewards."
            )

    def _log_episodes(self, episodes: list[Episode]) -> None:
        self._scores.add_episodes(episodes)
        for episode in episodes:
            values = {"charts/episodic_return": episode.total_reward, "charts/episodic_length": episode.length}
            if self._scores.reports_success:
                values["charts/success_rate"] = episode.success or 0.0
            self.logger.scalars(values, self.global_step + episode.step)

    def _is_due(self, interval: int | None) -> bool:
        return bool(interval and self.global_step // interval > (self.global_step - self.args.batch_size) // interval)

    def _make_up_evaluation(self) -> None:
        """One that a signal cut short is made from the resumed checkpoint, before the next snapshot replaces it."""
        is_owed = self.global_step and self._is_due(self.args.eval_interval) and self.args.eval_episodes
        if is_owed and self._scores.metrics.get("eval_step") != self.global_step:
            say(f"step {self.global_step:,}: evaluation return {self._evaluate()}")

    def _do_what_is_due(self) -> None:
        args, snapshot = self.args, self._checkpointer.snapshot
        if self._is_due(args.eval_interval) and args.eval_episodes:
            say(f"step {self.global_step:,}: evaluation return {self._evaluate()}")
        if self._is_due(self._watchers.picture_interval):
            self._watchers.draw_pictures(snapshot, self.logger)
        if args.capture_video and self._is_due(math.ceil(self.final_step / args.video_clips)):
            self._watchers.record_video(snapshot, self.folder, self.logger)
        is_overdue = time.monotonic() - self._checkpointer.saved_at > CHECKPOINT_SECONDS
        if self._is_due(args.checkpoint_interval) or (args.checkpoint_interval is None and is_overdue):
            with self._signals.hold():
                self._save()

    def _evaluate(self) -> Evaluation:
        result = self._watchers.evaluate(self._checkpointer.snapshot)
        with self._signals.hold():
            rate = {} if result.success_rate is None else {"eval/success_rate": result.success_rate}
            self.logger.scalars({"eval/mean_return": result.mean} | rate, self.global_step)
            self._scores.add_evaluation(result, self.global_step)
            keep_if_best(self._checkpointer.snapshot, self.folder)
        return result

    # The checkpoint and the summary

    @property
    def _device(self) -> torch.device:
        return next(self.state["agent"].parameters()).device

    @property
    def summary(self) -> Summary:
        identity = self._checkpointer.identity
        return {
            "status": self.status,
            "stop_reason": self._stop_reason if self.status == "finished" else None,
            **self._scores.summary(self.global_step),
            "run_dir": str(self.folder),
            "device": str(self._device),
            "num_threads": thread_count(self._own_args),
            "num_processes": self._team.size,
            **{name: identity[name] for name in ("job_id", "git_commit", "script_sha256", "versions")},
        }

    def _write_summary(self) -> None:
        write_json(self.folder / "summary.json", self.summary)

    def _save(self) -> None:
        with self._checkpointer.lock:
            self.logger.flush(to_disk=True)
            self._checkpointer.save(self.folder)
            self._write_summary()

    def _save_if_possible(self) -> None:
        try:
            self._save()
        except OSError as problem:
            warn(f"No new checkpoint could be written: {problem.strerror}.")

    # Ending

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        with self._stack:
            if error is not None and not isinstance(error, stopping.Stop):
                self._stop(error)
                return False
            try:
                self._finish()
            except BaseException as late_error:
                self._stop(late_error)
                raise
        if self.args.upload_model:
            say(f"Uploaded to {hub.upload(self.folder, self.args)}")
        self._team.finish(self.summary)
        return True

    def _close_logger(self) -> None:
        self._signals.held = False  # all is saved, and W&B may keep us waiting
        self.logger.close(self.summary)

    def _finish(self) -> None:
        args, snapshot = self.args, self._checkpointer.snapshot
        if self._already_finished:
            self._write_summary()  # a kill may have come between the last checkpoint and its summary
        else:
            self._bar.close()
            self._tally.warn_of_unseen_keys()
            with self._signals.hold():
                self._save()
            if self._watchers.picture_interval:
                self._watchers.draw_pictures(snapshot, self.logger)
            if args.capture_video:
                self._watchers.record_video(snapshot, self.folder, self.logger)
            if args.eval_episodes:
                say(f"Saved. Evaluating over {args.eval_episodes} episodes.")
            evaluation = self._evaluate() if args.eval_episodes else None
            self._signals.held = True
            self._watchdog.close()
            self.logger.final_returns(evaluation.returns if evaluation else [], self.global_step)
            self.status = "finished"
            self._scores.read_clocks(is_training=False)
            self._scores.metrics |= {"finished": True, "stop_reason": self._stop_reason}
            self._save()
            console.say_end(args, self.script, self.summary, len(self._scores.returns), evaluation)
        if args.save_model:
            checkpoints.save(snapshot["agent"], self.folder / file_name(f"{args.exp_name}.cleanrl_model"))

    def _stop(self, error: BaseException) -> None:
        self._signals.held = True
        error = self._team.leave(error)
        if not self._already_finished:
            self._watchdog.close()
            self._give_up("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                raise disk_error(error, self.folder) from None

    def _give_up(self, status: str = "interrupted") -> None:
        """Save the last good update, and say how to go on from it."""
        self._bar.close()
        self.status, self._scores.metrics["finished"] = status, False
        if self.global_step or status == "interrupted":
            self._save_if_possible()
        with suppress(OSError):
            self._write_summary()
        if (step := self._checkpointer.saved_step) is not None:
            command = console.resume_command(self.args, self.script, self.folder)
            warn(f"Run {status}. The checkpoint is at step {step:,}. To go on:\n  {command}")
