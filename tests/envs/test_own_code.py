"""Environments and wrappers that users bring: how they are named, and what is refused."""

import functools
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import own_envs
import pytest
import torch
from helpers import (
    MAIN,
    ROOT,
    checkpoint_of,
    continuous,
    need_opengl,
    ppo,
    ppo_atari,
    ppo_qrnn,
    python,
    refusal,
    same_weights,
    scalars,
    summary_of,
    tiny_args,
    tiny_flags,
    tiny_run,
)
from moviepy import VideoFileClip

from cleanrl_utils import evaluate
from cleanrl_utils.base.errors import RunError
from cleanrl_utils.envs.build import make_batch, process_count
from cleanrl_utils.store.resolve import parse_args


def evaluated(folder, **flags):
    return evaluate.evaluate(evaluate.Args(run_dir=str(folder), **{"episodes": 1} | flags))


def test_a_class_is_the_same_task_by_module_by_file_and_as_an_object():
    shutil.copy(ROOT / "tests/toy_envs.py", "my toys.py")
    Path("my toys.py").write_text(Path("my toys.py").read_text().partition("for toy in")[0])
    first = tiny_run(env_id="toy_envs:Patience")
    by_file = tiny_run(env_id="my toys.py:Patience")
    passed = Path(continuous.train(tiny_args(), env=lambda: sys.modules["toy_envs"].Patience())["run_dir"])
    assert same_weights(first, by_file) and same_weights(first, passed)
    assert "never allowed to import" in refusal(evaluated, by_file)
    assert "--env-id path/file.py:Name" in refusal(evaluated, passed)
    assert evaluated(passed, env_id="my toys.py:Patience").mean == summary_of(passed)["eval_return"]


def test_a_run_on_a_passed_factory_resumes_only_with_it():
    factory = functools.partial(own_envs.Aim, shift=0.5)
    folder = continuous.train(tiny_args(), env=factory)["run_dir"]
    longer = continuous.Args(resume=folder, total_timesteps=128)
    assert "env=" in refusal(continuous.train, longer)
    assert continuous.train(longer, env=factory)["global_step"] == 128
    assert "env=MyEnv" in refusal(continuous.train, tiny_args(), env=own_envs.Aim())


def test_a_checkpoint_cannot_have_a_librarys_function_called():
    folder = tiny_run()
    for change in ({"env_id": "os:mkdir", "env_kwargs": {"path": "made"}}, {"wrappers": {"os.mkdir": {}}}):
        checkpoint = checkpoint_of(folder, "best.pt")
        checkpoint["config"] |= change
        torch.save(checkpoint, folder / "checkpoint.pt")
        assert "If you trust" in refusal(continuous.train, continuous.Args(resume=str(folder), total_timesteps=128))
        assert "If you trust" in refusal(evaluated, folder)
    assert not Path("made").exists()


def test_a_tuple_reaches_the_environment_and_survives_a_resume():
    args = parse_args(continuous.Args, ["--env-kwargs", "{'pair': (1, 2)}"])
    folder = tiny_run(env_id="own_envs:Aim", env_kwargs=args.env_kwargs)  # Aim asserts that it is one
    assert continuous.train(continuous.Args(resume=str(folder), total_timesteps=128))["status"] == "finished"


