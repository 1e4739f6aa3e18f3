"""Run the manual's experiments from a frozen copy of the code, and keep their results as CSV files.

python benchmark/study.py --names mujoco --afresh --workers 2

Without --afresh, results that are in benchmark/results are not run again, so a study can be finished on another
machine. `python benchmark/report.py` then rewrites the manual's tables.
"""

import re
import shlex
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from studies import STUDIES
from studies.frozen import PACKAGES, code_in, commit_of, freeze, importing_from
from studies.rows import BENCHMARK, RESULTS, Row, key_of, read_rows, write_rows

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.files import cache_folder
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results.local_runs import local_runs
from cleanrl_utils.results.records import RETURN, Curve, Record
from cleanrl_utils.store.events import event_files, read_events
from cleanrl_utils.sweep.history import is_done
from cleanrl_utils.sweep.job import Job, Settings
from cleanrl_utils.sweep.local import run_locally
from cleanrl_utils.sweep.view import report


@dataclass(kw_only=True)
class Args:
    """Run studies, and keep their results as CSV files."""

    names: tuple[str, ...]  # studies from benchmark/studies
    afresh: bool = False  # replace the stored results of our scripts, and in a timed study the peers' too
    workers: int = 1  # jobs at once, each on one core; 0 only collects what has been run
    num_seeds: int | None = None  # run only the first few seeds for now
    env_ids: tuple[str, ...] = ()  # run only these environments for now
    runs_dir: str = str(cache_folder() / "studies")  # folder of the frozen code and the run folders
    results_dir: str = str(RESULTS)  # folder of the CSV files


@dataclass(frozen=True)
class Version:
    """The code that is measured."""

    copy: Path
    commit: str
    runs: Path


def exp_name(name: str, label: str) -> str:
    return re.sub(r"\W+", "-", f"{name} {label}").lower()


def command_of(name: str, label: str, env_id: str) -> list[str]:
    study = STUDIES[name]
    steps = study.own_steps.get((label, env_id), study.steps)
    return [*shlex.split(study.arms[label]), "--total-timesteps", str(steps), "--exp-name", exp_name(name, label)]


def job_of(name: str, label: str, env_id: str, seed: int, version: Version) -> Job:
    command = (*importing_from(version.copy), *command_of(name, label, env_id), "--runs-dir", str(version.runs))
    return Job(command, env_id, seed, version.runs / ".benchmark", f"{name} {label}")


def stored_rows(name: str, path: Path, afresh: bool) -> list[Row]:
    """The rows of one of the study's files that still stand."""
    study = STUDIES[name]
    peers = [label for label, command in study.arms.items() if "cleanrl/" not in command and not study.timed]
    return [row for row in read_rows(path) if not afresh or row["label"] in peers]


def missing_jobs(name: str, args: Args, version: Version) -> list[Job]:
    """Seed by seed, so that a study that is stopped early is still even."""
    study = STUDIES[name]
    rows = stored_rows(name, Path(args.results_dir, f"{name}.csv"), args.afresh)
    done = {key_of(row) for row in rows if row["status"] == "finished"}
    return [
        job_of(name, label, env_id, seed, version)
        for seed in range(1, study.seeds + 1)[: args.num_seeds]
        for env_id in study.env_ids
        for label in study.arms
        if (label, env_id, seed) not in done and env_id in (args.env_ids or study.env_ids)
    ]


def launch_seconds(job: Job, folder: Path) -> float | None:
    """From the start of the process to the start of its curve's clock. A resumed run has no such time."""
    files, launched = event_files(folder), job.state().get("launched")
    return next(read_events(files[0]))[1].wall_time - launched if launched and len(files) == 1 else None


def score_row(name: str, label: str, run: Record, curve: Curve, version: Version) -> Row:
    job = job_of(name, label, run.env_id, int(run.seed), version)
    figures = {
        "train_return": curve.score,
        **{column: run.summary.get(column) for column in ("eval_return", "eval_success_rate", "wall_seconds", "sps")},
        "launch_seconds": launch_seconds(job, Path(run.name)),
    }
    return {
        "status": run.status,
        "steps": run.steps,
        **{column: None if value is None else f"{value:.6g}" for column, value in figures.items()},
        "commit": version.commit,
        "command": shlex.join([*command_of(name, label, run.env_id), "--env-id", run.env_id, "--seed", run.seed]),
    }


def curve_rows(curve: Curve) -> list[Row]:
    """Every second point, the last among them."""
    points = list(zip(curve.steps, curve.seconds, curve.values))[::-2][::-1]
    return [{"step": round(step), "seconds": f"{time:.1f}", "return": f"{value:.4g}"} for step, time, value in points]


def collect(name: str, args: Args, version: Version) -> None:
    """Add the study's runs to its files. A run that was stopped is kept with its status, until it is finished."""
    scores_path = Path(args.results_dir, f"{name}.csv")
    curves_path = Path(args.results_dir, f"{name}-curves.csv")
    scores = {key_of(row): row for row in stored_rows(name, scores_path, args.afresh)}
    curves = stored_rows(name, curves_path, args.afresh)
    labels = {exp_name(name, label): label for label in STUDIES[name].arms}
    added = False
    for run in local_runs(version.runs, []):
        if run.exp_name not in labels or run.status not in ("finished", "interrupted"):
            continue
        key = {"label": labels[run.exp_name], "env_id": run.env_id, "seed": run.seed}
        if scores.get(key_of(key), {}).get("status") != "finished" and (curve := run.read_curve(RETURN)):
            scores[key_of(key)] = key | score_row(name, key["label"], run, curve, version)
            curves = [row for row in curves if key_of(row) != key_of(key)]
            curves += [key | row for row in curve_rows(curve)]
            added = True
    if added:
        write_rows(scores_path, [scores[key] for key in sorted(scores)])
        write_rows(curves_path, sorted(curves, key=key_of))


def check(args: Args) -> None:
    if unknown := set(args.names) - set(STUDIES):
        raise UsageError(f"there is no study {', '.join(unknown)}. The studies are: {', '.join(STUDIES)}.")
    known = dict.fromkeys(env_id for name in args.names for env_id in STUDIES[name].env_ids)
    if unknown := set(args.env_ids) - set(known):
        raise UsageError(f"these studies do not have {', '.join(unknown)}. They have: {' '.join(known)}")


def main(args: Args) -> bool:
    check(args)
    store = Path(args.runs_dir).expanduser().absolute()
    copy = freeze(code_in(BENCHMARK.parent, (*PACKAGES, "benchmark")), store)
    version = Version(copy, commit_of(BENCHMARK.parent), store / copy.name)
    (version.runs / ".benchmark").mkdir(parents=True, exist_ok=True)
    jobs = [job for name in args.names for job in missing_jobs(name, args, version) if args.workers]
    with StopSignals() as signals:
        signals.held = True
        if to_run := [job for job in jobs if not is_done(job)]:
            with chdir(copy):  # the commands name files of the project
                run_locally(to_run, Settings(threads=1), args.workers, signals)
        for name in args.names:
            collect(name, args, version)
    print(f"Run folders: {version.runs}")
    return all(map(is_done, jobs)) or report(jobs)


if __name__ == "__main__":
    with exit_on_error():
        raise SystemExit(0 if main(parse_flags(Args)) else 1)
