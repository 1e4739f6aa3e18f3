"""The first script to read: it stands alone, and its mathematics is that of the others."""

import ast
import os
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, continuous, ppo, python, tiny_args

from cleanrl import ppo_minimal as minimal


def test_it_runs_alone_and_its_last_line_ends_with_the_return():
    shutil.copy(ROOT / "cleanrl/ppo_minimal.py", "pasted.py")
    nodes = ast.walk(ast.parse((ROOT / "cleanrl/ppo_minimal.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert names == {"os", "dataclasses", "typing", "gymnasium", "numpy", "torch", "tyro"}
    output = python("pasted.py", "--total-timesteps", 20_480, "--seed", 2, env=dict(os.environ)).stdout
    assert 40 < float(output.split()[-1]) <= 500  # a random policy balances for about 22 steps


@pytest.mark.parametrize("seed", range(5))
def test_its_gae_is_the_other_scripts(seed):
    torch.manual_seed(seed)
    inputs = [*torch.randn(3, 9, 4), *(torch.rand(2, 9, 4) < 0.2), 0.9, 0.7]
    torch.testing.assert_close(minimal.compute_gae(*inputs), continuous.compute_gae(*inputs))


@pytest.mark.parametrize("script", [ppo, continuous])
def test_its_loss_and_gradient_are_the_other_scripts(script):
    spaces = Box(-1, 1, (3,)), Discrete(4) if script is ppo else Box(-np.inf, np.inf, (2,))
    args = tiny_args(script, ent_coef=0.03)
    theirs, ours = script.Agent(*spaces, args), minimal.Agent(*spaces)
    ours.critic, ours.actor = theirs.critic, theirs.actor
    obs, (noise, values, advantages, returns) = torch.randn(32, 3), torch.randn(4, 32)
    if script is continuous:
        ours.logstd = theirs.distribution.logstd
    actions = ours.act(obs)[0]
    old = ours.get_policy(obs).log_prob(actions).detach() + 0.3 * noise
    loss = minimal.ppo_loss(ours, minimal.Batch(obs, actions, old, advantages, returns), minimal.Args(ent_coef=0.03))
    taken = [None, actions[:, None]] if script is ppo else [actions, None]
    advantages = (advantages - advantages.mean()) / advantages.std()
    expected = script.ppo_loss(theirs, script.Batch(obs, *taken, old, values, advantages, returns), 0.2, args)[0]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, list(theirs.parameters())) for each in (loss, expected)))


def test_a_time_limit_keeps_the_last_observation_and_is_no_termination():
    args = minimal.Args(env_id="ShortCounter-v0", num_envs=2, num_steps=7)
    envs = minimal.make_envs(args)
    agent = minimal.Agent(envs.single_observation_space, envs.single_action_space)
    rollout, obs = minimal.collect_rollout(agent, envs, torch.tensor(envs.reset(seed=1)[0]).float(), args)
    assert rollout.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0] and obs[0, 0] == 1
    assert rollout.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0] and not rollout.terminated.any()
    assert list(envs.return_queue) == [3] * 4
