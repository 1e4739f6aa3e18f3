"""`Tuner`: a study from its start, or from where a killed one stopped, to its verdict."""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cleanrl_utils.base.errors import RunError, UsageError, first_line, import_extra
from cleanrl_utils.base.files import file_name, read_json, write_bytes
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.sources import digest, script_files
from cleanrl_utils.results.targets import checked_range
from cleanrl_utils.store.run_folder import lock_folder
from cleanrl_utils.sweep.resources import job_resources
from cleanrl_utils.sweep.slurm import check_slurm
from cleanrl_utils.sweep.traces import edited
from cleanrl_utils.tuning.objective import AGGREGATIONS, Objective
from cleanrl_utils.tuning.runner import START_ANEW, Runner, failure, was_refused
from cleanrl_utils.tuning.script import Flags, Script, hyphenated

if TYPE_CHECKING:
    import optuna

# How Optuna says that a parameter was drawn from something else before.
OTHER_SPACE = ("does not support dynamic value space", "Cannot set different")


def _at_least(lowest: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < lowest:
            raise UsageError(f"{name} must be a whole number, {lowest} or more, not {value!r}.")


def _as_stored(value: Any) -> Any:
    """As it comes back from the study's database. NumPy's numbers become Python's."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


@dataclass(eq=False)
class Tuner:
    """Search for the flags that give a script its best score. The positional arguments are CleanRL's.

    A run scores the mean of its last values of `metric`, scaled so that its environment's `target_scores` are 0 and 1.
    A trial scores the mean over seeds of the environments' aggregate. `params_fn` gives a trial's flags.
    """

    script: str | Path | Script
    metric: str
    target_scores: Mapping[str, Sequence[float] | None]
    params_fn: "Callable[[optuna.Trial], Mapping[str, Any]]"
    direction: str = "maximize"
    aggregation_type: str = "average"
    metric_last_n_average_window: int = 50
    sampler: "optuna.samplers.BaseSampler | None" = None
    pruner: "optuna.pruners.BasePruner | None" = None
    storage: "str | optuna.storages.BaseStorage | None" = "sqlite:///cleanrl_hpopt.db"
    study_name: str = ""
    wandb_kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    flags: Mapping[str, Any] | None = None  # given to every run, the defaults' too
    workers: int = 1
    slurm: Mapping[str, Any] | None = None  # any of partition, account, cpus, gpus, mem and time
    timeout: float | None = None
    start_seed: int = 101
    final_seeds: int = 5
    scale_by_defaults: bool = False  # in place of target scores: the range that a run of the defaults covers
    studies_dir: str = "studies"
    space: Any = None  # describes what `params_fn` draws from, so that a study refuses to go on with another

    def __post_init__(self) -> None:
        self._optuna = import_extra("optuna", "tune")
        for name, allowed in {"direction": ("maximize", "minimize"), "aggregation_type": AGGREGATIONS}.items():
            if getattr(self, name) not in allowed:
                raise UsageError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}.")
        _at_least(1, metric_last_n_average_window=self.metric_last_n_average_window, workers=self.workers)
        _at_least(0, start_seed=self.start_seed, final_seeds=self.final_seeds)
        if not self.target_scores:
            raise UsageError('target_scores names no environment. Give one, as in {"Pendulum-v1": None}.')
        targets = {env: None if pair is None else checked_range(env, pair) for env, pair in self.target_scores.items()}
        if len(targets) > 1 and None in targets.values() and not self.scale_by_defaults:
            raise UsageError("with several environments, each needs target_scores. Or give scale_by_defaults=True.")
        self._script = self.script if isinstance(self.script, Script) else Script(self.script)
        self._fixed: Flags = _as_stored(hyphenated(self.flags or {}))
        self._resources = None if self.slurm is None else job_resources(**self.slurm)
        self.objective = Objective(self.metric, self.metric_last_n_average_window, self.aggregation_type, targets)
        self.study_name = self.study_name or f"tuner_{time.time_ns() // 1_000_000}"
        self.folder = study_folder(self.studies_dir, self.study_name)

    def tune(self, num_trials: int, num_seeds: int) -> "optuna.trial.FrozenTrial":
        """Go on until the study has `num_trials` trials, run the best against the defaults, and return the best."""
        from cleanrl_utils.tuning import search, verdict  # these import Optuna, which is an extra

        _at_least(1, num_trials=num_trials, num_seeds=num_seeds)
        seeds = range(self.start_seed, self.start_seed + num_seeds)
        first_fresh = 1 if self.final_seeds < self.start_seed else seeds.stop
        self._script.check(self._fixed)
        if self.workers > 1 and "exp-name" not in self._script.flags:
            raise UsageError(f"{self._script.path} needs --exp-name for several workers, to tell their runs apart.")
        if self._resources:
            check_slurm()
        env_ids = list(self.target_scores)
        runner = Runner(self._script, env_ids, self.folder, self.workers, self._fixed)
        with self._opened(seeds, runner.code) as (study, storage), runner.running(self._resources, self.timeout):
            say(f"Study {self.study_name}, in {self.folder}")
            objective = self._scaled(study, runner, seeds)

            def on_end(trial: "optuna.trial.FrozenTrial") -> None:
                verdict.write_trials(self.folder / "trials.csv", study)
                self._log_to_wandb(trial)

            trials = search.Search(study, storage, runner, objective, self._flags_for, seeds, on_end, self._owner())
            trials.run(num_trials)
            if not study.get_trials(states=(self._optuna.trial.TrialState.COMPLETE,)):
                raise RunError(f"no trial was completed: {self.folder / 'trials.csv'} says how each ended.")
            verdict.conclude(study, runner, objective, range(first_fresh, first_fresh + self.final_seeds))
            return study.best_trial

    def _flags_for(self, trial: "optuna.Trial") -> Flags:
        if self.sampler is None:  # seeded by the trial, so that no two tuners, and no restart, draw the same values
            trial.study.sampler = self._optuna.samplers.TPESampler(seed=trial.number, constant_liar=True)
        try:
            flags = self.params_fn(trial)
        except ValueError as error:
            if not any(words in str(error) for words in OTHER_SPACE):
                raise
            raise self._refusal("the search space") from None
        if not isinstance(flags, Mapping):
            raise UsageError(f"params_fn must return a dictionary of flags, not {flags!r}.")
        return _as_stored(hyphenated(flags))

    def _owner(self) -> str:
        """The folder's own name. One tuner at a time has the folder, so its open trials were left by one that died."""
        path = self.folder / "logs" / "owner"
        if not path.exists():
            write_bytes(path, uuid.uuid4().hex.encode())
        return path.read_text()

    def _refusal(self, changed: str) -> UsageError:
        return UsageError(f"the study {self.study_name} began with something else as {changed}. {START_ANEW}")

    def _open_storage(self) -> "optuna.storages.BaseStorage":
        with suppress(Exception):  # another tuner may be making the tables at this moment
            return self._optuna.storages.get_storage(self.storage)
        time.sleep(1)
        try:
            return self._optuna.storages.get_storage(self.storage)
        except Exception as error:  # SQLAlchemy's, or those of the database's driver
            problem = f"cannot open the storage ({first_line(error)})"
            raise UsageError(f"{problem}. It is a URL, as sqlite:///a.db.") from None

    @contextmanager
    def _opened(
        self, seeds: range, code: Iterable[str]
    ) -> Iterator[tuple["optuna.Study", "optuna.storages.BaseStorage"]]:
        from cleanrl_utils.tuning.search import LatestBelowMedian

        optuna = self._optuna
        try:
            (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make {self.folder}: {error.strerror}. Choose another --studies-dir.") from None
        lock = lock_folder(self.folder)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            storage = self._open_storage()
            pruner = self.pruner or LatestBelowMedian()
            options = {"study_name": self.study_name, "direction": self.direction, "load_if_exists": True}
            study = optuna.create_study(storage=storage, sampler=self.sampler, pruner=pruner, **options)
            if study.trials:
                study.sampler.reseed_rng()  # or a seeded one would draw its first trials again
            self._check_unchanged(study, seeds, code)
            yield study, storage
        finally:
            optuna.logging.set_verbosity(verbosity)
            lock.release()

    def _check_unchanged(self, study: "optuna.Study", seeds: range, code: Iterable[str]) -> None:
        """Trials that were scored in different ways cannot be ranked together."""
        scripts = script_files(self._script.path)
        others = {Path(name).resolve() for name in code}.difference(scripts)
        problem = {
            "the script's code": digest(scripts),
            "the code of the environments and wrappers": digest(others),
            "the fixed flags": self._fixed,
            "the search space": _as_stored(self.space),
            "the seeds": list(seeds),
            "the metric": [self.objective.metric, self.objective.window, self.objective.aggregation],
            "the environments or their target scores": _as_stored(self.objective.targets),
        }
        before = problem | study.user_attrs.get("problem", {})

        def counts(trial: "optuna.trial.FrozenTrial") -> bool:
            is_anothers = trial.state.name == "RUNNING" and trial.user_attrs.get("owner") != self._owner()
            return bool(trial.intermediate_values or trial.values or is_anothers)

        changed = [name for name in problem if before[name] != problem[name]]
        if changed and any(map(counts, study.trials)):
            raise self._refusal(" and ".join(changed))
        if study.direction.name.lower() != self.direction:
            raise self._refusal("its direction")
        # A finished job is not run again, and may be from a study of this name in another database.
        for state in map(read_json, (self.folder / "logs").glob("*.json")):
            if state.get("status") == "finished" and (names := edited(state.get("code", {}))):
                raise UsageError(f"{self.folder} holds runs of other code: {names[0]} has changed. {START_ANEW}")
        study.set_user_attr("problem", problem)

    def _scaled(self, study: "optuna.Study", runner: Runner, seeds: range) -> Objective:
        """With target scores for the environments that need them and have none."""
        targets = dict(self.objective.targets)
        if len(targets) > 1 and (unscaled := [env_id for env_id in targets if targets[env_id] is None]):
            spans = study.user_attrs.get("spans", {}) if study.trials else {}
            if spans.keys() != set(unscaled):
                say("Running the defaults once on each environment, to put their scores on one scale.")
                jobs = [job for job in runner.jobs({}, "scale", seeds[:1], "trials") if job.env_id in unscaled]
                runner.run_all(jobs)
                for job in jobs:
                    if job.state()["status"] != "finished":
                        kind = UsageError if was_refused(job) else RunError
                        raise kind(f"the defaults failed on {job.env_id}, with {failure(job)}")
                    self.objective.check_logged(job)
                spans = {job.env_id: self.objective.span(job) for job in jobs}
                study.set_user_attr("spans", spans)
            targets |= {env_id: (low, high) for env_id, (low, high) in spans.items()}
            say("Scaled to 0 and 1: " + ", ".join("{}={:.5g},{:.5g}".format(env, *spans[env]) for env in spans))
        return replace(self.objective, targets=targets)

    def _log_to_wandb(self, trial: "optuna.trial.FrozenTrial") -> None:
        if self.wandb_kwargs:
            import wandb

            names: dict[str, Any] = {"name": f"{self.study_name}_{trial.number}", "group": self.study_name}
            with wandb.init(**names | dict(self.wandb_kwargs), config=trial.user_attrs["flags"]) as run:
                for step, value in trial.intermediate_values.items():
                    run.log({"aggregated_normalized_score": value}, step=step)
                run.summary["state"] = trial.state.name.lower()


def study_folder(studies_dir: str, name: str) -> Path:
    return Path(studies_dir).expanduser() / (file_name(name).strip(". ") or "_")
