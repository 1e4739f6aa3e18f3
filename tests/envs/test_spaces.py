"""How a task's spaces are read: images and tables, whole numbers, and sizes that cannot work."""

import shutil
from pathlib import Path

import numpy as np
import odd
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import DATA, continuous, ppo, ppo_qrnn, refusal, summary_of, tiny_args, tiny_run

from cleanrl import ppo_replay, ppo_structured
from cleanrl_utils import evaluate
from cleanrl_utils.base.files import import_file
from cleanrl_utils.config import checks
from cleanrl_utils.spaces.images import given_layouts, likely_layouts


def run(script, env_id="odd:Shaped", **flags):
    return tiny_run(script, env_id=env_id, total_timesteps=32, **flags)


@pytest.mark.parametrize(
    ("space", "layouts"),
    [
        (Box(0, 255, (210, 160, 3), np.uint8), "hwc"),
        (Box(0, 255, (12, 60, 80), np.uint8), "chw"),
        (Box(0, 1, (7, 7, 20), np.int64), "hwc"),
        (Box(0, 1, (2, 96, 96, 3)), "chwc"),
        (Box(0, 1, (6, 7, 20), np.uint8), "hwc chw"),
        (Box(0, 1, (20, 7, 6), np.uint8), "hwc chw"),
        (Box(0, 1, (14, 10, 9), np.uint8), "hwc chw"),
        (Box(0, 1, (10, 10, 10), bool), "hwc chw"),
        (Box(-1, 1, (6, 7), np.int8), "hw"),
        (Box(0, 1, (64, 64)), "hw"),
        (Box(0, 1, (50, 16)), "hw vector"),
        (Box(-np.inf, np.inf, (50, 16)), "vector"),
        (Box(0, np.tile(np.arange(1, 21), (20, 1)), dtype=np.int64), "vector"),
        (Box(0, 1, (4, 2, 30)), "vector"),
        (Discrete(3), "vector"),
    ],
)
def test_what_a_space_suggests(space, layouts):
    assert likely_layouts(space) == layouts.split()


def test_a_layout_is_for_the_entries_that_it_names_or_fits():
    entries = {"board": Box(0, 1, (6, 7, 20)), "map": Box(0, 1, (20, 7, 6)), "prices": Box(0, 1, (50, 16))}
    given = given_layouts(entries, ["map=chw", "HWC", "prices=vector"])
    assert given == {"board": "hwc", "map": "chw", "prices": "vector"}
    assert "a letter for each axis" in refusal(given_layouts, entries, ["whc"])
    assert "board (6, 7, 20)" in refusal(given_layouts, entries, ["prices=hwc"])
    assert "flattens" in refusal(run, ppo, env_kwargs={"shape": [6, 7, 20]}, read_as=("hwc",))


@pytest.mark.parametrize(("script", "shape"), [(ppo_structured, [6, 7, 20]), (ppo_qrnn, [36, 40, 44])])
def test_an_ambiguous_shape_is_refused_until_its_layout_is_given(script, shape, capsys):
    assert "--read-as obs=hwc or --read-as obs=chw" in refusal(run, script, env_kwargs={"shape": shape})
    assert not Path("runs").exists()
    folder = run(script, env_kwargs={"shape": shape}, read_as=("hwc",))
    assert f"image{shape} as hwc" in capsys.readouterr().out
    policy = script.load_policy(folder)
    assert next(each for each in policy.modules() if isinstance(each, torch.nn.Conv2d)).in_channels == shape[2]
    assert policy.act(np.zeros(shape, np.uint8)) in (0, 1)


@pytest.mark.parametrize("name", ["unread-mask", "mask-entry"])
def test_a_released_scripts_copy_reads_a_task_as_its_run_did(name):
    shutil.unpack_archive(DATA / f"97e4669/runs/ppo_structured-{name}.zip", "old")
    copy = import_file(Path(shutil.copy("old/ppo_structured.py", ".")))
    request = evaluate.Args(run_dir="old", script=copy.__file__, env_id="odd:ReadAnew", episodes=2)
    assert evaluate.evaluate(request).mean == pytest.approx(summary_of(Path("old"))["eval_return"])
    assert copy.train(copy.Args(resume="old", total_timesteps=96))["global_step"] == 96
    assert evaluate.evaluate(request).mean == pytest.approx(summary_of(Path("old"))["eval_return"])


@pytest.mark.parametrize(("script", "nested"), [(ppo, False), (ppo_qrnn, False), (ppo_structured, True)])
def test_a_box_of_integers_is_trained_as_choices(script, nested):
    folder, env = run(script, "odd:Orders", env_kwargs={"nested": nested}), odd.Orders(nested)
    policy, obs, total = script.load_policy(folder), env.reset()[0], 0
    for _ in range(4):
        obs, reward, *_ = env.step(policy.act(obs))  # which asserts that the action is in its space
        total += reward
    assert total == summary_of(folder)["eval_return"]


def test_whole_numbers_that_cannot_be_choices_are_refused():
    assert "Use ppo.py" in refusal(run, continuous, "odd:Orders")
    unbounded = type("Unbounded", (odd.Pays,), {"action_space": Box(-np.inf, np.inf, (2,), np.int64)})
    assert "Narrow the bounds" in refusal(ppo.train, tiny_args(ppo), env=unbounded)


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        (ppo, {"env_kwargs": {"choices": 10**9}}, "1,000,000,000 outputs"),
        (ppo_structured, {"env_kwargs": {"choices": 10**9}}, "1,000,000,000 outputs"),
        (ppo_structured, {"frame_stack": 10**4, "env_kwargs": {"shape": [64, 64, 3]}}, "Lower --frame-stack"),
        (ppo, {"hidden_sizes": (10**5, 10**5)}, "--hidden-sizes"),
        (ppo_structured, {"env_kwargs": {"shape": [2160, 3840, 3]}, "num_envs": 8}, "The rollout buffer, 128 steps"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_its_cause(script, flags, words, monkeypatch):
    monkeypatch.setattr(checks, "memory_limit", lambda: 2 * 10**9)
    assert words in refusal(tiny_run, script, env_id="odd:Shaped", total_timesteps=128, **flags)
    assert not Path("runs").exists()


def test_an_observation_too_wide_to_flatten_is_refused():
    wide = type("Wide", (odd.Toy,), {"observation_space": Discrete(10**10), "look": lambda self: 0})
    assert "10,000,000,000 numbers" in refusal(ppo.train, tiny_args(ppo), env=wide)


@pytest.mark.parametrize(
    ("script", "env_id", "flag", "size"),
    [
        (ppo_structured, "CameraReach-v0", "--image-channels", "100000"),
        (ppo_replay, "Pendulum-v1", "--frame-stack", "1e6"),
        (ppo_replay, "Pendulum-v1", "--replayed-states", "1e12"),
    ],
)
def test_a_size_that_no_machine_holds_exits_with_2_and_names_its_flag(script, env_id, flag, size, capsys):
    with pytest.raises(SystemExit, match="2"), script.exit_on_error():
        script.train(script.parse_args(script.Args, ["--env-id", env_id, flag, size]))
    assert flag in capsys.readouterr().err and not Path("runs").exists()
