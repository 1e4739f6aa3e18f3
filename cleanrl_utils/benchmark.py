"""Run a command for each environment and seed, on this machine or on Slurm. Run it again to finish what is left.

python -m cleanrl_utils.benchmark --env-ids Pendulum-v1 --command "python cleanrl/ppo_continuous_action.py" --workers 2
"""

import math
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from cleanrl_utils.base.errors import Interrupted, UsageError, exit_on_error, warn
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.base.markup import shell_line
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.signals import StopSignals
from cleanrl_utils.config.flags import flag, parse_flags
from cleanrl_utils.config.rules import Limit, NonNegativeInt, PositiveInt
from cleanrl_utils.sweep.grid import make_arms, read_axes, split_words
from cleanrl_utils.sweep.history import code_warnings, is_done
from cleanrl_utils.sweep.job import Job, Settings, search_path
from cleanrl_utils.sweep.local import run_locally
from cleanrl_utils.sweep.resources import job_resources
from cleanrl_utils.sweep.slurm import check_slurm, run_on_slurm
from cleanrl_utils.sweep.suites import CLASSIC_DISCRETE, SUITES
from cleanrl_utils.sweep.template import use_template
from cleanrl_utils.sweep.view import report

MOST_JOBS = 100_000


@dataclass(kw_only=True)
class Args:
    """Run a command for each environment and seed. Run it again to finish what is left."""

    command: str | None = None  # the command, in quotes; --env-id and --seed are appended to it
    commands: tuple[str, ...] = ()  # several commands, each in quotes
    grid: tuple[str, ...] = ()  # flags to vary, as learning-rate=3e-4,1e-3 gamma=0.99,0.995: every combination runs
    env_ids: tuple[str, ...] = ()  # environments to run
    suite: Literal["mujoco", "dm_control", "atari", "classic"] | None = None  # adds a named set of environments
    num_seeds: PositiveInt = 3  # seeds for each environment
    start_seed: NonNegativeInt = 1  # the first seed
    workers: NonNegativeInt = 0  # jobs at once; 0 only prints the commands
    auto_tag: bool = True  # tag the runs with git's description and commit
    retries: NonNegativeInt = 0  # further attempts at a job that fails
    timeout: Limit | None = None  # seconds that one attempt may take
    log_dir: str = "runs/.benchmark"  # folder of each job's log and state
    executor: Literal["local", "slurm"] = "local"  # where the jobs run

    slurm_partition: str | None = None  # Slurm partition
    slurm_account: str | None = None  # Slurm account
    slurm_cpus: PositiveInt | None = None  # cores for each task of a job; by default 1
    slurm_gpus: NonNegativeInt | None = None  # GPUs for each task of a job
    slurm_mem: str | None = None  # memory for each node of a job, such as 4G
    slurm_time: str = "24:00:00"  # time for each job: minutes, H:MM:SS or D-H:MM:SS
    slurm_template_path: str | None = None  # submit this script template instead, as CleanRL does
    slurm_gpus_per_task: NonNegativeInt | None = None  # CleanRL's name for --slurm-gpus
    slurm_total_cpus: PositiveInt | None = None  # cores for each job, over all its tasks
    slurm_ntasks: PositiveInt = 1  # tasks in each job, each a process of one run; at least one on each node
    slurm_nodes: PositiveInt | None = None  # nodes for each job


def check(args: Args) -> None:
    if args.command is None and not args.commands:
        raise UsageError('--command is missing. Try --command "python cleanrl/ppo_continuous_action.py".')
    on_slurm = args.executor == "slurm" or args.slurm_template_path
    for name, value in asdict(args).items():
        if name.startswith("slurm_") and value != getattr(Args, name) and not on_slurm:
            raise UsageError(f"{flag(name)} needs --executor slurm, or --slurm-template-path.")
    if not args.env_ids and not args.suite:
        raise UsageError("there is nothing to run. Give --env-ids, or --suite.")
    if args.slurm_template_path:
        for name in ("retries", "timeout", "slurm_partition", "slurm_account", "slurm_mem", "slurm_time"):
            if getattr(args, name) != getattr(Args, name):
                raise UsageError(f"{flag(name)} does not work with --slurm-template-path. Set it in the template.")
    elif _tasks(args) % (args.slurm_nodes or 1):
        raise UsageError(
            f"--slurm-ntasks {args.slurm_ntasks} cannot be shared evenly by --slurm-nodes {args.slurm_nodes}. "
            "Give a multiple of the nodes."
        )


def _tasks(args: Args) -> int:
    return args.slurm_ntasks if args.slurm_ntasks > 1 else args.slurm_nodes or 1


def _env_ids(args: Args, command: tuple[str, ...]) -> list[str]:
    suite = SUITES[args.suite] if args.suite else []
    if args.suite == "classic" and any(Path(word).name in ("ppo.py", "cleanrl.ppo") for word in command):
        suite = CLASSIC_DISCRETE
    return list(dict.fromkeys([*args.env_ids, *suite]))


