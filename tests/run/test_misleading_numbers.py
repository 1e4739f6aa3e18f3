"""A run's own figures are not led astray by short episodes, and it names an outlier."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from helpers import continuous, scalars, summary_of, tiny_args, tiny_run

from cleanrl import ppo_structured
from cleanrl_utils.envs.vector import Episode, Step
from cleanrl_utils.run import watchers
from cleanrl_utils.run.outliers import Outliers
from cleanrl_utils.run.scores import Scores, oldest_age

AWKWARD = Path(__file__).with_name("awkward.py")
QUICK = {"update_epochs": 1, "num_minibatches": 1, "eval_episodes": 0}


@pytest.mark.parametrize("stagger", [True, False])
def test_short_episodes_neither_stop_a_run_nor_raise_its_return_after_a_resume(stagger):
    flags = {"env_id": f"{AWKWARD}:Coin", "num_envs": 64, "num_steps": 10, "stagger_episodes": stagger}
    folder = tiny_run(**flags, **QUICK, total_timesteps=640 * 14, target_return=0.9)
    before = summary_of(folder)
    assert before["stop_reason"] == "total_timesteps" and abs(before["train_return"]) < 0.3
    assert before["success_rate"] == pytest.approx((1 + before["train_return"]) / 2)
    after = continuous.train(continuous.Args(resume=str(folder), env_id=flags["env_id"], total_timesteps=640 * 17))
    assert after["train_return"] == before["train_return"]
    assert scalars(folder, "charts/train_return")[0][0] >= 64 * 60


def test_an_episode_counts_once_all_that_began_before_it_have_ended():
    scores = Scores(num_envs=2)

    def add(time, oldest, *episodes):
        scores.add_episodes(
            [Episode(env + 1, *rest, None) for env, *rest in episodes], range(2 * time - 2, 2 * time), oldest
        )
        return list(scores.returns)

    assert add(1, 1, (1, 10.0, 1)) == []
    assert add(2, 2, (1, 20.0, 1)) == []
    assert add(3, 1, (0, 30.0, 3)) == [30, 10, 20]
    assert add(4, 2, (0, 40.0, 1)) == [30, 10, 20]
    assert add(5, 1, (1, 50.0, 3)) == [30, 10, 20, 50, 40]


def test_an_episode_that_may_never_end_is_not_waited_for():
    ages = np.array([7, 20_000])
    assert [oldest_age(SimpleNamespace(ages=ages, max_episode_steps=limit)) for limit in (None, 30_000)] == [7, 20_000]


def test_the_last_message_names_a_better_checkpoint(monkeypatch, capsys):
    scores, evaluate = [-138.0, -500.0, -935.0], watchers.evaluate_policy
    monkeypatch.setattr(
        watchers, "evaluate_policy", lambda *a, **k: replace(evaluate(*a, **k), returns=[scores.pop(0)])
    )
    folder = tiny_run(eval_interval=32)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "best.pt" in line)
    assert "-935" in line and "-138" in line and f"{folder.name}/best.pt" in line


@pytest.mark.parametrize(("script", "entry"), [(continuous, "observation"), (ppo_structured, "entry speed")])
def test_one_line_for_each_kind_of_outlier_names_its_step(script, entry, capsys):
    kwargs = {"rewards_at": [61, 90], "observations_at": [70, 95], "named": script is ppo_structured}
    script.train(tiny_args(script, env_id=f"{AWKWARD}:Glitch", env_kwargs=kwargs, total_timesteps=192, **QUICK))
    reward, observation = (line for line in capsys.readouterr().err.splitlines() if "always been" in line)
    assert "step 121: the reward was -1e+06" in reward
    assert "step 139: number 1 of" in observation and entry in observation


def test_a_contact_force_that_begins_with_a_graze_is_no_outlier(capsys):
    outliers, no = Outliers(gym.spaces.Box(-1, 1, (1,)), 1), np.array([False])
    for force in np.array([*[0] * 200, 0.5, 5000.0]).reshape(-1, 1, 1):
        outliers.add(Step(force, np.ones(1), no, no, force))
    outliers.look()
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("usual", "last", "terminated", "is_named"),
    [
        ((-0.1, 1), (100, 1), False, False),  # a prize after small costs
        ((-0.1, 1), (10_000, 1), True, False),
        ((0, 0), (1e6, 1e6), False, False),  # constant so far
        ((1e-12, 1e-12), (1, 1), False, False),
        ((1e9, 1e9), (2e9, 2e9), False, False),
        ((-0.1, 1), (-1e6, 1), True, True),
        ((1, 1), (1, -1e4), False, True),
    ],
)
def test_what_is_an_outlier(usual, last, terminated, is_named, capsys):
    outliers, random = Outliers(gym.spaces.Box(-1, 1, (1,)), 1), np.random.default_rng(0)
    for time, (reward, obs) in enumerate([*random.random((200, 2)) * usual, last]):
        obs, ends = np.full((1, 1), obs, np.float32), np.array([terminated and time == 200])
        outliers.add(Step(obs, np.array([reward]), ends, np.array([False]), obs))
    outliers.look()
    assert ("step 201" in capsys.readouterr().err) == is_named