@pytest.mark.parametrize(
    ("env_id", "words"),
    [
        ("odd:ShortObservation-v0", ["(1,)", "(3,)"]),
        ("odd:IntegerSpace-v0", ["float32", "int64"]),
        ("odd:Sentence-v0", ["order", "FilterObservation"]),
        ("odd:OldReset-v0", ["old gym API", "Shimmy"]),
        ("own_envs:Aimm", ["Did you mean Aim"]),
        ("nowhere.py:Aim", ["does not exist"]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_faulty_environment_is_refused_before_there_is_a_folder(env_id, words):
    message = refusal(tiny_run, ppo, env_id=env_id)
    assert all(word in message for word in words) and not Path("runs").exists(), message


def test_copies_must_be_apart_and_alike():
    assert "same environment object" in refusal(tiny_run, env_id="own_envs:always_the_same")
    assert "different spaces" in refusal(tiny_run, env_id="own_envs:Growing")


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(RunError) as error:
        tiny_run(ppo, env_id="odd:Unbuildable-v0")
    assert isinstance(error.value.__cause__, AssertionError) and not Path("runs").exists()


@pytest.mark.parametrize("threads", [1, 2])
def test_an_environment_that_exits_with_0_fails_the_run(threads):
    with pytest.raises(RunError, match="SystemExit"):
        tiny_run(env_id="own_envs:Troubled", env_kwargs={"trouble": "exit"}, num_threads=threads)


def test_workers_may_start_processes_and_repeat_the_global_generator():
    flags = {"env_id": "own_envs:Troubled", "env_kwargs": {"trouble": "child"}, "num_threads": 2}
    assert same_weights(tiny_run(**flags), tiny_run(**flags))
    args = tiny_args(env_id="CartPole-v1", num_threads=2)
    assert [process_count(gym.make("CartPole-v1", render_mode=mode), args) for mode in (None, "rgb_array")] == [2, 1]


def test_wrappers_reach_training_and_evaluation_and_must_be_named_again():
    wrappers = {"own_envs.Doubled": {"factor": 3}, "gymnasium.wrappers.ClipReward": {"max_reward": 2.5}}
    folder = tiny_run(env_id="own_envs:Clock", wrappers=wrappers)
    assert summary_of(folder)["train_return"] == summary_of(folder)["eval_return"] == 7.5
    assert "--wrappers" in refusal(evaluated, folder, env_id="own_envs:Clock")
    assert evaluated(folder, env_id="own_envs:Clock", wrappers=dict.fromkeys(wrappers, {})).mean == 7.5
    stock = tiny_run(wrappers=["gymnasium.wrappers.TimeAwareObservation"])
    assert evaluated(stock).mean == summary_of(stock)["eval_return"]
    assert checkpoint_of(stock)["obs_normalizer"]["mean"].shape == (4,)
    assert "Did you mean ClipReward" in refusal(tiny_run, wrappers=["gymnasium.wrappers.ClipRewards"])


def test_a_wrapper_that_atari_training_would_not_see_is_refused(monkeypatch):
    monkeypatch.setattr(ppo_atari, "make_env", lambda args, make=ppo_atari.make_env: own_envs.Doubled(make(args)))
    assert "evaluation only" in refusal(tiny_run, ppo_atari)


@pytest.mark.parametrize("env_id", ["own_envs:Clock", "own_envs:Clocks"])
def test_stacked_frames_are_oldest_first_and_start_again_with_each_episode(env_id):
    with make_batch(continuous.make_env, tiny_args(env_id=env_id, frame_stack=3, num_envs=1)) as envs:
        envs.reset([1])
        steps = [envs.step(np.zeros((1, 1), np.float32)) for _ in range(4)]
    assert [step.obs[0, ::2].tolist() for step in steps] == [[0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert steps[2].final_obs[0, ::2].tolist() == [1, 2, 3]


def test_an_image_or_a_mask_that_is_not_used_names_the_script_that_would(capsys):
    tiny_run(env_id="own_envs:Camera", total_timesteps=32)
    said = capsys.readouterr().err
    assert "looks like an image" in said and "action mask" in said and "ppo_structured.py" in said
    folder = tiny_run(ppo_qrnn, env_id="own_envs:Camera", frame_stack=2, total_timesteps=32)
    assert "looks like an image" not in capsys.readouterr().err
    assert ppo_qrnn.load_policy(folder).observation_space.shape == (6, 36, 36)


@pytest.mark.parametrize("threads", [1, 2])
def test_info_is_logged_as_a_rollouts_mean(threads, capsys):
    keys = ("time", "terms.miss", "tim")
    folder = tiny_run(env_id="own_envs:Aim", log_info=keys, num_steps=12, num_threads=threads)
    assert [value for _, value in scalars(folder, "info/time")] == [2] * 4
    assert all(0.1 < value < 2 for _, value in scalars(folder, "info/terms.miss"))
    assert "has had tim so far" in capsys.readouterr().err


@pytest.mark.parametrize("kwargs", [{}, {"key": "success"}, {"wrap": True}], ids=str)
def test_a_key_that_is_set_only_on_success_gives_the_true_rate(kwargs, capsys):
    folder = tiny_run(ppo, env_id="odd:Wins-v0", env_kwargs=kwargs, num_steps=64, total_timesteps=128, eval_episodes=99)
    summary = summary_of(folder)
    assert [summary["success_rate"], summary["eval_success_rate"]] == pytest.approx([0.5, 0.5], abs=0.15)
    assert f"success {summary['eval_success_rate']:.0%}" in capsys.readouterr().out
    rates = {evaluated(folder, env_id="odd:Wins-v0", seed=seed).success_rate for seed in range(8)}
    assert rates == {0, 1}


def test_recording_changes_no_observation_and_the_clip_is_visible(monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    folder = tiny_run(ppo, env_id="odd:Lamp-v0", capture_video=True, video_clips=1)
    assert summary_of(folder)["train_return"] == 10 and "SDL_VIDEODRIVER" not in os.environ
    with VideoFileClip(next(Path("videos").rglob("*.mp4"))) as clip:
        assert clip.get_frame(0).mean() > 150


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_every_back_end_reports_dm_controls_limit_and_entries(backend):
    pytest.importorskip(backend, reason="needs the envpool extra")
    with make_batch(continuous.make_env, tiny_args(env_id="dm_control/finger-spin-v0", env_backend=backend)) as envs:
        assert envs.max_episode_steps == 1000 and envs.can_stagger()
        assert list(envs.observation_space.entries()) == ["position", "touch", "velocity"]


def test_envpool_can_be_filmed_and_feels_contacts():
    pytest.importorskip("envpool", reason="needs the envpool extra")
    need_opengl()
    with make_batch(continuous.make_env, tiny_args(env_id="Humanoid-v4", env_backend="envpool")) as envs:
        envs.reset([1, 2])
        forces = [envs.step(np.zeros((2, 17), np.float32)).obs[:, -84:] for _ in range(20)]
        assert envs.observation_space.shape == gym.make("Humanoid-v4").observation_space.shape and np.any(forces)
    filmed = {"capture_video": True, "video_clips": 1, "video_max_frames": 2}
    python(MAIN, *tiny_flags(env_id="dm_control/finger-spin-v0", env_backend="envpool", **filmed))
    assert list(Path("videos").rglob("*.mp4"))


def test_a_task_with_no_limit_is_told_so(capsys):
    tiny_run(env_id="Counter-v0")
    said = capsys.readouterr()
    assert "declares no time limit" in said.err and "--stagger-episodes" not in said.out
