"""Grids, and what the launcher makes of an earlier launch."""

import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from helpers import ROOT, python, refusal, start, wait_for
from test_benchmark import LAUNCHER, SLURM, has_ended, launch, needs_slurm

from cleanrl_utils import compare
from cleanrl_utils.base.files import write_json
from cleanrl_utils.store import run_folder
from cleanrl_utils.sweep import grid, slurm, traces, view
from cleanrl_utils.sweep.job import Job, Settings

ONE_JOB = "--command 'python toy.py' --env-ids A --num-seeds 1 --workers 1 --no-auto-tag"


@pytest.fixture(autouse=True)
def toy_script(scratch_folder, monkeypatch):
    shutil.copy(ROOT / "tests/stand_in_script.py", "toy.py")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.3)


def calls():
    text = Path("calls.jsonl").read_text() if Path("calls.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.mark.parametrize("executor", ["", pytest.param(" ".join(SLURM), marks=needs_slurm)], ids=["local", "slurm"])
def test_a_grid_of_several_commands_resumes_and_is_labelled_by_what_differs(executor, monkeypatch):
    monkeypatch.setattr(slurm, "max_array_size", lambda: 3)
    line = f"--commands 'python toy.py' 'python toy.py --no-fancy' --env-ids A --num-seeds 1 --workers 3 {executor}"
    assert launch(f"{line} --grid x=1,2 widths=[8,4]") and len(calls()) == 4
    assert launch(f"{line} --grid x=1,2,-0.3 widths=[8,4]")
    assert sorted((call["x"], call["fancy"]) for call in calls()) == [(x, on) for x in (-0.3, 1, 2) for on in (0, 1)]
    assert all(call["widths"] == ["8", "4"] for call in calls())
    labels = compare._build(compare.Args(), []).labels
    assert labels == [f"stand_in (x={x}, fancy={on})" for x in (-0.3, 1, 2) for on in ("false", "true")]
    if executor:
        tasks = [json.loads(path.read_text())["id"] for path in Path("runs/.benchmark").glob("*.slurm")]
        assert len({task.split("_")[0] for task in tasks}) == 3  # arrays of 3, 1 and 2


def test_a_grids_values():
    arms = grid.make_arms([("x",)], grid.read_axes(['env_kwargs={"a": [1, 2]},{}', 'tags="a,b"'], "--grid"))
    assert [command[1:] for _, command in arms] == [
        ("--env-kwargs", v, "--tags", "a,b") for v in ('{"a": [1, 2]}', "{}")
    ]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("gamma", "NAME=VALUE"),
        ("a=1, 2", "no spaces"),
        ("seed=1,2", "--num-seeds"),
        ("a=1 a=2", "twice"),
        ("a=[1", "pair"),
    ],
)
def test_a_bad_grid(entries, cause):
    assert cause in refusal(launch, f"{ONE_JOB} --grid {entries}")


def test_a_job_runs_again_if_its_folder_is_gone_and_an_edit_is_reported(capsys):
    assert launch(ONE_JOB) and launch(ONE_JOB) and len(calls()) == 1
    shutil.rmtree(next(Path("runs").glob("A__*")))
    assert launch(ONE_JOB) and len(calls()) == 2 and not capsys.readouterr().err
    Path("toy.py").write_text(Path("toy.py").read_text() + "# another loss")
    assert launch(ONE_JOB) and len(calls()) == 2 and "The code differs: toy.py" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["my robot.py", "legs.py", "noise.py", "lag.py"])
def test_an_edit_of_the_environment_or_a_wrapper_is_seen(file):
    texts = {"my robot.py": "import legs", "legs.py": "", "noise.py": "", "lag.py": "", "c.yaml": "wrappers: lag.Lag"}
    for name, text in texts.items():
        Path(name).write_text(text)
    words = ["--config=c.yaml", "--wrappers", '{"noise:Noise": {}}', "--env-id", "my robot.py:Robot"]
    code = traces.code_of(["python", "-m", "toy", *words])
    assert code.keys() == {"toy.py", *texts} and not traces.edited(code)
    Path(file).write_text("edited = True")
    assert traces.edited(code) == [file]


@pytest.mark.parametrize("ending", ["it finishes", "the time limit"])
def test_the_job_of_a_killed_launcher_is_waited_for(ending, capsys):
    Path("hold-0").touch()
    process = start(*LAUNCHER, "--command", "python toy.py", *ONE_JOB.split()[3:])
    (call,) = wait_for(calls)
    wait_for(lambda: "launcher" in next(Path("runs/.benchmark").glob("*.json")).read_text())
    process.kill()
    process.communicate()
    if ending == "it finishes":
        said = []

        def let_go():
            said.append(wait_for(lambda: "Waiting for process" in capsys.readouterr().out))
            Path("hold-0").unlink()

        threading.Thread(target=let_go, daemon=True).start()
        assert launch(ONE_JOB) and said
    else:
        assert not launch(f"{ONE_JOB} --timeout 0.1") and "time limit of 0.1 s" in capsys.readouterr().err
    assert len(calls()) == 1 and has_ended(call["pid"])


