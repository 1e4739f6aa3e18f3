"""Stopping, failing and going on."""

import os
import resource
import shlex
import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    MAIN,
    assert_one_clean_curve,
    checkpoint_of,
    continuous,
    only_run,
    ppo,
    ppo_qrnn,
    python,
    refusal,
    scalars,
    start,
    summary_of,
    tiny_flags,
    tiny_run,
    wait_for,
)

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.run import schedule
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store.checkpoint import load_checkpoint
from cleanrl_utils.store.resolve import parse_args
from cleanrl_utils.store.run_folder import lock_folder


def resume(folder, *flags, script=continuous):
    return script.train(parse_args(script.Args, ["--resume", str(folder), *map(str, flags)]))


@pytest.mark.parametrize("script", [ppo, continuous, ppo_qrnn])
def test_a_finished_run_can_be_extended(script):
    folder = tiny_run(script, max_episode_steps=8, learning_rate=6e-4, eval_interval=32)
    summary = resume(folder, "--total-timesteps", 192, "--eval-episodes", 2, script=script)
    assert (summary["status"], summary["global_step"]) == ("finished", 192) and only_run().absolute() == folder
    assert_one_clean_curve(folder, 32)
    rates = [value for _, value in scalars(folder, "charts/learning_rate")]
    assert rates == pytest.approx([6e-4, 4e-4, 2e-4, 3e-4, 2e-4, 1e-4])
    assert [len(scalars(folder, f"eval/{name}_return")) for name in ("mean", "episodic")] == [6, 2]
    assert checkpoint_of(folder)["optimizer"]["state"][0]["step"] == 6 * 2 * 2


def test_a_resumed_run_equals_an_unbroken_one_when_no_episode_is_cut(monkeypatch):
    flags = {"env_id": "Target-v0", "entropy_reward_scale": 0.1, "anneal_clip": True, "norm_obs": False}
    whole, update, calls = tiny_run(runs_dir="whole", **flags), continuous.update, []

    def stop_in_the_third_update(*args):
        calls.append(update(*args))
        return calls[-1] if len(calls) != 3 else os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(continuous, "update", stop_in_the_third_update)
    with pytest.raises(KeyboardInterrupt):
        tiny_run(**flags)
    assert (summary_of(only_run())["status"], checkpoint_of(only_run())["global_step"]) == ("interrupted", 64)
    assert (
        continuous.train(continuous.Args(resume=str(only_run())))["train_return"] == summary_of(whole)["train_return"]
    )
    for part in ("agent", "reward_scaler", "entropy_reward"):
        torch.testing.assert_close(checkpoint_of(only_run())[part], checkpoint_of(whole)[part], rtol=0, atol=0)


def test_the_normaliser_goes_on_counting():
    folder = tiny_run()
    resume(folder, "--total-timesteps", 128)
    assert checkpoint_of(folder)["obs_normalizer"]["count"] == 128 + 2 * 2  # each start adds its first observations


def test_resuming_a_finished_run_changes_nothing(capsys):
    folder = tiny_run()
    before = {path: path.read_bytes() for path in folder.iterdir() if path.name != "summary.json"}
    summary = summary_of(folder)
    assert resume(folder)["eval_return"] == summary["eval_return"] and "already finished" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in folder.iterdir() if path.name != "summary.json"} == before
    assert summary_of(folder)["wall_seconds"] == summary["wall_seconds"]


def test_what_a_resume_refuses():
    folder = tiny_run(gamma=0.9)
    assert "--gamma (was 0.9" in refusal(resume, folder, "--gamma", 0.99)
    assert "--vf-coef" in refusal(resume, tiny_run(vf_coef=1, runs_dir="other"), "--vf-coef", continuous.Args().vf_coef)
    assert "--seed" in refusal(resume, folder, "--seed", 2)
    assert "at step 96, so --total-timesteps" in refusal(resume, folder, "--total-timesteps", 64)
    assert "ppo_continuous_action.py" in refusal(resume, folder, script=ppo)
    assert "copy it" in refusal(resume, folder / "best.pt")
    with lock_folder(folder):
        assert "in use" in refusal(resume, folder, "--total-timesteps", 128)
    assert summary_of(folder)["status"] == "finished"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_prints_a_command_that_resumes_it(number):
    process = start(MAIN, *tiny_flags(total_timesteps=6400, checkpoint_interval=0, num_threads=2))
    while not process.stdout.readline().startswith("step "):
        assert process.poll() is None
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number and "Traceback" not in output
    assert workers and not any(worker.is_running() for worker in workers)
    assert summary_of(only_run())["status"] == "interrupted" and checkpoint_of(only_run())["global_step"] > 0
    command = shlex.split(summary_of(only_run())["resume_command"])
    assert shlex.split(output.splitlines()[-1]) == command
    assert command[:3] == ["python", "-m", "cleanrl.ppo_continuous_action"]
    total = checkpoint_of(only_run())["global_step"] + 64
    args = parse_args(continuous.Args, [*command[3:], f"--total-timesteps={total}"])
    assert continuous.train(args)["global_step"] == total
    assert_one_clean_curve(only_run(), 32)


