"""In every script, what is learned depends on no unit, offset or bound, and on no one number."""

from pathlib import Path

import numpy as np
import pytest
from helpers import checkpoint_of, continuous, ppo, ppo_qrnn, ppo_replay, ppo_structured, summary_of, tiny_run
from known_answers import Sign

from cleanrl_utils import export

QUICK = {"num_envs": 8, "num_steps": 16, "total_timesteps": 1024, "learning_rate": 0.01, "gamma": 0.8}
QUICK |= {"num_minibatches": 1, "update_epochs": 3, "eval_episodes": 4}
OWN_FLAGS = {
    continuous: {"kl_limit": 0},
    ppo: {},
    ppo_qrnn: {"rnn_layers": 1},
    ppo_structured: {},
    ppo_replay: {"hidden_sizes": (16,), "critic_sizes": (32,), "critic_batch_size": 128, "critic_learning_rate": 0.02}
    | {"tau": 0.5, "return_steps": 1, "learning_starts": 128, "bfloat16": False},
}
each_script = pytest.mark.parametrize("script", OWN_FLAGS, ids=lambda script: script.__name__)


def run(script, task, flags=(), **kwargs):
    Sign.calls = 0
    task = {"env_id": f"known_answers:{task}", "env_kwargs": {"box": script in (continuous, ppo_replay)} | kwargs}
    return tiny_run(script, **QUICK | OWN_FLAGS[script] | task | dict(flags))


def share_right(folder, unit=1, offset=0, **_):
    return summary_of(folder)["eval_return"] / unit / 10 - offset


@each_script
@pytest.mark.parametrize(
    "changes",
    [
        {"unit": 1e-9, "offset": 1000, "obs_unit": 1e6, "obs_offset": -1e9, "low": 100, "high": 100.01},
        {"unit": 1e6, "offset": -1000, "obs_unit": 1e-9, "low": -5000, "high": 1000},
        {"freak": "reward"},
        {"freak": "observation"},
    ],
    ids=["tiny rewards", "tiny observations", "a freak reward", "a freak observation"],
)
def test_a_sign_is_learned(script, changes):
    flags = {"total_timesteps": 2048} if "freak" in changes or script is ppo_qrnn else {}
    assert share_right(run(script, "Sign", flags, **changes), **changes) > 0.9


@each_script
@pytest.mark.parametrize(("wage", "final", "best"), [(2, 5, 2), (-4, -5, -5)], ids=["work on", "end the losses"])
def test_an_action_that_ends_the_episode_is_worth_what_it_pays(script, wage, final, best):
    """At a discount of 0.8 the wage is worth five times itself. With the mean reward taken out, the choice flips."""
    flags = {"total_timesteps": 3072, "update_epochs": 4}
    assert summary_of(run(script, "Retire", flags, wage=wage, final=final))["eval_return"] == best


@each_script
def test_a_bet_is_worth_its_mean(script):
    assert summary_of(run(script, "Gamble", {"total_timesteps": 2048}))["eval_success_rate"] == 1


@each_script
def test_a_prize_at_the_time_limit_is_found_and_the_logged_return_keeps_it(script):
    folder = run(script, "Last", {"total_timesteps": 384})
    parts = checkpoint_of(folder)
    part, prefix = ("limit_prize", "") if script is ppo_replay else ("reward_scaler", "without_prize.")
    prizes = parts[part][f"{prefix}prize.numbers"]
    assert prizes[1:3].tolist() == [7, 7] and summary_of(folder)["train_return"] == 8  # an average step pays 1


@each_script
def test_init_from_leaves_the_old_unit_of_the_reward_behind(script):
    short = {"total_timesteps": 256}
    folders = [run(script, "Sign", short | {"init_from": str(run(script, "Sign", short, unit=u))}) for u in (1, 1024)]
    policies = [script.load_policy(folder).agent.state_dict() for folder in folders]
    for name, weights in policies[0].items():
        np.testing.assert_allclose(weights, policies[1][name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("table", [False, True])
def test_a_small_channel_or_column_is_read_beside_a_large_one(table):
    flags = QUICK | {"learning_rate": 3e-3, "eval_episodes": 20}
    folder = tiny_run(ppo_structured, env_id="known_answers:Cue", env_kwargs={"table": table}, **flags)
    assert summary_of(folder)["eval_return"] == 1


def test_the_exported_file_sees_tiny_observations():
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    export.export(export.Args(run_dir=str(run(continuous, "Sign", obs_unit=1e-9)), env_id="known_answers:Sign"))
    session = runtime.InferenceSession(Path("policy.onnx"))
    (actions,) = session.run(None, {session.get_inputs()[0].name: np.float32([[-8e-10, 0], [8e-10, 0]])})
    assert np.sign(actions[:, 0]).tolist() == [-1, 1]
