"""`Run` is all that goes on around a training loop. It says when; the modules beside it say how."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from cleanrl_utils.base.errors import DISK_ERRORS, RunError, disk_error, warn
from cleanrl_utils.base.files import file_name, write_json, write_json_somehow
from cleanrl_utils.base.jobs import own_place
from cleanrl_utils.base.progress import ProgressBar, say
from cleanrl_utils.base.seeding import own_random_streams
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.base.sources import SCRIPTS
from cleanrl_utils.hardware import ranks
from cleanrl_utils.hardware.cores import thread_count
from cleanrl_utils.hardware.devices import why_there
from cleanrl_utils.policy import hub
from cleanrl_utils.run import console, env_state
from cleanrl_utils.run.alerts import Alerts
from cleanrl_utils.run.checkpointer import Checkpointer
from cleanrl_utils.run.logger import Logger, check_wandb
from cleanrl_utils.run.member import Member, Stop, Summary
from cleanrl_utils.run.schedule import Schedule
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.run.team import Report
from cleanrl_utils.run.watchdog import watchdog
from cleanrl_utils.run.watchers import Watchers
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store import run_folder

PROVENANCE = ("job_id", "git_commit", "script_sha256", "code_sha256", "env_sha256", "versions")


class Run(Member):
    """A context manager around the training loop, which calls `end_iteration` after each update.

    `state` names all that has a `state_dict`, the "agent" among them. It is restored on a resume, and copied after
    every good update. That copy is what gets saved, so the loop can be stopped at any line.

    Under torchrun this is the first process's. It counts the whole run's steps, and the others get a plain `Member`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if ranks.is_first() else Member(*args, **kwargs)

    def _around_the_loop(self) -> Iterator[None]:
        args = self.args
        self.status, self._signals = "running", StopSignals()
        with ExitStack() as stack:
            self._prepare(stack)
            self._signals.held = True
            stack.enter_context(self._signals)
            self.folder = self._checkpointer.folder = run_folder.open_folder(args)
            stack.callback(run_folder.lock_folder(self.folder).release)
            if args.resume:
                self._restore()
            self._checkpointer.take_snapshot(self.global_step, self._env_states)
            if self._already_finished:
                self._start()
                self._begin_iteration()
                yield
                self._write_summary()  # a kill may have come between the last checkpoint and its summary
            else:
                self._open_files(stack)
                yield from self._train()
            if args.save_model:
                name = file_name(f"{args.exp_name}.cleanrl_model")
                checkpoints.save(self._checkpointer.snapshot["agent"], self.folder / name)
        if args.upload_model:
            say(f"Uploaded to {hub.upload(self.folder, args)}")
        with suppress(RunError):  # the run is finished and saved, whoever has left since
            ranks.from_first(self.summary)

    def _prepare(self, stack: ExitStack) -> None:
        """All that may be refused comes before there is a folder."""
        args = self.args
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
        self._watchers.prepare(stack, self.envs)
        self._meet()

    def _restore(self) -> None:
        checkpoint, metrics = self._checkpointer.restore(), self._scores.metrics
        self.global_step = checkpoint["global_step"]
        self._env_states = checkpoint["env_states"] or self._env_states
        env_state.restore(self.envs, checkpoint["env_states"])
        reason = "total_timesteps" if self.global_step == self.final_step else self._scores.rule_that_holds(self.args)
        if metrics["finished"] and reason:
            self.status, self._stop_reason = "finished", metrics.get("stop_reason", reason)
            self._already_finished = True
            console.say_already_finished(self.folder, reason)
            return
        self._checkpointer.go_on_from(checkpoint)
        old_total = checkpoint["config"]["total_timesteps"] // self.args.batch_size * self.args.batch_size
        if old_total != self.final_step:
            console.say_new_total(self.global_step, old_total, self.final_step)

    def _open_files(self, stack: ExitStack) -> None:
        args, config, run_id = self.args, self._checkpointer.config, self._checkpointer.identity["run_id"]
        unused = [] if console.variants_on(args) else [SCRIPTS / "variants.py"]
        code = [file for file in self._checkpointer.code if file not in unused]
        try:
            self._write_summary()
            write_json(self.folder / "config.json", config)
            run_folder.keep_code(self.folder, code, self.global_step)
            self.logger = Logger(self.folder, self.global_step, args, config, run_id)
        except (OSError, RunError) as error:
            self.status = "failed"
            write_json_somehow(self.folder / "summary.json", self.summary)
            raise disk_error(error, self.folder) if isinstance(error, OSError) else error from None
        stack.callback(self._close_logger)
        self._checkpointer.reserve_room()
        self._schedule = Schedule(args, self.folder, self._watchers, self._scores, self.logger, self._signals)
        reason = why_there(self.state["agent"], self._own_args, self.envs.device)
        console.say_start(args, self.folder, f"{self.summary['device']} ({reason})")
        if self._team:
            say(self._team.description)
        self._bar = stack.enter_context(closing(ProgressBar(self.final_step)))

    def _start(self) -> None:
        self._scores.start_clocks(self.envs.created_at)
        self._signals.held = False
        resumed = self._env_states if self.args.resume else None
        self._start_together([str(self.folder), self.global_step, self._already_finished, resumed])

    def _train(self) -> Iterator[None]:
        try:
            with watchdog(self.envs, self._save_if_possible, self._give_up):
                self._start()
                if self.global_step < self.final_step:
                    self._schedule.evaluate_if_owed(self._checkpointer.snapshot)  # one that a signal cut short
                with suppress(Stop):
                    self._begin_iteration()
                    yield
                self._bar.close()
                self._tally.warn_of_unseen_keys()
                with self._signals.hold():
                    self._checkpointer.release_room()
                    self._save()
                self.envs.retire()  # or evaluation's copies would come on top of training's
                evaluation = self._schedule.watch_at_the_end(self._checkpointer.snapshot)
                self._signals.held = True
            self.logger.final_returns(evaluation.returns if evaluation else [], self.global_step)
            self.status = "finished"
            self._scores.read_clocks(is_training=False)
            self._scores.metrics |= {"finished": True, "stop_reason": self._stop_reason}
            self._save()
        except BaseException as error:
            self._signals.held = True
            self._give_up("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                raise disk_error(error, self.folder) from None
            raise
        console.say_end(self.args, self.script, self.summary, self._scores, evaluation)

    def name_additions(self, **applies: object) -> None:
        """Print the additions and variants that are on. Give `flag=False` for one that cannot act in this run."""
        if not self._already_finished:
            console.say_additions(self.args, applies)

    def _record(self, report: Report) -> tuple[dict[str, Any], str | None]:
        scores, values = self._scores, self._tally.charts(report.tallies) | report.values
        steps = range(self.global_step, self.global_step + self.args.batch_size)
        with self._signals.hold():
            self.global_step = steps.stop
            scores.add_episodes(report.episodes, steps, report.oldest_age)
            scores.read_clocks()
            self._checkpointer.take_snapshot(self.global_step, self._env_states)
            if groups := getattr(self.state.get("optimizer"), "param_groups", None):
                values.setdefault("charts/learning_rate", float(groups[0]["lr"]))
            if scores.returns:
                values["charts/train_return"] = scores.metrics["train_return"]
            values["charts/SPS"] = self.global_step / scores.metrics["train_seconds"]
            self.logger.episodes(report.episodes, steps.start, scores.reports_success)
            self.logger.scalars(values, self.global_step)
            self.logger.flush()
        train_return, success_rate = scores.metrics["train_return"], scores.metrics["success_rate"]
        self._bar.show(self.global_step, train_return, values["charts/SPS"], success_rate)
        self._alerts.check(self.global_step, values, scores.metrics["episodes"])
        if scores.metrics["episodes"]:
            self._tally.warn_of_unseen_keys()
        headline = {"global_step": self.global_step, "train_return": math.nan if train_return is None else train_return}
        if success_rate is not None:
            headline["success_rate"] = success_rate
        return headline | values, scores.rule_that_holds(self.args)

    def _between_iterations(self) -> None:
        self._schedule.watch_if_due(self._checkpointer.snapshot)
        if self._schedule.save_is_due(self._checkpointer.snapshot, self._checkpointer.saved_at):
            with self._signals.hold():
                self._save()

    @property
    def summary(self) -> Summary:
        return {
            "status": self.status,
            "stop_reason": self._stop_reason if self.status == "finished" else None,
            **self._scores.summary(self.global_step),
            "run_dir": str(self.folder),
            "resume_command": console.resume_command(self.args, self.script, self.folder),
            "device": str(next(self.state["agent"].parameters()).device),
            "num_threads": thread_count(self._own_args),
            "num_processes": own_place().count,
            **{name: self._checkpointer.identity[name] for name in PROVENANCE},
        }

    def _write_summary(self) -> None:
        write_json(self.folder / "summary.json", self.summary)

    def _save(self) -> None:
        """The curve is to reach as far as the checkpoint does, but a failure there does not cost the weights."""
        with self._checkpointer.lock:
            try:
                self.logger.flush(to_disk=True)
            finally:
                self._checkpointer.save()
            self._write_summary()

    def _save_if_possible(self) -> None:
        try:
            self._save()
        except OSError as problem:
            if self._checkpointer.saved_step != self._checkpointer.snapshot["global_step"]:
                warn(f"No new checkpoint could be written: {problem.strerror}.")
            elif problem.filename is None:
                warn(f"The weights are saved, but not the end of the logs: {problem.strerror}.")

    def _give_up(self, status: str = "interrupted") -> None:
        """Save the last good update, and say how to go on from it."""
        self._bar.close()
        self.status, self._scores.metrics["finished"] = status, False
        self._checkpointer.release_room()
        if self.global_step or status == "interrupted":
            self._save_if_possible()
        write_json_somehow(self.folder / "summary.json", self.summary)  # or the status would stay at `running`
        if (step := self._checkpointer.saved_step) is not None:
            warn(f"Run {status}. The checkpoint is at step {step:,}. To go on:\n  {self.summary['resume_command']}")

    def _close_logger(self) -> None:
        self._signals.held = False  # all is saved, and W&B may keep us waiting
        self.logger.close(self.summary)
