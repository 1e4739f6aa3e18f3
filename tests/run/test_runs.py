"""What a run writes, and what must not affect it."""

import hashlib
import json
import math
import os
import shlex
import shutil
import time
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    SCRIPTS,
    checkpoint_of,
    continuous,
    environment,
    events_of,
    need_opengl,
    only_run,
    ppo,
    python,
    refusal,
    same_weights,
    scalars,
    summary_of,
    tiny_flags,
    tiny_run,
)

from cleanrl_utils.envs.gym_envs import GymEnvs
from cleanrl_utils.hardware import opengl

LOSSES = ["value_loss", "policy_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac", "explained_variance"]
SIGNS = {
    "losses/grad_norm",
    "charts/top_advantage_share",
    *(f"charts/{tag}" for tag in ["reward_rms", "reward_std", "rewarded_steps", "simulator_share"]),
}
OF_BOXES = {"charts/policy_std", "charts/saturated_actions"}
EXTRA_TAGS = {"ppo_continuous_action": OF_BOXES | {"charts/kl_brake"}, "ppo_qrnn": OF_BOXES}
TAGS = {f"charts/{name}" for name in ("episodic_return", "episodic_length", "train_return", "learning_rate", "SPS")}
TAGS |= {f"losses/{name}" for name in LOSSES} | {"eval/episodic_return", "eval/mean_return"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_run_folder(name):
    script = SCRIPTS[name]
    folder = tiny_run(script, max_episode_steps=8, save_model=True, total_timesteps=100, learning_rate=3e-4)
    config, summary, checkpoint = (
        json.loads((folder / "config.json").read_text()),
        summary_of(folder),
        checkpoint_of(folder),
    )
    assert folder.name.startswith(f"{config['env_id'].replace('/', '_')}__{name}__1__")
    assert set(events_of(folder).Tags()["scalars"]) == TAGS | SIGNS | EXTRA_TAGS.get(name, set())
    assert not (folder / "variants.py").exists()
    assert (folder / f"{name}.py").read_bytes() == Path(script.__file__).read_bytes()
    assert (summary["status"], summary["global_step"]) == ("finished", 96) and summary["versions"]["torch"]
    assert summary["train_return"] == pytest.approx(np.mean([v for _, v in scalars(folder, "charts/episodic_return")]))
    assert scalars(folder, "eval/episodic_return") == [(0, pytest.approx(summary["eval_return"]))]
    assert [v for _, v in scalars(folder, "charts/learning_rate")] == pytest.approx([3e-4, 2e-4, 1e-4])
    assert (checkpoint["format_version"], checkpoint["script"], checkpoint["config"]) == (1, name, config)
    assert checkpoint_of(folder, f"{name}.cleanrl_model").keys() == checkpoint["agent"].keys()
    assert same_weights(folder, Path(script.train(script.Args(config=str(folder / "config.json")))["run_dir"]))


@pytest.mark.parametrize(
    ("limit", "given", "used"), [(None, None, 0.995), (400, None, 0.995), (200, None, 0.99), (200, 0.9, 0.9)]
)
def test_the_default_discount_follows_the_time_limit(limit, given, used):
    folder = tiny_run(env_id="Counter-v0", max_episode_steps=limit, gamma=given)
    assert checkpoint_of(folder)["config"]["gamma"] == used


def test_returns_are_raw_and_each_episode_is_logged_once():
    folder = tiny_run(env_id="Counter-v0", env_kwargs={"length": 3}, num_steps=12, total_timesteps=24)
    assert scalars(folder, "charts/episodic_return") == [(step, 3) for step in (5, 6, 11, 12, 17, 18, 23, 24)]
    assert [value for _, value in scalars(folder, "charts/success_rate")] == [1] * 8
    assert checkpoint_of(folder)["reward_scaler"]["level.count"] == 1  # one for each rollout


@pytest.mark.parametrize("flags", [{}, {"env_id": "GlobalNoise-v0", "max_episode_steps": 7}, {"rpo_alpha": 0.5}])
def test_evaluation_and_checkpoints_do_not_change_the_result(flags):
    plain, watched = tiny_run(eval_episodes=0, **flags), tiny_run(eval_interval=32, checkpoint_interval=32, **flags)
    assert same_weights(plain, watched) and not same_weights(plain, tiny_run(seed=2, **flags))
    torch.testing.assert_close(
        *(checkpoint_of(folder)["obs_normalizer"] for folder in (plain, watched)), rtol=0, atol=0
    )
    evaluations = scalars(watched, "eval/mean_return")
    assert [step for step, _ in evaluations] == [32, 64, 96] and summary_of(plain)["eval_return"] is None
    best = checkpoint_of(watched, "best.pt")
    assert dict(evaluations)[best["global_step"]] == max(value for _, value in evaluations)


def test_the_number_of_cores_does_not_change_the_result():
    flags = {"env_id": "Hopper-v5", "num_envs": 3, "num_steps": 32, "total_timesteps": 192}
    assert same_weights(tiny_run(num_threads=1, **flags), tiny_run(num_threads=2, **flags))


def test_neighbouring_seeds_share_no_environment(monkeypatch):
    seen, reset = [], GymEnvs.reset
    monkeypatch.setattr(GymEnvs, "reset", lambda *args: (seen.append(reset(*args)), seen[-1])[1])
    for seed in (1, 2):
        tiny_run(seed=seed, num_envs=4)
    assert len(np.unique(np.concatenate(seen), axis=0)) == 8


def test_a_loaded_policy_gives_the_same_action_as_training_would():
    folder, obs = tiny_run(), np.array([[0.6, 0.8, -3.0]], np.float32)
    normalizer, policy = continuous.ObsNormalizer((3,), True), continuous.load_policy(folder)
    normalizer.load_state_dict(checkpoint_of(folder)["obs_normalizer"])
    expected = (2 * policy.agent.actor(normalizer(torch.from_numpy(obs)))).item()
    assert [policy(torch.from_numpy(obs)).item() for _ in range(2)] == [expected] * 2


def test_two_runs_in_one_second_get_two_folders(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    folders = {tiny_run(), tiny_run()}
    assert [summary_of(folder)["status"] for folder in folders] == ["finished"] * 2


@pytest.mark.parametrize(
    "flags", [{"num_steps": 1, "num_envs": 4}, {"num_envs": 1, "num_steps": 33, "num_minibatches": 16}]
)
def test_odd_batches_give_finite_losses(flags):
    losses = scalars(tiny_run(**flags), "losses/policy_loss")
    assert losses and all(math.isfinite(value) for _, value in losses)


def test_a_task_that_never_ends_is_still_evaluated(capsys):
    summary = summary_of(tiny_run(env_id="Counter-v0", eval_max_steps=None))
    assert (summary["train_return"], summary["eval_return"]) == (None, 10_000)
    assert capsys.readouterr().out.count("--max-episode-steps") == 2


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "CartPole-v2"])
def test_discrete_tasks_run_by_id(env_id):
    assert summary_of(tiny_run(ppo, env_id=env_id))["status"] == "finished"
    gym.registry.pop("CartPole-v2", None)