def test_a_stale_read_is_not_taken_for_a_failure(monkeypatch):
    job, queue = Job(("x",), "A", 1, Path.cwd()), {"7_0": "RUNNING"}
    write_json(job.path(".slurm"), {"id": "7_0"})
    job.set_state("running", started=time.time())
    monkeypatch.setattr(slurm, "_queue", lambda: queue)
    monkeypatch.setattr(slurm, "POLL_SECONDS", -1)
    for stale_seconds, shown, status in [(60, "finished", "finished"), (0, "running", "failed")]:
        queue["7_0"] = "RUNNING"
        job.set_state("running")
        pool = slurm.SlurmPool(Settings(1), 1, {})
        pool.submit([job])
        queue.clear()
        monkeypatch.setattr(slurm, "STALE_SECONDS", 60)
        assert pool.active() == {job} and job.state()["status"] == "running"
        monkeypatch.setattr(slurm, "STALE_SECONDS", stale_seconds)
        job.set_state(shown)
        assert not pool.active() and job.state()["status"] == status


def test_slurm_is_asked_for_hidden_partitions_and_for_its_limit(monkeypatch):
    Path("bin").mkdir()
    Path("bin/squeue").write_text(
        '#!/bin/sh\ncase "$*$SQUEUE_STATES" in *FAILED) ;; *--all*) echo "7_0 PENDING";; esac'
    )
    Path("bin/scontrol").write_text("#!/bin/sh\necho 'MaxArraySize   = 500'; echo 'Parameters = max_array_tasks=40'")
    subprocess.run(["chmod", "+x", "bin/squeue", "bin/scontrol"], check=True)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_STATES", "FAILED")
    assert slurm._queue() == {"7_0": "PENDING"} and slurm.max_array_size() == 40


def test_the_launcher_runs_without_posixs_locks_groups_and_signals():
    code = f"""if True:
        import os, runpy, shlex, signal, subprocess, sys, psutil
        sys.modules["fcntl"] = None
        del os.killpg, os.getpgid, os.getuid, os.sched_getaffinity, signal.SIGHUP, signal.SIGUSR2
        sys.argv[1:] = shlex.split({ONE_JOB!r})
        runpy.run_module("cleanrl_utils.benchmark", run_name="__main__")
    """
    assert "1 of 1 jobs finished" in python("-c", code).stdout and len(calls()) == 1


def test_without_flock_a_killed_runs_marker_lapses_and_a_live_ones_does_not(monkeypatch):
    code = """if True:
        import errno, fcntl, pathlib, socket, time
        from cleanrl_utils.store import run_folder
        def no_flock(*_):
            raise OSError(errno.ENOSYS, "no locks here")
        fcntl.flock, run_folder.LEASE_SECONDS, socket.gethostname = no_flock, 1.5, lambda: "another-node"
        lock = run_folder.lock_folder(pathlib.Path.cwd())
        print("held", flush=True)
        time.sleep(100)
    """

    def no_flock(*_):
        raise OSError(run_folder.NO_LOCKS[0], "no locks here")

    process = start("-c", code)
    try:
        assert process.stdout.readline() == "held\n"
        monkeypatch.setattr("fcntl.flock", no_flock)
        monkeypatch.setattr(run_folder, "LEASE_SECONDS", 1.5)
        assert "in use" in refusal(run_folder.lock_folder, Path.cwd())
    finally:
        process.kill()
        process.communicate()
    assert run_folder.lock_folder(Path.cwd()).is_locked


def test_printed_commands_have_the_systems_quotes(monkeypatch, capsys):
    line = """--command "python 'my ppo.py'" --env-ids A --num-seeds 1 --no-auto-tag"""
    launch(line)
    monkeypatch.setattr("sys.platform", "win32")
    launch(line)
    assert capsys.readouterr().out.splitlines() == [f"python {q}my ppo.py{q} --env-id A --seed 1" for q in "'\""]


def test_a_large_sweep_is_watched_at_a_bounded_cost_and_its_end_is_shown(monkeypatch, capsys):
    jobs = [Job(("toy",), "A", seed, Path.cwd()) for seed in range(900)]
    reads, read = [], Job.state
    monkeypatch.setattr(Job, "state", lambda job: reads.append(job) or read(job))
    with view.View(jobs, 1) as watcher, monkeypatch.context() as patch:
        for tenths in range(60):
            patch.setattr(time, "monotonic", lambda now=tenths / 10: now)
            watcher.refresh()
        assert len(reads) == 6 * view.READS_A_SECOND
        jobs[0].set_state("failed")
    assert "A seed 0: failed" in capsys.readouterr().out
