"""The search: ask Optuna for trials, run them side by side, and prune the poor ones while they train."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

import optuna
from optuna.trial import FrozenTrial, TrialState

from cleanrl_utils.base.errors import RunError, UsageError, warn
from cleanrl_utils.base.progress import say
from cleanrl_utils.sweep.history import is_done
from cleanrl_utils.sweep.job import Job
from cleanrl_utils.tuning.objective import RUNGS, Objective, Reading
from cleanrl_utils.tuning.runner import POLL_SECONDS, Runner, failure, was_refused
from cleanrl_utils.tuning.script import Flags

HOPELESS = 5  # failed trials, with none that got a score, after which the fault is taken not to be theirs
FEWEST_COMPLETE = 5  # trials, before any is pruned
FIRST_PRUNED_STEP = 4


class LatestBelowMedian(optuna.pruners.BasePruner):
    """Optuna's `MedianPruner` reads a trial's best value so far, and so keeps one that peaked and collapsed."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step or 0
        complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        others = [other.intermediate_values[step] for other in complete if step in other.intermediate_values]
        if len(complete) < FEWEST_COMPLETE or step < FIRST_PRUNED_STEP or not others:
            return False
        lead = trial.intermediate_values[step] - median(others)
        return not (lead >= 0 if study.direction.name == "MAXIMIZE" else lead <= 0)


@dataclass
class OpenTrial:
    trial: optuna.Trial
    flags: Flags
    jobs: list[Job]
    waiting: list[Job]  # not submitted yet
    scores: list[float] = field(default_factory=list)  # of the first jobs, which have finished
    reported: int = 0  # the last step that Optuna has been told of
    next_reading: float = 0.0


def has_score(study: optuna.Study) -> bool:
    return bool(study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED)))


