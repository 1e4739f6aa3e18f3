"""Run the manual's experiments through the launcher, and keep their results as CSV files.

python benchmark/study.py --names mujoco --workers 2

Results that are in benchmark/results already are not run again, so a study can be finished on another machine.
Delete a study's two files to measure it afresh.
"""

import csv
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from studies import NOT_ON_DEFAULTS, OWN_STEPS, STUDIES, TUNING, seeds_of
from studies import replay as replay  # adds its studies
from studies import structured as structured

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.files import read_json, replacing
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results.local_runs import local_runs
from cleanrl_utils.store.events import event_files, read_events
from cleanrl_utils.sweep.job import Job, Settings
from cleanrl_utils.sweep.local import run_locally
from cleanrl_utils.sweep.view import report

BENCHMARK = Path(__file__).resolve().parent.parent
Row = dict[str, Any]


@dataclass(kw_only=True)
class Args:
    """Run studies, and keep their results as CSV files."""

    names: tuple[str, ...]  # studies from benchmark/studies
    workers: int = 1  # jobs at once, each on one core; 0 only collects what has been run
    num_seeds: int | None = None  # run only the first few seeds for now
    env_ids: tuple[str, ...] = ()  # run only these environments for now
    runs_dir: str = "runs"  # folder of the run folders
    results_dir: str = str(BENCHMARK / "results")  # folder of the CSV files


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def write_rows(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, max(map(list, rows), key=len), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def key_of(row: Row) -> tuple[str, str, int]:
    return row["label"], row["env_id"], int(row["seed"])


def exp_name(name: str, label: str) -> str:
    return re.sub(r"\W+", "-", f"{name} {label}").lower()


def command_of(name: str, label: str, env_id: str = "") -> list[str]:
    study = STUDIES[name]
    pinned = NOT_ON_DEFAULTS.get(name, "")  # before the arm's own flags, which win
    return [
        *shlex.split(re.sub(r"cleanrl/\w+\.py", rf"\g<0> {pinned}", study.arms[label])),
        "--total-timesteps",
        str(OWN_STEPS.get((name, label, env_id), study.steps)),
        "--exp-name",
        exp_name(name, label),
    ]


def job_of(name: str, label: str, env_id: str, seed: int, runs: Path) -> Job:
    return Job((*command_of(name, label, env_id), "--runs-dir", str(runs)), env_id, seed, runs / ".benchmark")


def launch_seconds(job: Job, folder: Path) -> float | None:
    """From the start of the process to the start of its curve's clock. A resumed run has no such time."""
    files, launched = event_files(folder), job.state().get("launched")
    return next(read_events(files[0]))[1].wall_time - launched if launched and len(files) == 1 else None


def missing_jobs(name: str, args: Args, runs: Path, results: Path) -> list[Job]:
    """Seed by seed, so that a study that is stopped early is still even."""
    study, done = (
        STUDIES[name],
        {key_of(row) for row in read_rows(results / f"{name}.csv") if row["status"] == "finished"},
    )
    return [
        job_of(name, label, env_id, seed, runs)
        for seed in seeds_of(name)[: args.num_seeds]
        for env_id in study.env_ids
        for label in study.arms
        if (label, env_id, seed) not in done and env_id in (args.env_ids or study.env_ids)
    ]


def collect(name: str, runs: Path, results: Path) -> None:
    """Add the study's runs to its files. A run that was stopped is kept with its status, until it is finished."""
    scores_path, curves_path = results / f"{name}.csv", results / f"{name}-curves.csv"
    scores, curves = {key_of(row): row for row in read_rows(scores_path)}, read_rows(curves_path)
    labels = {exp_name(name, label): label for label in STUDIES[name].arms}
    for run in local_runs(runs, []):
        if run.exp_name not in labels or run.status not in ("finished", "interrupted"):
            continue
        key = {"label": labels[run.exp_name], "env_id": run.env_id, "seed": run.seed}
        if scores.get(key_of(key), {}).get("status") == "finished" or not (
            curve := run.read_curve("charts/episodic_return")
        ):
            continue
        summary = read_json(Path(run.name, "summary.json"))
        figures = {"train_return": curve.score} | {n: summary.get(n) for n in ("eval_return", "wall_seconds", "sps")}
        if (success := summary.get("eval_success_rate")) is not None:
            figures["eval_success_rate"] = success
        figures["launch_seconds"] = launch_seconds(
            job_of(name, labels[run.exp_name], run.env_id, int(run.seed), runs), Path(run.name)
        )
        command = [*command_of(name, key["label"], run.env_id), "--env-id", run.env_id, "--seed", run.seed]
        scores[key_of(key)] = {
            **key,
            "status": run.status,
            "steps": run.steps,
            **{column: None if value is None else f"{value:.6g}" for column, value in figures.items()},
            "commit": re.sub(r"(?<=^\w{12})\w+", "", summary.get("git_commit") or ""),
            "command": shlex.join(command),
        }
        curves = [row for row in curves if key_of(row) != key_of(key)]
        for step, seconds, value in list(zip(curve.steps, curve.seconds, curve.values))[::-2][::-1]:
            curves.append(key | {"step": round(step), "seconds": f"{seconds:.1f}", "return": f"{value:.4g}"})
    if scores:
        write_rows(scores_path, [scores[key] for key in sorted(scores)])
    if scores and name not in TUNING:
        write_rows(curves_path, sorted(curves, key=key_of))


def main(args: Args) -> bool:
    if unknown := set(args.names) - set(STUDIES):
        raise UsageError(f"there is no study {', '.join(unknown)}. The studies are: {', '.join(STUDIES)}.")
    runs, results = Path(args.runs_dir).absolute(), Path(args.results_dir).absolute()
    os.chdir(BENCHMARK.parent)  # the commands name files of the project
    (runs / ".benchmark").mkdir(parents=True, exist_ok=True)
    jobs = [job for name in args.names for job in missing_jobs(name, args, runs, results) if args.workers]
    with StopSignals() as signals:
        signals.held = True
        to_run = [job for job in jobs if job.state()["status"] != "finished"]
        alone = [job for job in to_run if "--num-threads" in job.command]  # it is timed on cores that must be free
        together = [job for job in to_run if job not in alone]
        for group, workers in ((together, args.workers), (alone, 1)):
            if group and not signals.received:
                run_locally(group, Settings(threads=1), workers, signals)
        for name in args.names:
            collect(name, runs, results)
    return not jobs or report(jobs)


def command() -> None:
    with exit_on_error():
        raise SystemExit(0 if main(parse_flags(Args)) else 1)
