"""`Run` is all that goes on around a training loop. It says when; the modules beside it say how."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

import torch

from cleanrl_utils.base.errors import DISK_ERRORS, RunError, disk_error, warn
from cleanrl_utils.base.files import file_name, write_json
from cleanrl_utils.base.jobs import refuse_torchrun
from cleanrl_utils.base.progress import ProgressBar, say
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.base.sources import SCRIPTS
from cleanrl_utils.hardware import ranks
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.devices import why_there
from cleanrl_utils.policy import hub
from cleanrl_utils.run import console, stopping
from cleanrl_utils.run.alerts import Alerts
from cleanrl_utils.run.checkpointer import Checkpointer
from cleanrl_utils.run.logger import Logger, check_wandb
from cleanrl_utils.run.member import Follower, Member
from cleanrl_utils.run.saving import Saver
from cleanrl_utils.run.schedule import Schedule
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.run.team import Report
from cleanrl_utils.run.watchdog import Watchdog
from cleanrl_utils.run.watchers import Watchers
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store import run_folder

PROVENANCE = ("job_id", "git_commit", "script_sha256", "code_sha256", "env_sha256", "versions")

Summary = dict[str, Any]


class Run(Member):
    """A context manager around the training loop, which calls `end_iteration` after each update.

    `state` names all that has a `state_dict`, the "agent" among them. It is restored on a resume, and copied after
    every good update. That copy is what gets saved, so the loop can be stopped at any line.

    Under torchrun this is the first process's. It counts the whole run's steps, and the others get a `Follower`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if ranks.is_first() else Follower(*args, **kwargs)

    # Starting

    def __enter__(self) -> Self:
        args = self.args
        self.status, self._stop_reason = "running", stopping.ALL_STEPS
        self._signals = StopSignals()
        with ExitStack() as stack:
            self._prepare(stack)
            self._signals.held = True
            stack.enter_context(self._signals)
            self.folder = run_folder.open_folder(args)
            stack.callback(run_folder.lock_folder(self.folder).release)
            self._saver = Saver(self.folder, self._checkpointer, lambda: self.summary)
            if args.resume:
                self._restore()
            self._checkpointer.identity["run_name"] = self.folder.resolve().name
            self._checkpointer.take_snapshot(self.global_step)
            if not self._already_finished:
                self._open_files(stack)
                self._watchdog = stack.enter_context(ExitStack())
                self._watchdog.enter_context(Watchdog(self.envs, self._saver.save_if_possible, self._give_up))
            self._stack = stack.pop_all()
        self._scores.start_clocks(self.envs.created_at)
        try:
            self._signals.held = False
            self._team.share_state()
            self._team.from_first([str(self.folder), self.global_step, self._already_finished])
            if not self._already_finished and self.global_step < self.final_step:
                self._schedule.evaluate_if_owed(self._checkpointer.snapshot)  # one that a signal cut short
            self._begin_iteration()
        except BaseException as error:
            with self._stack:
                self._stop(error)
            raise
        return self

    def _prepare(self, stack: ExitStack) -> None:
        """All that may be refused comes before there is a folder."""
        args = self.args
        if ranks.share is None:
            refuse_torchrun(self.script.name)
        self._scores = Scores(args.num_envs)
        self._checkpointer = Checkpointer(args, self.script, self.envs, self.state, self._scores)
        self._alerts = Alerts(self._checkpointer.config)
        self._watchers = Watchers(args, self.make_env, self.load_policy)
        if args.track:
            check_wandb(args)
        if args.upload_model:
            hub.check_login()
        with own_random_streams(args.seed):
            self.envs.check_same_task(lambda: self.make_env(args))
        if args.init_from and not args.resume:
            self._checkpointer.start_from(args.init_from)
        self._watch_envs()
        self._watchers.prepare(stack, self.envs)
        self._about_the_team = self._team.meet()

    def _restore(self) -> None:
        checkpoint, metrics = self._checkpointer.restore(self.folder), self._scores.metrics
        self.global_step = checkpoint["global_step"]
        at_the_end = self.global_step == self.final_step
        reason = stopping.ALL_STEPS if at_the_end else stopping.rule_that_holds(self.args, self._scores)
        if metrics["finished"] and reason:
            self.status, self._stop_reason = "finished", metrics.get("stop_reason", reason)
            self._already_finished = True
            console.say_already_finished(self.folder, reason)
            return
        self._checkpointer.go_on_from(checkpoint, self.folder)
        if metrics["finished"]:
            say(f"The finished policy will be kept as {self._checkpointer.keep_finished(self.folder)}")
            metrics["finished"] = False
        old_total = checkpoint["config"]["total_timesteps"] // self.args.batch_size * self.args.batch_size
        if old_total != self.final_step:
            console.say_new_total(self.global_step, old_total, self.final_step)

    def _open_files(self, stack: ExitStack) -> None:
        args, config, run_id = self.args, self._checkpointer.config, self._checkpointer.identity["run_id"]
        unused = [] if console.variants_on(args) else [SCRIPTS / "variants.py"]
        try:
            self._saver.write_summary()
            write_json(self.folder / "config.json", config)
            self._saver.keep_code([file for file in self._checkpointer.code if file not in unused], self.global_step)
            self.logger = self._saver.logger = Logger(self.folder, self.global_step, args, config, run_id)
        except (OSError, RunError) as error:
            self.status = "failed"
            self._saver.write_last_summary()
            raise disk_error(error, self.folder) if isinstance(error, OSError) else error from None
        stack.callback(self._close_logger)
        self._saver.reserve_room(self.state["agent"])
        self._schedule = Schedule(args, self.folder, self._watchers, self._scores, self.logger, self._signals)
        reason = why_there(self.state["agent"], self._own_args, self.envs.device)
        console.say_start(args, self.folder, f"{self._device} ({reason})")
        if self._about_the_team:
            say(self._about_the_team)
        self._bar = stack.enter_context(closing(ProgressBar(self.final_step)))

    # What the training loop uses

    def name_additions(self, **applies: object) -> None:
        """Print the additions and variants that are on. Give `flag=False` for one that cannot act in this run."""
        if not self._already_finished:
            console.say_additions(self.args, applies)

    def end_iteration(self, metrics: Mapping[str, Any]) -> None:
        """Log an update's metrics under their TensorBoard tags, then stop, evaluate and save as it is time to."""
        scores, values = self._scores, {tag: float(value) for tag, value in metrics.items()}
        self._outliers.look()
        self._check_finite(values)
        report = self._team.pool(values)
        with self._signals.hold():
            values = self._record(report)
        train_return, success_rate = scores.metrics["train_return"], scores.metrics["success_rate"]
        self._bar.show(self.global_step, train_return, values["charts/SPS"], success_rate)
        self._alerts.check(self.global_step, values, scores.metrics["episodes"])
        if scores.metrics["episodes"]:
            self._tally.warn_of_unseen_keys()
        for_callback = stopping.for_callback(self.global_step, scores, values)
        rule = stopping.rule_that_holds(self.args, scores)
        self._team.from_first([for_callback, rule])
        reason = "callback" if self._team.asks_to_stop(self.callback, for_callback) else rule
        if self.global_step == self.final_step:
            return
        if reason:
            self._stop_reason = reason
            raise stopping.Stop
        self._schedule.watch_if_due(self._checkpointer.snapshot)
        if self._schedule.save_is_due(self._checkpointer.snapshot, self._checkpointer.saved_at):
            with self._signals.hold():
                self._saver.save()
        self._begin_iteration()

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

    def _record(self, report: Report) -> dict[str, float]:
        """Count an update, copy its state and log it. Returns all that was logged at its step."""
        scores, values = self._scores, report.values
        steps = range(self.global_step, self.global_step + self.args.batch_size)
        self.global_step = steps.stop
        scores.add_episodes(report.episodes, steps, report.oldest_age)
        scores.read_clocks()
        self._checkpointer.take_snapshot(self.global_step)
        if groups := getattr(self.state.get("optimizer"), "param_groups", None):
            values.setdefault("charts/learning_rate", float(groups[0]["lr"]))
        if scores.returns:
            values["charts/train_return"] = scores.metrics["train_return"]
        values["charts/SPS"] = self.global_step / scores.metrics["train_seconds"]
        self.logger.episodes(report.episodes, steps.start, scores.reports_success)
        self.logger.scalars(values, self.global_step)
        self.logger.flush()
        return values

    @property
    def _device(self) -> torch.device:
        return next(self.state["agent"].parameters()).device

    @property
    def summary(self) -> Summary:
        return {
            "status": self.status,
            "stop_reason": self._stop_reason if self.status == "finished" else None,
            **self._scores.summary(self.global_step),
            "run_dir": str(self.folder),
            "resume_command": console.resume_command(self.args, self.script, self.folder),
            "device": str(self._device),
            "num_threads": thread_count(self._own_args),
            "num_processes": self._team.size,
            **{name: self._checkpointer.identity[name] for name in PROVENANCE},
        }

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
        with suppress(RunError):  # the run is finished and saved, whoever has left since
            self._team.from_first(self.summary)
        return True

    def _close_logger(self) -> None:
        self._signals.held = False  # all is saved, and W&B may keep us waiting
        self.logger.close(self.summary)

    def _finish(self) -> None:
        args, snapshot = self.args, self._checkpointer.snapshot
        if self._already_finished:
            self._saver.write_summary()  # a kill may have come between the last checkpoint and its summary
        else:
            self._bar.close()
            self._tally.warn_of_unseen_keys()
            with self._signals.hold():
                self._saver.release_room()
                self._saver.save()
            evaluation = self._schedule.watch_at_the_end(snapshot)
            self._signals.held = True
            self._watchdog.close()
            self.logger.final_returns(evaluation.returns if evaluation else [], self.global_step)
            self.status = "finished"
            self._scores.read_clocks(is_training=False)
            self._scores.metrics |= {"finished": True, "stop_reason": self._stop_reason}
            self._saver.save()
            console.say_end(args, self.script, self.summary, self._scores, evaluation)
        if args.save_model:
            checkpoints.save(snapshot["agent"], self.folder / file_name(f"{args.exp_name}.cleanrl_model"))

    def _stop(self, error: BaseException) -> None:
        self._signals.held = True
        if not self._already_finished:
            self._watchdog.close()
            self._give_up("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                raise disk_error(error, self.folder) from None

    def _give_up(self, status: str = "interrupted") -> None:
        """Save the last good update, and say how to go on from it."""
        self._bar.close()
        self.status, self._scores.metrics["finished"] = status, False
        self._saver.release_room()
        if self.global_step or status == "interrupted":
            self._saver.save_if_possible()
        self._saver.write_last_summary()
        if (step := self._checkpointer.saved_step) is not None:
            warn(f"Run {status}. The checkpoint is at step {step:,}. To go on:\n  {self.summary['resume_command']}")