def test_after_a_kill_the_steps_past_the_checkpoint_are_not_doubled():
    kwargs = {"length": 3, "fault": "kill", "fault_at": 90}
    flags = tiny_flags(env_id="toy_envs:Counter-v0", env_kwargs=kwargs, total_timesteps=256, checkpoint_interval=96)
    python(MAIN, *flags, "--eval-interval", 32, status=-signal.SIGKILL)
    assert checkpoint_of(only_run())["global_step"] == 96 and scalars(only_run(), "charts/SPS")[-1][0] == 160
    with next(only_run().glob("events.*")).open("ab") as events:
        events.write(b"\x30\0\0\0\0\0\0\0torn")
    assert resume(only_run())["global_step"] == 256
    assert_one_clean_curve(only_run(), 32)


def test_workers_end_when_their_parent_is_killed():
    process = start(MAIN, *tiny_flags(total_timesteps=10**8, num_threads=2))
    workers = wait_for(lambda: list(Path().glob("runs/*/config.json")) and psutil.Process(process.pid).children())
    process.kill()
    process.communicate(timeout=60)  # returns only when the workers have let go of the pipe
    assert wait_for(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("observation", "an observation that is NaN"),
        ("reward", "a reward that is NaN"),
        ("huge", "the loss became NaN"),
        ("raise", "ZeroDivisionError: the simulator broke"),
        ("raise in worker", "ZeroDivisionError: the simulator broke"),
        ("kill worker", "worker died"),
    ],
)
def test_a_fault_stops_the_run_and_leaves_the_last_good_update(fault, cause):
    with pytest.raises(RunError, match=cause):
        threads = 2 if "worker" in fault else 1
        tiny_run(env_id="Counter-v0", env_kwargs={"fault": fault}, norm_reward=False, num_threads=threads)
    checkpoint = checkpoint_of(only_run())
    assert (summary_of(only_run())["status"], checkpoint["global_step"]) == ("failed", 64)
    assert all(
        value.isfinite().all() for value in [*checkpoint["agent"].values(), checkpoint["obs_normalizer"]["mean"]]
    )
    assert resume(only_run())["status"] == "finished"


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    folder = tiny_run()
    before = (folder / "checkpoint.pt").read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    result = python(MAIN, "--resume", folder, "--total-timesteps", 192, preexec_fn=limit_file_size, status=1)
    assert "Free some space" in result.stderr and "at step 96" in result.stderr and "Traceback" not in result.stderr
    assert (folder / "checkpoint.pt").read_bytes() == before and not list(folder.glob(".partial*"))
    assert resume(folder, "--total-timesteps", 192)["status"] == "finished"
    assert_one_clean_curve(folder, 32)


def test_checkpoints_are_written_by_the_clock(monkeypatch):
    saved, save = [], checkpoints.save
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        checkpoints, "save", lambda value, path: (saved.append(value["global_step"]), save(value, path))
    )
    tiny_run()
    assert set(saved) == {32, 64, 96}


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_damaged_foreign_and_newer_files_are_told_apart():
    folder, path = tiny_run(), Path("other.pt")
    data, checkpoint = (folder / "checkpoint.pt").read_bytes(), checkpoint_of(folder)
    weights = data.index(checkpoint["agent"]["critic.0.weight"].numpy().tobytes())
    for damaged in (b"", data[: len(data) // 2], data[:weights] + b"oops" + data[weights + 4 :]):
        path.write_bytes(damaged)
        assert "is damaged" in refusal(load_checkpoint, path)
    for value, cause in [
        (checkpoint["agent"], "not a checkpoint of this library"),
        (checkpoint | {"metrics": Payload()}, "not a checkpoint of this library"),
        (checkpoint | {"format_version": 2}, "newer format"),
        ({"format_version": 1}, "is damaged"),
    ]:
        torch.save(value, path)
        assert cause in refusal(load_checkpoint, path)
    assert "not a checkpoint" in refusal(load_checkpoint, folder / "config.json") and not Path("ran").exists()
