"""`set_progress`, and the state of a VectorEnv, in every script and through workers, processes and a resume."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALL_SCRIPTS, checkpoint_of, continuous, ppo, refusal, scalars, summary_of, tiny_args, tiny_run
from many import in_ranks

from cleanrl_utils import evaluate
from cleanrl_utils.hardware import ranks


class Course(gym.Env):
    """Every step is an episode, and pays the progress that it was told."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    share = -1.0

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def set_progress(self, share):
        self.share = share

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.share, True, False, {"share": self.share}


class Halving(gym.Wrapper):
    def set_progress(self, share):
        self.env.unwrapped.set_progress(share / 2)


class Levels(gym.vector.SyncVectorEnv):
    """Each environment's level rises by its rank's number, plus one, at each step."""

    def __init__(self, num_envs, extra=None):
        super().__init__([Course] * num_envs)
        self.levels, self.extra = np.zeros(num_envs, np.int32), extra

    def step(self, actions):
        self.levels += 1 + ranks.own_rank()
        return super().step(actions)

    def state_dict(self):
        more = {"random": np.random.default_rng(0).bit_generator.state, "pair": (np.float32(1), torch.ones(1))}
        return {"levels": self.levels, "extra": {1} if self.extra else None, **more}

    def load_state_dict(self, state):
        assert state["random"] == np.random.default_rng(0).bit_generator.state and state["pair"] == (1, torch.ones(1))
        assert state["levels"].dtype == np.int32
        self.levels = state["levels"]


def in_processes(num_envs):
    return gym.vector.AsyncVectorEnv([Course] * num_envs, context="fork")


def shares(folder):
    return [round(value, 3) for _, value in scalars(folder, "info/share")]


@pytest.mark.parametrize("name", sorted(ALL_SCRIPTS.keys() - {"ppo_atari"}))
def test_each_rollout_knows_the_progress_after_a_resume_too(name):
    script = ALL_SCRIPTS[name]
    flags = {"env_id": f"{__name__}:Course", "env_kwargs": {"discrete": script is ppo}, "log_info": ("share",)}
    args = tiny_args(script, total_timesteps=128, eval_interval=32, **flags)
    folder = script.train(args, callback=lambda metrics: metrics["global_step"] == 64)["run_dir"]
    assert script.train(script.Args(resume=folder))["eval_return"] == 1
    assert shares(folder) == [0, 0.25, 0.5, 0.75]
    assert evaluate.evaluate(evaluate.Args(run_dir=folder, env_id=flags["env_id"])).mean == 1


@pytest.mark.parametrize(
    ("flags", "scale"),
    [
        ({"env_id": "Course", "num_threads": 2}, 1),
        ({"env_id": "Course", "num_threads": 2, "wrappers": {f"{__name__}:Halving": {}}}, 0.5),
        ({"env_id": "Levels", "wrappers": {"gymnasium.wrappers.vector.ClipAction": {}}}, 1),
        ({"env_id": "in_processes"}, 1),
    ],
    ids=str,
)
def test_it_reaches_workers_wrappers_and_the_environments_of_a_batch(flags, scale):
    folder = tiny_run(**flags | {"env_id": f"{__name__}:{flags['env_id']}"}, log_info=("share",))
    assert shares(folder) == [0, round(scale / 3, 3), round(scale * 2 / 3, 3)]
    assert summary_of(folder)["eval_return"] == scale


def levels_of(folder):
    return [states[0]["levels"]["$numpy"].tolist() for states in checkpoint_of(folder)["env_states"]]


def test_a_batchs_state_goes_on_after_a_resume():
    folder = tiny_run(env_id=f"{__name__}:Levels")
    assert levels_of(folder) == [[48, 48]]
    continuous.train(continuous.Args(resume=str(folder), total_timesteps=128))
    assert levels_of(folder) == [[64, 64]]


def test_a_state_that_no_checkpoint_can_hold_is_refused_at_once(tmp_path):
    assert "['extra'] is a set" in refusal(tiny_run, env_id=f"{__name__}:Levels", env_kwargs={"extra": True})
    assert not list(tmp_path.iterdir())


def train_and_resume():
    folder = continuous.train(tiny_args(env_id=f"{__name__}:Levels", log_info=("share",)))["run_dir"]
    return continuous.train(continuous.Args(resume=folder, total_timesteps=128))["run_dir"]


def test_each_process_has_the_progress_and_a_state_of_its_own(tmp_path):
    folder = tmp_path / in_ranks(2, train_and_resume)[0].result
    assert levels_of(folder) == [[64], [128]] and shares(folder) == [0, 0.333, 0.667, 0.75]
