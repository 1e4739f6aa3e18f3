"""What Walk-v0 finds in a model, and how it judges an episode."""

import json
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from bodies import MOTOR, SERVO, creature
from helpers import continuous, need_opengl, python, refusal, tiny_run

from cleanrl_utils import export, render
from cleanrl_utils.robots.legs import alternating_gait
from cleanrl_utils.robots.walk import Walk
from cleanrl_utils.sweep import traces

OURS = Path(Walk.model).read_text()
GYMNASIUMS = Path(gym.__file__).parent / "envs/mujoco/assets"
IDEAL = {"friction": 1, "mass": 1, "gains": 1, "push": 0, "noise": 0}


def standing(env, steps):
    env.reset(seed=0)
    return [env.step(np.tile(env.home_positions, (env.num_envs, 1))) for _ in range(steps)]


@pytest.mark.parametrize(
    ("legs", "size", "actuator", "sprawls"),
    [(3, 1, SERVO, True), (4, 2, MOTOR, False), (4, 0.2, SERVO, False), (6, 0.5, MOTOR, True), (8, 1, SERVO, True)],
)
def test_any_number_of_legs_at_any_size_is_found_and_stands(legs, size, actuator, sprawls):
    env = Walk(model=creature(legs, size, actuator, sprawls), command=(0, 0, 0), **IDEAL)
    obs, _, fell, _, info = standing(env, 100)[-1]
    assert obs["foot_contacts"].tolist() == [[1] * legs] and not fell and info["is_success"]
    assert obs["gravity"][0] == pytest.approx([0, 0, -1], abs=0.1) and not info["rewards"]["bumps"]
    length = float(re.search(r"leg_length ([\d.]+)", "".join(env.describe()))[1])
    assert length / size == pytest.approx(math.hypot(0.18, 0.22) if sprawls else 0.7 * 0.42, rel=0.07)


def test_neighbours_take_turns():
    six = np.array([[x, y, 0] for x in (1, 0, -1) for y in (1, -1)], float)
    assert (alternating_gait(six) == alternating_gait(six)[0]).tolist() == [True, False, False, True, True, False]
    assert (alternating_gait(six[[0, 1, 4, 5]]) == alternating_gait(six[[0, 1, 4, 5]])[0]).tolist() == [1, 0, 0, 1]
    assert sorted(alternating_gait(six[2:4])) == [0, 0.5]


def test_names_order_of_keyframes_and_the_bases_axes_change_nothing():
    lying = '<key qpos="0 0 0.1 0 1 0 0 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6"/>'
    renamed = re.sub("front|rear|shin|trunk|standing|foot", lambda m: m[0][::-1], OURS)
    first = standing(Walk(**IDEAL), 30)[-1][0]
    np.testing.assert_equal(
        standing(Walk(model=renamed.replace("<keyframe>", "<keyframe>" + lying), **IDEAL), 30)[-1][0], first
    )
    turned = OURS.replace("<freejoint/>", '<freejoint/><frame euler="-1.5707963268 0 0">')
    turned = turned.replace("    </body>\n  </worldbody>", "</frame></body></worldbody>").replace(
        "0.3 1 0 0 0", "0.3 1 1 0 0"
    )
    for name, value in standing(Walk(model=turned, **IDEAL), 30)[-1][0].items():
        np.testing.assert_allclose(value, first[name], atol=1e-3)


@pytest.mark.parametrize(
    ("floor", "is_added"),
    [
        ("", True),
        ('<geom type="box" size="1 1 1" pos="5 0 1" conaffinity="1"/>', True),
        ('<geom type="plane" size="0 0 1" pos="0 0 -2" conaffinity="1"/>', False),
        ('<body><geom type="box" size="9 9 0.3" conaffinity="1"/></body>', False),
    ],
)
def test_a_floor_is_added_only_where_there_is_none(floor, is_added):
    env = Walk(model=creature(4, floor=floor), **IDEAL)
    assert ("a floor was added" in env.describe()[0]) == is_added
    assert standing(env, 20)[-1][0]["base_height"].item() == pytest.approx(0.21, abs=0.02)


@pytest.mark.parametrize(("file", "feet"), [("ant.xml", 4), ("humanoid.xml", 2)])
def test_gymnasiums_models_have_their_feet(file, feet):
    assert Walk(model=str(GYMNASIUMS / file)).single_observation_space["foot_contacts"].shape == (feet,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": creature(4, root="")}, "<freejoint/>"),
        ({"model": str(GYMNASIUMS / "hopper.xml")}, "no floating base"),
        ({"model": creature(4, actuator="")}, "no actuators"),
        ({"model": re.sub(r'<position joint="[ab]\d".*?/>', "", creature(4))}, "two driven joints"),
        ({"model": creature(4).replace('pos="0 0 1.0"', 'pos="0 0 1" euler="3.14 0 0"')}, "base lies on the ground"),
        ({"model": creature(4).replace('conaffinity="0"', 'conaffinity="0" contype="0"')}, "collides"),
        ({"base": "front_left_hip"}, "free joint"),
        ({"feet": ["front_left_shn"]}, "Did you mean front_left_shin"),
        ({"feet": ["front_left_hip"]}, "off the ground"),
        ({"gait": [0, 0.5]}, "each of the feet"),
        ({"weights": {"speed": 1}}, "takes velocity"),
        ({"command": [1, 0]}, "3 values"),
    ],
)
def test_a_model_that_cannot_walk_is_refused_with_the_reason(arguments, message):
    assert message in refusal(Walk, **arguments)


