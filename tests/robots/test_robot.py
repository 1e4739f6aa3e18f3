"""`Robot`, on a block that slides along a rail, whose motion is known."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from helpers import (
    ALL_SCRIPTS,
    MAIN,
    checkpoint_of,
    continuous,
    events_of,
    python,
    refusal,
    scalars,
    summary_of,
    tiny_args,
    tiny_flags,
    tiny_run,
)

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.robots import Robot
from cleanrl_utils.robots.reach import Reach

RAIL = """<mujoco><option gravity="0 0 0" timestep="0.002"/><worldbody>
  <body><joint name="rail" type="slide" axis="1 0 0" range="-5 5"/><geom size="0.1" mass="2"/></body>
</worldbody><actuator>{}</actuator></mujoco>"""
MOTOR = '<motor joint="rail" gear="4" ctrlrange="-3 3"/>'


class Block(Robot):
    model = RAIL.format(MOTOR)
    max_episode_steps = 20
    sensor_noise = {"place": 0.1}
    noise = 0

    def observe(self):
        return {"place": self.positions, "age": self.age}

    def observe_for_critic(self):
        return {"speed": self.velocities}

    def rewards(self):
        return {"far": self.positions, "alive": 1.0}


class Exploding(Block):
    """Its fifth step is given a speed that no simulation survives."""

    def advance(self):
        self.sim.qfrc_applied[:, 0] = np.where(self.age == 4, 1e30, 0)


def after(env, action, steps):
    env.reset(seed=0)
    return [env.step(np.full((env.num_envs, 1), action)) for _ in range(steps)][-1]


def test_a_torque_is_in_newtons_whatever_the_gear():
    env = Block(control="torque")
    assert env.single_action_space == gym.spaces.Box(-12, 12, (1,))
    obs, reward, *_, info = after(env, 6.0, 10)
    assert obs["speed"].item() == pytest.approx(6 / 2 * 0.2)
    assert obs["place"].item() == pytest.approx(6 / 2 * 0.2**2 / 2, rel=0.02)
    assert reward.item() == pytest.approx(1 + obs["place"].item()) and list(info["rewards"]) == ["far", "alive"]
    assert after(env, 100.0, 10)[0]["speed"].item() == pytest.approx(12 / 2 * 0.2)


@pytest.mark.parametrize(
    "actuator",
    [
        MOTOR,
        '<motor joint="rail" gear="-4" ctrlrange="-3 3"/>',
        '<motor joint="rail"/>',
        '<position joint="rail" kp="10" kv="4" gear="2"/>',
        '<position joint="rail" kp="40" kv="16" timeconst="0.05"/>',
        '<general joint="rail" gainprm="0.4" biastype="affine" biasprm="0 -40 -16" ctrlrange="0 255"/>',
    ],
)
def test_a_target_is_in_the_joints_own_unit(actuator):
    env = Block(model=RAIL.format(actuator), max_episode_steps=500)
    assert after(env, 0.5, 250)[0]["place"].item() == pytest.approx(0.5, abs=1e-3)
    if "motor" not in actuator:
        assert (env.kp.item(), env.kd.item()) == (40, 16)


def test_lagged_readings_are_one_substep_old():
    now, late = (after(Block(control="torque", lagged=lagged), 6.0, 10)[0]["speed"].item() for lagged in (False, True))
    assert now - late == pytest.approx(6 / 2 * 0.002, rel=1e-3)


def test_native_control_is_a_loop_over_plain_mujoco():
    model = mujoco.MjModel.from_xml_string(xml := RAIL.format('<velocity joint="rail" kv="3" ctrlrange="-2 2"/>'))
    data = mujoco.MjData(model)
    data.ctrl[:] = 1.5
    mujoco.mj_step(model, data, 70)
    assert after(Block(model=xml, control="native"), 1.5, 7)[0]["place"].item() == np.float32(data.qpos[0])


@pytest.mark.parametrize(
    ("change", "speed"), [({"mass": 4}, 0.15), ({"gains": 0.5}, 0.3), ({"delay": 0.05}, 0.45), ({"rate": 25}, 1.2)]
)
def test_each_disturbance_does_what_newton_says(change, speed):
    assert after(Block(control="torque", **change), 6.0, 10)[0]["speed"].item() == pytest.approx(speed)


def test_friction_stops_a_sliding_box_as_coulomb_says():
    xml = (
        RAIL.format(MOTOR)
        .replace('gravity="0 0 0"', 'cone="elliptic"')
        .replace(
            "<worldbody>",
            '<worldbody><geom type="plane" size="0 0 1" pos="0 0 -1" friction="0.2"/>'
            '<body pos="0 0 -0.99"><freejoint/><geom type="box" size="0.2 0.2 0.01" friction="0.4"/></body>',
        )
    )

    class Sliding(Block):
        def start(self, ids):
            self.sim.qvel[ids, 0] = 2

    for factor in (0.5, 1):
        after(env := Sliding(model=xml, friction=factor), 0.0, 10)
        assert 2 - env.sim.qvel[0, 0] == pytest.approx(0.4 * factor * 9.81 * 0.2, rel=0.1)


def test_ranges_are_drawn_anew_for_each_episode_and_do_not_add_up():
    env = Block(num_envs=200, control="torque", mass=(1, 3))
    masses = [0.6 * 2 / after(env, 6.0, 10)[0]["speed"] for _ in range(2)]
    assert 2 <= masses[0].min() < 2.2 and 5.8 < masses[0].max() <= 6 and np.array_equal(*masses)
    before = env.sim.expand("body_mass").copy()
    env.reset(options={"reset_mask": np.arange(200) < 50})
    assert ((env.sim.expand("body_mass") != before)[:, 1] == (np.arange(200) < 50)).all()


def test_pushes_and_noise_have_their_sizes():
    env = Block(num_envs=2000, control="torque", push=0.5, push_interval=0.1, noise=2)
    obs = after(env, 0.0, 1)[0]
    assert np.count_nonzero(obs["speed"]) / 2000 == pytest.approx(0.2, abs=0.03)
    assert 0.48 < np.abs(obs["speed"]).max() <= 0.5
    error = obs["place"] - env.positions
    assert np.abs(error).max() <= 0.2001 and error.std() == pytest.approx(0.2 / 3**0.5, rel=0.05)
    assert np.array_equal(obs["speed"], np.float32(env.velocities))


def test_a_seed_gives_one_episode_in_any_batch_and_on_any_threads():
    def episode(seeds, index, threads):
        env = Reach(num_envs=len(seeds), num_threads=threads, push=1, push_interval=0.1)
        env.reset(seed=seeds)
        return [gym.spaces.flatten(env.observation_space["positions"], env.step(env.action)[0]["positions"])[
            3 * index : 3 * index + 3].tolist() for _ in range(40)]  # fmt: skip

    assert episode([7], 0, 1) == episode([3, 7, 9], 1, 2) != episode([3, 7, 9], 0, 2)


def test_it_resets_in_the_next_step_as_gymnasium_expects():
    env = gym.wrappers.vector.RecordEpisodeStatistics(Block(num_envs=2, max_episode_steps=3))
    env.reset(seed=0)
    steps = [env.step(np.zeros((2, 1))) for _ in range(7)]
    assert [step[0]["age"][0, 0] for step in steps] == [1, 2, 3, 0, 1, 2, 3]
    assert [step[4]["episode"]["r"][0] for step in steps if step[3][0]] == [3, 3]
    assert all(step[0] in env.observation_space for step in steps)


@pytest.mark.parametrize("name", ["ppo_continuous_action", "ppo_replay", "ppo_qrnn", "ppo_structured"])
def test_each_script_charts_the_terms_and_hides_the_critics_entries(name):
    script = ALL_SCRIPTS[name]
    folder = tiny_run(script, env_id=f"{__name__}:Block", eval_episodes=3)
    assert {"info/rewards.far", "info/rewards.alive", "info/divergences"} <= set(events_of(folder).Tags()["scalars"])
    assert checkpoint_of(folder)["config"]["critic_only_keys"] == ["speed"]
    assert script.load_policy(folder).act({"place": np.zeros(1), "age": np.zeros(1)}).shape == (1,)
    assert script.train(script.Args(resume=str(folder), total_timesteps=128))["global_step"] == 128


def test_a_resume_may_repeat_the_typed_keys_to_which_the_robot_added_its_own():
    flags = {"env_id": "ArmReach-v0", "critic_only_keys": ("velocities",)}
    folder = tiny_run(**flags, total_timesteps=32)
    tiny_run(**flags, total_timesteps=64, resume=str(folder))
    saved = checkpoint_of(folder)
    assert (saved["global_step"], saved["config"]["critic_only_keys"]) == (64, ["velocities", "masses"])
    assert "cannot change" in refusal(tiny_run, resume=str(folder), **flags | {"critic_only_keys": ("positions",)})


def test_a_diverged_step_is_counted_and_never_learned_from(monkeypatch, capsys):
    seen, loss = [], continuous.ppo_loss
    monkeypatch.setattr(continuous, "ppo_loss", lambda agent, *rest: seen.append(rest[0].obs) or loss(agent, *rest))
    folder = tiny_run(env_id=f"{__name__}:Exploding", norm_obs=False, stagger_episodes=False)
    obs = torch.cat(seen)
    assert set(obs[:, 1].tolist()) == {0, 1, 2, 3} and obs.abs().max() < 10
    assert scalars(folder, "info/divergences")[-1][1] > 12 and "diverged" in capsys.readouterr().err
    assert checkpoint_of(folder)["env_states"] == [[{"divergences": 2 * (48 // 5)}]]
    assert abs(summary_of(folder)["eval_return"] - 4) < 0.5 and not list(folder.parent.parent.glob("*.TXT"))


def test_a_model_that_always_diverges_stops_the_run():
    with pytest.raises(RunError, match="substeps"):
        tiny_run(env_id=f"{__name__}:Block", env_kwargs={"max_velocity": 1e-9})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fricton": 1}, "fricton"),
        ({"friction": [2, 1]}, "lower end first"),
        ({"friction": "icy"}, "argument friction takes"),
        ({"mass": 0}, "mass must be above 0"),
        ({"mass": None}, "mass needs a value"),
        ({"control": "speed"}, "position, torque, native"),
        ({"stiffness": [1, 2]}, "each of the 1 actuators"),
        ({"keyframe": "home"}, "no key named home"),
        ({"model": "nowhere.xml"}, "no model file"),
        ({"model": "<mujoco><oops/></mujoco>"}, "MuJoCo cannot load"),
        ({"model": RAIL.format("")}, "no actuators"),
        ({"model": RAIL.format('<velocity joint="rail"/>')}, 'control="native"'),
        ({"model": RAIL.format('<motor joint="rail"/>'), "control": "torque"}, "forcerange"),
        ({"model": RAIL.format(MOTOR).replace('range="-5 5"', "")}, "action_range"),
    ],
)
def test_bad_arguments_are_refused_before_a_folder(arguments, message, tmp_path):
    assert message in refusal(tiny_run, env_id=f"{__name__}:Block", env_kwargs=arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"observe": lambda self: self.positions}, "must return a dict"),
        ({"observe": lambda self: {"place": np.zeros(3)}}, "a row for each of the 2"),
        ({"rewards": lambda self: {"far": np.zeros((2, 3))}}, "one number for each"),
        ({"rewards": Robot.rewards}, "has no rewards()"),
        ({"observe_for_critic": lambda self: {"age": self.age}}, "both give age"),
        ({"sensor_noise": {"plaec": 1}}, "names plaec"),
    ],
)
def test_mistakes_in_a_task_are_named(methods, message):
    assert message in refusal(type("Mine", (Block,), methods), num_envs=2)


def test_the_time_limit_of_the_command_line_may_be_the_longer():
    folder = tiny_run(env_id=f"{__name__}:Block", max_episode_steps=30, stagger_episodes=False)
    assert {length for _, length in scalars(folder, "charts/episodic_length")} == {30}


def test_a_refusal_exits_with_2_and_a_users_error_shows_its_line(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from cleanrl_utils.robots.reach import Reach\n"
        "class Mine(Reach):\n"
        "    def rewards(self):\n"
        "        return {'x': 1 / 0}\n"
    )
    assert "1 / 0" in python(MAIN, *tiny_flags(env_id="mine.py:Mine"), status=1).stderr
    refused = python(MAIN, *tiny_flags(env_id="Walk-v0", env_kwargs={"model": "mine.py"}), status=2).stderr
    assert "MuJoCo cannot load" in refused and "Traceback" not in refused


def test_the_arm_learns_to_reach():
    args = tiny_args(env_id="ArmReach-v0", num_envs=64, num_steps=16, num_minibatches=4, update_epochs=6, gamma=0.9)
    args.total_timesteps, args.eval_episodes, args.eval_max_steps = 50_000, 50, None
    assert continuous.train(args)["eval_success_rate"] > 0.5
