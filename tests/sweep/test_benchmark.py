"""The launcher, on this machine and on a real Slurm."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    MAIN,
    assert_one_clean_curve,
    environment,
    only_run,
    python,
    refusal,
    start,
    summary_of,
    tiny_flags,
    wait_for,
)

from cleanrl_utils import benchmark
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.sweep.resources import minutes

LAUNCHER = ["-m", "cleanrl_utils.benchmark"]
FOREIGN = """
import json, os, subprocess, sys, time
with open("calls.jsonl", "a") as calls:
    calls.write(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid()}) + "\\n")
if sys.argv[-3:] == ["Bad-v0", "--seed", "2"] and not os.path.exists("mended"):
    sys.exit("the last words")
if sys.argv[-3] == "Slow-v0" and not os.path.exists("mended"):
    child = subprocess.Popen(["sleep", "300"], start_new_session=True)
    open(f"child-{child.pid}", "w").close()
    time.sleep(300)
"""
AWKWARD = ["--env-kwargs", '{"a": "b c"}', "--tags", "$(touch hacked)", "x,y", "{{seeds}}", "it's"]
TEMPLATE = """#!/bin/bash
#SBATCH --output=slurm/logs/%x_%j.out
#SBATCH --ntasks={{ntasks}}

#SBATCH --array={{array}}
{{nodes}}
echo {{gpus_per_task}} GPUs with {{cpus_per_gpu}} cores each
ids={{env_ids}}
numbers={{seeds}}
task=$SLURM_ARRAY_TASK_ID
srun {{command}} --env-id "${ids[$task / {{len_seeds}}]}" --seed "${numbers[$task % {{len_seeds}}]}"
"""
needs_slurm = pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="needs the test cluster of .ci/with-slurm")
SLURM = ["--executor", "slurm", "--slurm-partition", "test", "--slurm-mem", "500M", "--slurm-time", "30"]
executors = pytest.mark.parametrize("executor", [[], pytest.param(SLURM, marks=needs_slurm)], ids=["local", "slurm"])


@pytest.fixture(autouse=True)
def foreign_script(scratch_folder):
    Path("foreign.py").write_text(FOREIGN)


def flags(*env_ids, seeds=1, extra=(), workers=2):
    command = shlex.join(["python", "foreign.py", *extra])
    return [*LAUNCHER, "--command", command, "--env-ids", *env_ids, "--num-seeds", seeds, "--workers", workers]


def calls():
    """Whole lines only: a job may be writing the last one."""
    text = Path("calls.jsonl").read_text() if Path("calls.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


def launch(line):
    return benchmark.launch(parse_flags(benchmark.Args, shlex.split(line)))


def test_no_workers_only_prints_the_commands(capsys):
    launch("--command 'python foreign.py' --env-ids A B --num-seeds 2 --start-seed 5 --auto-tag False")
    expected = [f"python foreign.py --env-id {env_id} --seed {seed}" for env_id in "AB" for seed in (5, 6)]
    assert capsys.readouterr().out.splitlines() == expected and not calls() and not Path("runs").exists()
    launch("--command x --suite dm_control --num-seeds 1")
    assert len(capsys.readouterr().out.splitlines()) == 48


@executors
def test_a_failure_stops_no_other_job_and_only_it_runs_again(executor):
    line = [*flags("Good-v0", "Bad-v0", seeds=3), *executor]
    result = python(*line, "--retries", 1, status=1)
    assert "5 of 6 jobs finished" in result.stdout and len(calls()) == 7
    assert "Bad-v0 seed 2 (exit status 1)" in result.stderr and "the last words" in result.stderr
    assert (
        len(list(Path("runs/.benchmark").glob("*.log")))
        == len({call["env"]["CLEANRL_JOB_ID"] for call in calls()})
        == 6
    )
    Path("mended").touch()
    python(*line)
    assert [call["argv"][1::2] for call in calls()[7:]] == [["Bad-v0", "2"]]


def test_a_changed_command_is_a_new_job_and_the_cores_are_shared_out():
    variables = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
    python(*flags("A", seeds=2), env=variables)
    python(*flags("A", extra=["--more"]), env=variables)
    shares = [max(1, available_cores() // 2)] * 2 + [available_cores()]
    assert [int(call["env"]["OMP_NUM_THREADS"]) for call in calls()] == shares


@executors
def test_awkward_text_reaches_the_script_unchanged(executor):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["commit", "--allow-empty", "-qm", "x"], ["tag", "v1,$(x)"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    inherited = {"WANDB_SERVICE": "gone", "SLURM_ARRAY_JOB_ID": "9", "SLURM_ARRAY_TASK_ID": "9", "SQUEUE_STATES": "F"}
    python(*flags("a/b c", extra=AWKWARD), *executor, env=environment(WANDB_TAGS="mine", **inherited))
    (call,) = calls()
    assert call["argv"] == [*AWKWARD, "--env-id", "a/b c", "--seed", "1"] and not Path("hacked").exists()
    assert json.loads(call["env"]["CLEANRL_JOB_TAGS"]) == ["v1,$(x)", commit]
    assert call["env"]["WANDB_TAGS"] == f"mine,{commit}" and call["env"].keys().isdisjoint(inherited)


def test_the_time_limit_ends_a_job_and_what_it_started():
    assert "time limit of 3 s" in python(*flags("Slow-v0", "Good-v0"), "--timeout", 3, status=1).stderr
    assert all(has_ended(int(path.name[6:])) for path in Path().glob("child-*")) and len(calls()) == 2


@executors
def test_ctrl_c_leaves_no_child_running(executor):
    process = start(*flags("Slow-v0", seeds=3), *executor)
    wait_for(lambda: len(list(Path().glob("child-*"))) == 2)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "Traceback" not in output and len(calls()) == 2
    assert all(map(has_ended, [*(call["pid"] for call in calls()), *(int(p.name[6:]) for p in Path().glob("child-*"))]))


def training_job(*more, steps=12_800):
    command = shlex.join(["python", str(MAIN), *tiny_flags(total_timesteps=steps, checkpoint_interval=320)])
    return [*LAUNCHER, "--command", command, "--env-ids", "Pendulum-v1", "--num-seeds", 1, "--workers", 1, *more]


def assert_resumed_once():
    assert summary_of(only_run())["status"] == "finished"
    assert next(Path("runs/.benchmark").glob("*.log")).read_text().count("Resuming") == 1
    assert_one_clean_curve(only_run(), 32)


def test_a_sweep_survives_the_death_of_everything():
    process = start(*training_job(steps=2560))
    wait_for(lambda: list(Path().glob("runs/*/checkpoint.pt")))
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        member.kill()
    process.communicate()
    python(*training_job(steps=2560))
    assert_resumed_once()


@needs_slurm
@pytest.mark.parametrize("way", [["scontrol", "requeue"], ["scancel", "--signal=USR2"]], ids=["requeue", "time limit"])
def test_a_requeued_job_resumes(way):
    process = start(*training_job(*SLURM))
    wait_for(lambda: list(Path().glob("runs/*/checkpoint.pt")))
    task = json.loads(next(Path("runs/.benchmark").glob("*.slurm")).read_text())["id"]
    subprocess.run([*way, task], check=True)
    wait_for(lambda: "PENDING" in subprocess.check_output(["squeue", "-j", task, "-o", "%T"], text=True))
    assert summary_of(only_run())["status"] == "interrupted"
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert_resumed_once()


def template_flags(workers):
    Path("job.template").write_text(TEMPLATE)
    line = flags("a/b c", "B", seeds=2, extra=AWKWARD, workers=workers)
    return [*line, "--slurm-template-path", "job.template", "--slurm-nodes", 1, "--slurm-total-cpus", 5]


def assert_template_ran():
    expected = [[*AWKWARD, "--env-id", env_id, "--seed", seed] for env_id in ("B", "a/b c") for seed in "12"]
    assert sorted(call["argv"] for call in calls()) == expected and not Path("hacked").exists()
    assert len({call["env"]["CLEANRL_JOB_ID"] for call in calls()}) == 4


def test_a_template_is_filled_in():
    python(*template_flags(0), "--slurm-gpus-per-task", 2)
    script = next(Path("slurm").glob("*.slurm")).read_text()
    assert "#SBATCH --array=0-3\n#SBATCH --nodes=1\njob_ids=" in script and "echo 2 GPUs with 3 cores" in script
    for task in "0123":
        variables = os.environ | {"SLURM_ARRAY_TASK_ID": task, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        subprocess.run(["bash", "-c", script.replace("srun ", "")], env=variables, check=True)
    assert_template_ran()


@needs_slurm
def test_a_template_runs_on_slurm():
    python(*template_flags(2))
    wait_for(lambda: len(calls()) == 4)
    assert_template_ran()


@needs_slurm
def test_a_job_gets_its_cores():
    python(*flags("A"), *SLURM, "--slurm-cpus", 2)
    assert "--cpus-per-task=2" in next(Path("runs/.benchmark/slurm").glob("*.sh")).read_text().partition("srun")[2]
    assert calls()[0]["env"]["SLURM_CPUS_PER_TASK"] == "2"


@needs_slurm
def test_slurms_refusal_is_passed_on():
    assert "partition" in python(*flags("A"), *SLURM, "--slurm-partition", "nowhere", status=2).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--env-ids A", "--command is missing"),
        ("--command x", "--env-ids"),
        ("--command x --suite mujoko", "one of mujoco"),
        ("--command x --env-ids A --num-seeds 0", "--num-seeds"),
        ("--command x --env-ids A --num-seeds 1e9", "1,000,000,000 jobs"),
        (f"--command x --env-ids A --grid {' '.join(f'{n}=0,1,2,3,4,5,6,7,8,9' for n in 'abcdefghi')}", "of --grid"),
        ('--command "x \'" --env-ids A', "quotes"),
        ("--command no-such-program --env-ids A --workers 1", "no program"),
        ("--command x --env-ids A --slurm-mem 4G", "--executor slurm"),
        ("--command x --env-ids A --executor slurm --slurm-time 1:00", "--slurm-time"),
        ("--command x --env-ids A --executor slurm --slurm-nodes 2 --slurm-ntasks 3", "multiple of the nodes"),
        ("--command 'torchrun x' --env-ids A --executor slurm --slurm-nodes 2", "python for torchrun"),
        ("--command x --env-ids A --slurm-template-path foreign.py", "{{command}}"),
    ],
)
def test_bad_input(line, cause):
    assert cause in refusal(launch, line)


def test_slurm_times():
    assert [minutes(text) for text in ("90", "1:30:01", "2-00:10:00")] == [90, 91, 2890]