@dataclass
class Search:
    study: optuna.Study
    storage: optuna.storages.BaseStorage
    runner: Runner
    objective: Objective
    flags_for: Callable[[optuna.Trial], Flags]
    seeds: Sequence[int]
    on_end: Callable[[FrozenTrial], None]
    owner: str  # tells this tuner's trials from those of others that share the storage

    def run(self, num_trials: int) -> None:
        """Until the study has that many trials. Those that a killed search left open go on from their checkpoints."""
        self._open: list[OpenTrial] = []
        running = self.study.get_trials(states=(TrialState.RUNNING,))
        self._left_open = [trial for trial in running if trial.user_attrs.get("owner", self.owner) == self.owner]
        self._failed: list[Job] = []
        self._warned_of_staleness = False
        trials = self.study.trials
        # If all failed, the cause may have been mended since, so they do not use up the budget.
        ended = sum(trial.state.is_finished() for trial in trials)
        self._budget = num_trials + (0 if has_score(self.study) else ended)
        if trials:
            others = len(running) - len(self._left_open)
            elsewhere = f" {others} more are open in a tuner with another folder, and are left to it." * bool(others)
            say(f"Going on: {ended} trials have ended, and {len(self._left_open)} were under way.{elsewhere}")
        while self._open or self._has_more():
            active = self.runner.active()
            for each in list(self._open):
                self._follow(each, active)
            if len(self._failed) >= HOPELESS and not has_score(self.study):
                break
            self._fill(active)
            time.sleep(POLL_SECONDS)
        if self._failed and not has_score(self.study):
            job = self._failed[-1]
            kind = UsageError if all(map(was_refused, self._failed)) else RunError
            raise kind(f"all {len(self._failed)} trials failed. The last: {failure(job)}\nIts log: {job.path('.log')}")

    def _has_more(self) -> bool:
        begun = sum(trial.state != TrialState.WAITING for trial in self.study.get_trials(deepcopy=False))
        return bool(self._left_open) or begun < self._budget

    def _fill(self, active: set[Job]) -> None:
        """A trial runs one job at a time, so that pruning saves the rest. Spare workers take more of them."""
        while len(active) < self.runner.workers:
            waiting = [each for each in self._open if each.waiting]
            idle = [each for each in waiting if active.isdisjoint(each.jobs)]
            if not idle and self._has_more():
                self._open.append(self._next_trial())
            elif waiting:
                job = (idle or waiting)[0].waiting.pop(0)
                self.runner.submit([job])
                active.add(job)
            else:
                return

    def _next_trial(self) -> OpenTrial:
        if self._left_open:
            study_id = self.storage.get_study_id_from_name(self.study.study_name)
            number = self._left_open.pop(0).number
            trial = optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
        else:
            trial = self.study.ask()
            trial.set_user_attr("owner", self.owner)
        flags = self.flags_for(trial)  # a trial that has its values is given the same again
        trial.set_user_attr("flags", flags)
        jobs = self.runner.jobs(flags, f"trial-{trial.number}", self.seeds, "trials")
        say(f"Trial {trial.number}: " + " ".join(f"{name}={value}" for name, value in flags.items()))
        reported = self.study.get_trials(deepcopy=False)[trial.number].last_step or 0
        return OpenTrial(trial, flags, jobs, [job for job in jobs if not is_done(job)], reported=reported)

    def _follow(self, each: OpenTrial, active: set[Job]) -> None:
        """Jobs are reported in order, so that a step means the same in every trial, however they were scheduled."""
        for job in each.jobs[len(each.scores) :]:
            if job in each.waiting or (job in active and time.monotonic() < each.next_reading):
                return
            if job not in active and job.state()["status"] != "finished":
                return self._fail(each, job, failure(job))
            started = time.monotonic()
            reading = self.objective.read(job)
            each.next_reading = started + 30 * (time.monotonic() - started)  # long runs' files are slow to read
            if job not in active and not math.isfinite(reading.score):
                if not has_score(self.study):
                    self.objective.check_logged(job)
                return self._fail(each, job, f"its {self.objective.metric} is {reading.score}")
            if self._should_prune(each, reading, ended=job not in active):
                done = each.reported / (RUNGS * len(each.jobs))
                return self._end(each, TrialState.PRUNED, f"was pruned after {done:.0%} of its steps")
            if job in active:
                return
            each.scores.append(reading.score)
            if reading.stale and not self._warned_of_staleness:
                self._warned_of_staleness = True
                warn(
                    f"The score of {job.name} is stale: its last episodes are from earlier in the run, which ranks a "
                    "fast learner low. The metric eval/episodic_return has no such fault."
                )
        value = self.objective.value(each.jobs, each.scores)
        each.trial.set_user_attr("scores", {job.name: score for job, score in zip(each.jobs, each.scores)})
        self._end(each, TrialState.COMPLETE, f"scored {value:.5g}", value)

    def _should_prune(self, each: OpenTrial, reading: Reading, ended: bool) -> bool:
        rungs = dict(enumerate(reading.rungs, 1)) | ({RUNGS: reading.score} if ended else {})
        for rung, score in rungs.items():
            step = RUNGS * len(each.scores) + rung
            if step > each.reported and score is not None:
                each.reported = step
                each.trial.report(self.objective.value(each.jobs, [*each.scores, score]), step)
                if step < RUNGS * len(each.jobs) and each.trial.should_prune():
                    return True
        return False

    def _fail(self, each: OpenTrial, job: Job, reason: str) -> None:
        is_its_own_fault = any(f"--{name}" in reason for name in each.flags)
        if was_refused(job) and not is_its_own_fault and not has_score(self.study):
            raise UsageError(f"{self.runner.script.path} refused to run, with {reason}")
        self._failed.append(job)
        each.trial.set_user_attr("failure", f"{job.name}: {reason}")
        self._end(each, TrialState.FAIL, f"failed on {job.env_id} seed {job.seed}, with {reason}")

    def _end(self, each: OpenTrial, state: TrialState, outcome: str, value: float | None = None) -> None:
        self.runner.pool.cancel(each.jobs)
        self._open.remove(each)
        try:
            self.study.tell(each.trial, value, state)
        except RuntimeError as error:  # how a grid's sampler says, outside `optimize`, that it has no more
            if "Study.stop" not in str(error):
                raise
            self._budget = 0
        if state == TrialState.COMPLETE:
            outcome += f"; the best is trial {self.study.best_trial.number}, with {self.study.best_value:.5g}"
        say(f"Trial {each.trial.number} {outcome}")
        self.on_end(self.study.get_trials(deepcopy=False)[each.trial.number])