def test_a_cleanrl_command_line_with_no_display():
    line = """-m cleanrl.ppo_continuous_action --env-id Pendulum-v1 --exp-name a --ent-coef 0.01 --norm-adv --num-envs 4
        --num-steps 256 --clip-vloss --no-anneal-lr --update-epochs 2 --num-minibatches 32 --torch-deterministic
        --cuda False --target-kl 0.01 --exp-name b --total-timesteps 1024 --tags x --capture-video"""
    variables = {name: value for name, value in environment().items() if not name.startswith(("SDL", "XDG", "WAYLAND"))}
    result = python(
        *shlex.split(line), "--video-max-frames=2", "--eval-episodes=1", env=variables | {"WANDB_TAGS": "y,x"}
    )
    assert only_run().name.startswith("Pendulum-v1__b__1__") and "batch of 1,024, minibatch of 32" in result.stdout
    assert "error" not in result.stderr and list(Path("videos").glob("*/*.mp4"))
    assert checkpoint_of(only_run())["config"]["tags"] == ["x", "y"]


def test_the_rpo_entry_point():
    python("-m", "cleanrl.rpo_continuous_action", *tiny_flags())
    for name in ("rpo_continuous_action.py", "ppo_continuous_action.py", "variants.py"):
        assert (only_run() / name).read_bytes() == (ROOT / "cleanrl" / name).read_bytes()
    assert "__rpo_continuous_action__" in only_run().name and same_weights(only_run(), tiny_run(rpo_alpha=0.5))