def make_jobs(args: Args) -> list[Job]:
    texts = args.commands if args.command is None else (args.command, *args.commands)
    commands = list(dict.fromkeys(split_words(text, "--command") for text in texts))
    if not all(commands):
        raise UsageError('--command is empty. Try --command "python cleanrl/ppo_continuous_action.py".')
    if ("python",) in commands and len(commands) > 1:
        raise UsageError('put each of --commands in quotes: --commands "python one.py" "python two.py".')
    starts_ranks = any(Path(word).name in ("torchrun", "torch.distributed.run") for words in commands for word in words)
    if starts_ranks and _tasks(args) > 1 and not args.slurm_template_path:
        raise UsageError("each Slurm task is one process of the run already. In --command, put python for torchrun.")
    axes = read_axes(args.grid, "--grid")
    combinations = math.prod(map(len, axes.values()))
    count = combinations * args.num_seeds * sum(len(_env_ids(args, command)) for command in commands)
    if count > MOST_JOBS:
        raise UsageError(
            f"this is {count:,} jobs, from {combinations:,} combinations of --grid and --num-seeds {args.num_seeds}, "
            f"and the limit is {MOST_JOBS:,}. Give fewer, or search the values with python -m cleanrl_utils.tuner."
        )
    folder = Path(args.log_dir).expanduser().absolute()
    return [
        Job(command, env_id, seed, folder, label)
        for label, command in make_arms(commands, axes)
        for env_id in _env_ids(args, command)
        for seed in range(args.start_seed, args.start_seed + args.num_seeds)
    ]


def git_tags() -> list[str]:
    commands = ["git", "describe", "--tags", "--always", "--dirty"], ["git", "rev-parse", "HEAD"]
    try:
        return [subprocess.run(line, capture_output=True, text=True, check=True).stdout.strip() for line in commands]
    except (OSError, subprocess.CalledProcessError):
        return []  # not a git checkout


def slurm_resources(args: Args) -> dict[str, Any]:
    nodes, tasks = args.slurm_nodes or 1, _tasks(args)
    cpus = args.slurm_cpus or math.ceil((args.slurm_total_cpus or 1) / tasks)
    gpus = args.slurm_gpus or args.slurm_gpus_per_task
    return job_resources(
        args.slurm_partition, args.slurm_account, cpus, gpus, args.slurm_mem, args.slurm_time, nodes, tasks
    )


def _run_template(template: str, args: Args, jobs: list[Job], tags: list[str]) -> None:
    gpus, cpus = args.slurm_gpus or args.slurm_gpus_per_task or 0, args.slurm_total_cpus or args.slurm_cpus
    resources = {
        "gpus_per_task": str(gpus),
        "cpus_per_gpu": str(math.ceil(cpus / (max(1, gpus) * args.slurm_ntasks))) if cpus else None,
        "ntasks": str(args.slurm_ntasks),
        "nodes": f"#SBATCH --nodes={args.slurm_nodes}" if args.slurm_nodes else "",
    }
    use_template(template, jobs, args.workers, resources, Settings(max(1, (cpus or 1) // args.slurm_ntasks), tags))


def _jobs_left(jobs: list[Job], tags: list[str], log_dir: str) -> list[Job]:
    done = set(filter(is_done, jobs))
    left = [job for job in jobs if job not in done]
    say(f"{len(left)} jobs to run, {len(done)} finished already and skipped. Logs: {log_dir}")
    if lost := sum(job.state()["status"] == "finished" for job in left):
        say(f"{lost} jobs had finished, but their run folders are gone, so they run again.")
    if tags and any(job.state().get("tags", tags) != tags for job in done):
        warn("Some of those ran at another commit. To run them again, change the command, such as by --tags new.")
    return left


def launch(args: Args) -> bool:
    """Run the sweep, and return whether every job has finished."""
    check(args)
    jobs, tags, resources = make_jobs(args), git_tags() if args.auto_tag else [], slurm_resources(args)
    if args.workers == 0:
        say("\n".join(shell_line(job.argv) for job in jobs))
        warn("These commands were not run. To run them, give --workers 1 or more.")
    if args.slurm_template_path:
        _run_template(args.slurm_template_path, args, jobs, tags)
    if args.workers == 0 or args.slurm_template_path:
        return True
    if args.executor == "slurm":
        check_slurm()
    elif missing := [name for name in {job.command[0] for job in jobs} if not shutil.which(name, path=search_path())]:
        raise UsageError(f"--command starts with {missing[0]}, which is no program here. No shell reads it.")
    try:
        jobs[0].folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {args.log_dir}: {error.strerror}. Choose another --log-dir.") from None

    to_run = _jobs_left(jobs, tags, args.log_dir)
    warned = code_warnings(jobs)
    for warning in warned:
        warn(warning)
    with StopSignals() as signals:
        signals.held = True
        if to_run and args.executor == "slurm":
            settings = Settings(resources["cpus_per_task"], tags, args.retries, args.timeout)
            run_on_slurm(to_run, settings, args.workers, resources, signals)
        elif to_run:
            threads = max(1, available_cores() // min(args.workers, len(to_run)))
            run_locally(to_run, Settings(threads, tags, args.retries, args.timeout), args.workers, signals)
    for warning in code_warnings(jobs):
        if warning not in warned:  # the code was edited during the sweep
            warn(warning)
    all_finished = report(jobs)
    if signals.received:
        raise Interrupted(signals.received)
    return all_finished


if __name__ == "__main__":
    with exit_on_error():
        if sys.argv.count("--command") > 1:
            warn("Only the last --command counts. To run several, give them all after one --commands.")
        raise SystemExit(0 if launch(parse_flags(Args)) else 1)
