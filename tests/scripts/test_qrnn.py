"""The recurrent layers, and how the recurrent script carries, clears and replays their state."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ppo_qrnn, scalars, tiny_args, tiny_run
from test_variants import assert_close, cases, tensor

from cleanrl_utils.envs.build import make_batch

CORES = [{"rnn": "qrnn", "qrnn_window": k} for k in (1, 3)] + [
    {"rnn": rnn, "qrnn_window": 1} for rnn in ("lstm", "gru", "none")
]
each_core = pytest.mark.parametrize("core", CORES, ids=str)


@cases("qrnn")
def test_the_layer_matches_the_worked_values(case):
    given = {name: tensor(value).requires_grad_() for name, value in case["in"].items()}
    window, inputs, width = case["in"]["k"], given["x"].shape[2], given["c_prev"].shape[1]
    layer = ppo_qrnn.QRNNLayer(inputs, width, window)
    weights = {"gates.weight": torch.cat(list(given["W"]), 1), "gates.bias": given["bias"]}
    state = torch.cat([given["c_prev"], *reversed(list(given["x_prev"]))], 1)
    h, state = torch.func.functional_call(layer, weights, (given["x"], given["s"].bool(), state))
    assert_close(h, case["out"]["h"])
    assert_close(state[:, :width], case["out"]["c"][-1])
    for lag, expected in enumerate(reversed(case["out"]["x_prev_next"])):
        assert_close(state[:, width + lag * inputs :][:, :inputs], expected)
    (h * given["upstream"]).sum().backward()
    for name in ("x", "W", "bias", "c_prev"):
        assert_close(given[name].grad, case["out"][f"grad_{name}"])


@cases("scan")
@pytest.mark.parametrize("scan", [ppo_qrnn.scan_loop, ppo_qrnn.scan_parallel])
def test_both_scans_match_the_worked_values(case, scan, monkeypatch):
    for name in ("scan_loop", "scan_parallel"):
        monkeypatch.setattr(ppo_qrnn, name, scan)
    given = {name: tensor(value).requires_grad_() for name, value in case["in"].items()}
    cells = ppo_qrnn.Recurrence.apply(given["a"], given["b"], given["c_prev"])
    cells.backward(given["upstream"])
    assert_close(cells, case["out"]["c"])
    for name in ("a", "b", "c_prev"):
        assert_close(given[name].grad, case["out"][f"grad_{name}"])


def test_layer_sizes():
    agent = ppo_qrnn.Agent(Box(0, 1, (4,)), Discrete(2), ppo_qrnn.Args(rnn_size=128, rnn_layers=3, qrnn_window=1))
    assert sum(weight.numel() for weight in agent.layers.parameters()) == 153_216


def sequence(core):
    agent = ppo_qrnn.Agent(Box(0, 1, (3,)), Discrete(2), tiny_args(ppo_qrnn, rnn_size=8, **core))
    return agent, torch.randn(9, 4, 3), torch.randn(4, sum(agent.state_sizes))


@each_core
def test_stepping_equals_the_whole_sequence_pass(core):
    agent, obs, state = sequence(core)
    starts = torch.rand(9, 4) < 0.25
    outputs, values, last = agent(obs, starts, state)
    for t in range(9):
        output, value, state = agent(obs[t : t + 1], starts[t : t + 1], state)
        torch.testing.assert_close([output[0], value[0]], [outputs[t], values[t]])
    torch.testing.assert_close(state, last)


@each_core
def test_a_reset_is_a_fresh_start_for_that_environment_alone(core):
    agent, obs, state = sequence(core)
    never, starts = torch.zeros(2, 9, 4, dtype=torch.bool)
    starts[4, 1] = True
    values, unbroken = agent(obs, starts, state)[1], agent(obs, never, state)[1]
    torch.testing.assert_close(values[:, [0, 2, 3]], unbroken[:, [0, 2, 3]])
    torch.testing.assert_close(values[4:, 1], agent(obs[4:], never[4:], 0 * state)[1][:, 1])
    assert torch.allclose(values[4:, 1], unbroken[4:, 1]) == (core["rnn"] == "none")


@each_core
def test_values_equal_those_of_each_episode_played_alone(core):
    """Episodes end by termination and by time limit, at different steps, and run across two rollouts."""
    flags = {"env_id": "Counter-v0", "env_kwargs": {"ragged": True}, "max_episode_steps": 4, "num_envs": 4}
    args = tiny_args(ppo_qrnn, rnn_size=8, norm_obs=False, num_steps=7, **flags, **core)
    with make_batch(ppo_qrnn.make_env, args) as envs:
        agent = ppo_qrnn.Agent(envs.observation_space, envs.action_space, args)
        normalizer, scaler = ppo_qrnn.ObsNormalizer((2,), False), ppo_qrnn.RewardScaler(0.9, None)
        zeros = torch.zeros(4, sum(agent.state_sizes))
        first_obs = ppo_qrnn.observe(envs.reset([1, 2, 3, 4]), normalizer)
        position = ppo_qrnn.Position(first_obs, torch.ones(4, dtype=torch.bool), zeros)
        for _ in range(2):
            rollout, position = ppo_qrnn.collect_rollout(agent, envs, position, normalizer, scaler, args)
    values, next_values = ppo_qrnn.replay_values(agent, rollout)
    assert (rollout.truncated & ~rollout.terminated).any() and (rollout.terminated & ~rollout.truncated).any()
    for t in range(7):
        for env in range(4):
            age, drawn = rollout.obs[t, env].tolist()
            episode = torch.tensor([[[step, drawn]] for step in range(int(age) + 2)])
            alone = agent(episode, torch.zeros(len(episode), 1, dtype=torch.bool), zeros[:1])[1][:, 0]
            torch.testing.assert_close(values[t, env], alone[-2])
            if not rollout.terminated[t, env]:
                torch.testing.assert_close(next_values[t, env], alone[-1])


@each_core
@pytest.mark.parametrize("env_id", ["CartPoleNoVel-v1", "PendulumNoVel-v1"])
def test_the_first_minibatchs_ratio_is_one(core, env_id):
    flags = {"update_epochs": 1, "num_minibatches": 1, "max_episode_steps": 13, "learning_rate": 0.05}
    folder = tiny_run(ppo_qrnn, env_id=env_id, rnn_size=8, **flags, **core)
    assert [value for _, value in scalars(folder, "losses/old_approx_kl")] == pytest.approx([0] * 3, abs=1e-5)
