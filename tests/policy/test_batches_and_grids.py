"""Evaluation of several episodes at once, and over a grid of the environment's arguments."""

import json
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from helpers import continuous, ppo, ppo_qrnn, python, refusal, tiny_args, tiny_flags, tiny_run
from PIL import Image

from cleanrl_utils import evaluate
from cleanrl_utils.envs.copies import SideBySide
from cleanrl_utils.policy import grid
from cleanrl_utils.policy.evaluation import evaluate_policy
from cleanrl_utils.policy.trained import PolicyArgs, open_trained

TASKS = {
    "uneven lengths": (ppo, {"env_id": "CartPole-v1"}, ()),
    "masks": (ppo, {"env_id": "Taxi-v4", "max_episode_steps": 15}, ("prob",)),
    "memory": (ppo_qrnn, {"env_id": "CartPoleNoVel-v1"}, ()),
    "frames": (continuous, {"env_id": "Pendulum-v1", "frame_stack": 2, "max_episode_steps": 15}, ()),
    "a robot": (continuous, {"env_id": "ArmReach-v0", "env_kwargs": {"near": 0.3}, "frame_stack": 2}, ("rewards",)),
    "a robot with memory": (ppo_qrnn, {"env_id": "ArmReach-v0", "max_episode_steps": 9}, ()),
    "envpool": (continuous, {"env_id": "InvertedPendulum-v5", "env_backend": "envpool"}, ()),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_batch_plays_the_episodes_of_one_at_a_time(name, monkeypatch):
    script, flags, keys = TASKS[name]
    if name == "envpool":
        pytest.importorskip("envpool", reason="needs the envpool extra")
    monkeypatch.setattr("cleanrl_utils.envs.copies.LARGEST_BATCH", 5)
    trained = open_trained(PolicyArgs(run_dir=str(tiny_run(script, **flags))))
    trained.args.log_info, sizes = keys, []
    with closing(trained.make_env()) as env:
        alone = evaluate_policy(trained.policy, env, 13, 1, 30, info_keys=keys)
    trained.policy.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with closing(SideBySide(trained.make_env, trained.args)) as env:
        together = evaluate_policy(trained.policy, env, 13, 1, 30, info_keys=keys)
    assert sizes[0] >= 5 and together.returns == pytest.approx(alone.returns, rel=1e-4)
    assert (together.successes, together.capped, together.info.keys()) == (
        alone.successes,
        alone.capped,
        alone.info.keys(),
    )
    for key, values in alone.info.items():
        assert together.info[key]["mean"] == pytest.approx(values["mean"], rel=1e-3)


def test_the_last_evaluations_copies_take_the_place_of_trainings(monkeypatch):
    changes = []

    def counted(method, change):
        return lambda *args, **kwargs: changes.append(change) or method(*args, **kwargs)

    monkeypatch.setattr(PendulumEnv, "__init__", counted(PendulumEnv.__init__, 1))
    monkeypatch.setattr(PendulumEnv, "close", counted(PendulumEnv.close, -1))
    tiny_run(env_id="Pendulum-v1", num_envs=16, total_timesteps=512, eval_episodes=10, num_threads=1)
    assert changes.count(1) >= 26 and np.cumsum(changes).max() == 16 and sum(changes) == 0


class Dataset(gym.Env):
    """Each episode is the next item, and pays its number times `scale`, plus `costs["fee"]`."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, scale=1, costs=None, name=""):
        self.item, self.scale, self.costs = 0, scale, costs or {}

    def reset(self, *, seed=None, options=None):
        self.item += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.item * self.scale + sum(self.costs.values())
        return np.zeros(1, np.float32), reward, True, False, {"is_success": reward > 2}


def test_a_users_environment_is_not_copied():
    with closing(SideBySide(continuous.make_env, tiny_args(env_id=f"{__name__}:Dataset"))) as env:
        assert evaluate_policy(lambda obs, deterministic: torch.zeros(1, 1), env, 4, 1).returns == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("words", "axes"),
    [
        ("friction=0.4,1 mass=1,1.5", {"friction": [0.4, 1], "mass": [1, 1.5]}),
        ("friction = 0.4, 1 mass= 1 ,1.5,", {"friction": [0.4, 1], "mass": [1, 1.5]}),
        ("a=.5,1e-3,-2", {"a": [0.5, 0.001, -2]}),
        ("command=[1,0,0],[0, 0, 1]", {"command": [[1, 0, 0], [0, 0, 1]]}),
        ("model=a.xml,b/c.xml on=true,False,null", {"model": ["a.xml", "b/c.xml"], "on": [True, False, None]}),
        ("control=torque", {"control": ["torque"]}),
    ],
)
def test_a_grid_as_people_type_it(words, axes):
    assert grid.read_axes(words.split()) == grid.read_axes([words]) == axes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("friction", "NAME=VALUE"),
        ("friction=", "NAME=VALUE"),
        ("=1", "NAME=VALUE"),
        ("a=0.4 1", "NAME=VALUE"),
        ("a=[1,2", "NAME=VALUE"),
        ("a=1 a=2", "twice"),
        (" ".join(f"{name}=1,2,3,4,5,6" for name in "abcd"), "1,296 points"),
    ],
)
def test_a_grid_that_is_unclear_is_refused(words, message):
    assert message in refusal(grid.read_axes, words.split())


def test_the_grid_is_a_table_and_a_picture(capsys):
    env_id = f"{__name__}:Dataset"
    folder = tiny_run(env_id=env_id, env_kwargs={"costs": {"tax": -1}})
    words = ("scale=1,2", "costs.fee=1,-100", r"name=$\x$")
    args = evaluate.Args(run_dir=str(folder), env_id=env_id, episodes=4, grid=words)
    capsys.readouterr()
    evaluate.main(args)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["scale", "costs.fee", "name", "return", "+-", "success"]
    assert [(float(row[3]), row[5]) for row in rows[1:]] == [(2.5, "50%"), (-98.5, "0%"), (5, "75%"), (-96, "0%")]
    assert Image.open(folder / "grid.png").width > 200
    args.json, args.out = True, "grid.svg"
    evaluate.main(args)
    assert json.loads(capsys.readouterr().out)["grid"][2]["at"] == {"scale": 2, "costs.fee": 1, "name": r"$\x$"}
    assert Path("grid.svg").exists() and "--overwrite" in refusal(evaluate.main, args)
    args.out, args.grid = None, ("scael=1",)
    assert "scael" in refusal(evaluate.main, args)


def test_envpools_own_tasks_are_filmed():
    pytest.importorskip("envpool", reason="needs the envpool extra")
    flags = {"capture_video": True, "video_clips": 1, "video_size": 32, "eval_max_steps": 2}
    result = python(continuous.__file__, *tiny_flags(env_id="PandaPickCube-v1", env_backend="envpool", **flags))
    assert len(list(Path("videos").rglob("*.mp4"))) == 1 and "black" not in result.stderr