def test_what_is_found_can_be_overruled():
    env = Walk(period=0.3, lift=0.02, speed=0.4, turn=0, gait=[0, 0, 0.5, 0.5], heading=90, num_envs=100, **IDEAL)
    assert "period 0.3 s, lift 0.02 m, speed 0.4 m/s, turn 0 rad/s" in env.describe()[2]
    assert np.abs(env.reset(seed=0)[0]["command"]).max(0) == pytest.approx([0.4, 0.2, 0], abs=0.02)
    env.sim.qvel[:, 1] = 1
    env.sim.forward()
    assert env.observe_for_critic()["base_velocity"][0] == pytest.approx([1, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("command", "succeeds"),
    [((0.15, 0.15, 0.38), True), ((0.2, 0.2, 0), False), ((0, 0, -0.42), False), ((-0.27, 0, 0), False)],
)
def test_success_goes_by_the_mean_errors(command, succeeds):
    *_, is_last, info = standing(Walk(command=command, max_episode_steps=200, **IDEAL), 200)[-1]
    assert is_last and info["is_success"].item() == succeeds


@pytest.mark.parametrize("size", [0.2, 1])
def test_standing_still_fails_on_nearly_all_commands(size):
    env = Walk(model=creature(4, size), num_envs=500)
    env.reset(seed=0)
    commands = env._commands[:, : math.ceil(env.max_episode_steps / env._hold)]
    errors = np.stack([np.hypot(commands[..., 0], commands[..., 1]).mean(1), np.abs(commands[..., 2]).mean(1)], 1)
    assert (errors < env._tolerance).all(1).mean() < 0.05


def test_a_fall_ends_the_episode_as_a_failure_and_never_pays():
    env = Walk(command=(0, 0, 0), tolerance=(9, 9), **IDEAL)
    env.reset(seed=0)
    env.sim.qvel[0, 2:4] = 2, 20
    while not (step := env.step(env.action))[2]:
        assert step[1] > -1e-9 and env.age < 20
    assert not step[4]["is_success"]


def test_a_model_file_as_windows_saves_it(tmp_path):
    (tmp_path / "my robot.XML").write_bytes(b"\xef\xbb\xbf" + OURS.replace("\n", "\r\n").encode())
    assert Walk(model="my robot.XML").describe() == Walk().describe()


def test_an_edit_of_the_model_is_noticed(capsys):
    Path("my robot.xml").write_text(OURS)
    folder = tiny_run(env_id="Walk-v0", env_kwargs={"model": "my robot.xml"})
    code = traces.code_of(["python", "train.py", "--env-kwargs", '{"model": "my robot.xml"}'])
    Path("my robot.xml").write_text(OURS.replace('kp="40"', 'kp="50"'))
    continuous.train(continuous.Args(resume=str(folder), total_timesteps=128))
    assert "has changed" in capsys.readouterr().err and traces.edited(code) == ["my robot.xml"]


def test_video_and_the_3d_page(monkeypatch):
    need_opengl()
    monkeypatch.setattr(render, "build_page", json.dumps)
    folder = tiny_run(env_id="Walk-v0", eval_max_steps=4)
    render.render(render.Args(run_dir=str(folder), out="page.html"))
    page = json.loads(Path("page.html").read_text())
    assert page["dt"] == 0.02 and len(page["episodes"][0]["rewards"]) == 5 and page["episodes"][0]["follow"] == 1
    assert "black" not in python("-m", "cleanrl_utils.render", folder, "--out", "walk.gif", "--video-size", 64).stderr


def test_the_exported_file_says_what_it_takes_and_gives(capsys):
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    export.export(export.Args(run_dir=str(tiny_run(env_id="Walk-v0")), named_inputs=True))
    session = runtime.InferenceSession("policy.onnx")
    interface = json.loads(session.get_modelmeta().custom_metadata_map["interface"])
    assert [each.name for each in session.get_inputs()] == list(interface["units"]) == list(Walk.units)
    assert (interface["rate_hz"], interface["stiffness"], interface["actuators"][2]) == (
        50,
        [40] * 12,
        "front_left_knee",
    )
    obs, _ = Walk().reset(seed=0)
    (targets,) = session.run(None, {name: obs[name] for name in Walk.units})
    assert targets[0] == pytest.approx(interface["standing_pose"], abs=0.2) and "rate_hz: 50" in capsys.readouterr().out