def test_a_run_records_the_code_of_its_environment_and_an_edit_on_the_way(capsys):
    shutil.copy(ROOT / "tests/run/awkward.py", mine := Path("mine.py"))
    first = summary_of(folder := tiny_run(env_id="mine.py:Coin", total_timesteps=32))
    assert first["env_sha256"] == hashlib.sha256(mine.read_bytes()).hexdigest()
    mine.write_text(mine.read_text() + "# edited")
    again = continuous.train(continuous.Args(resume=str(folder), env_id="mine.py:Coin", total_timesteps=64))
    assert again["env_sha256"] == f"{first['env_sha256']}+{hashlib.sha256(mine.read_bytes()).hexdigest()}"
    assert again["code_sha256"] == first["code_sha256"] and "has changed" in capsys.readouterr().err


def test_an_edited_copy_trains_an_environment_from_the_working_folder():
    Path("elsewhere").mkdir()
    Path("elsewhere/mine.py").write_text(MAIN.read_text().replace('"silu": nn.SiLU', '"silu": nn.GELU'))
    shutil.copy(ROOT / "tests/toy_envs.py", "my_envs.py")
    python("elsewhere/mine.py", *tiny_flags(env_id="my_envs:Target-v0"), env=os.environ)
    assert only_run().name.startswith("my_envs_Target-v0__mine__1__")
    command = ["-m", "cleanrl_utils.evaluate", only_run(), "--script", "elsewhere/mine.py", "--episodes", 1, "--json"]
    result = python(*command, "--env-id", "my_envs:Target-v0", env=os.environ)
    assert json.loads(result.stdout)["mean"] == summary_of(only_run())["eval_return"]


def test_videos_reach_wandb_once_each_with_no_display():
    need_opengl()
    flags = tiny_flags(env_id="dm_control/lqr-lqr_2_1-v0", video_max_frames=4, video_size=64, eval_max_steps=100)
    output = python(MAIN, *flags, "--track", "--capture-video").stdout
    clips = sorted(Path("videos", only_run().name).iterdir())
    assert [clip.name for clip in clips] == [f"step-{step:09d}.mp4" for step in (32, 64, 96)]
    assert imageio_ffmpeg.count_frames_and_secs(clips[-1])[0] == 4 and "--max-episode-steps" in output
    (offline,) = Path("wandb").glob("offline-run-*")
    logged = sorted(path.read_bytes() for path in offline.glob("files/media/videos/*.mp4"))
    assert logged == sorted(clip.read_bytes() for clip in clips)
    assert b"losses/value_loss" in next(offline.glob("*.wandb")).read_bytes()


def test_tracking_without_a_key_is_one_message(tmp_path):
    variables = environment(WANDB_MODE="online", HOME=str(tmp_path), WANDB_BASE_URL="http://127.0.0.1:9")
    variables |= {"NETRC": str(tmp_path / "netrc")}
    result = python(MAIN, *tiny_flags(), "--track", env=variables, status=2)
    assert result.stderr.count("\n") == 1 and "WANDB_API_KEY" in result.stderr and not Path("runs").exists()


def test_video_without_opengl_names_the_package(monkeypatch):
    monkeypatch.setattr(opengl, "_works", lambda backend: False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    assert "libegl1" in refusal(tiny_run, env_id="Hopper-v5", capture_video=True)
    assert not Path("runs").exists()
