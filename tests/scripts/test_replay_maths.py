"""ppo_replay.py's targets, advantages, losses and scales, against slow references."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from scipy import integrate, linalg, stats
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from cleanrl import ppo_replay as replay
from cleanrl import variants
from cleanrl_utils.script import make_batch

SMALL = {"hidden_sizes": (8,), "critic_sizes": (8,), "cuda": False}


def raw_buffer(envs, args):
    normalizer = replay.ObsNormalizer(envs.observation_space.shape, False)
    scaler = replay.RewardScaler(args.gamma, None)
    return replay.ReplayBuffer(envs, normalizer, scaler, torch.device("cpu"), args)


def lively_agent(**flags):
    args = replay.Args(**SMALL | flags)
    agent = replay.Agent(Box(-1, 1, (3,)), Box(-1, 1, (2,)), args)
    torch.nn.init.normal_(agent.actor[-1].weight, std=0.3)
    return agent, args


def slow_transitions(rollouts, n, gamma):
    """Each step's action names it: action -> (observation, return, discount, observation reached)."""
    expected = {}
    for rollout in rollouts:
        for t, env in zip(*np.nonzero(~rollout.idle)):
            total, discount = 0.0, 1.0
            for last in range(t, min(t + n, len(rollout.obs))):
                total += discount * rollout.rewards[last, env]
                discount *= 0.0 if rollout.terminated[last, env] else gamma
                if rollout.ended[last, env]:
                    break
            expected[rollout.actions[t, env, 0]] = [*rollout.obs[t, env], total, discount, *rollout.next_obs[last, env]]
    return expected


@pytest.mark.parametrize(("n", "buffer_size"), [(1, 1000), (3, 1000), (3, 61), (9, 61)])
@pytest.mark.parametrize(
    "task",
    [
        {"env_id": "Counter-v0", "env_kwargs": {"ragged": True}, "max_episode_steps": 4},
        {"env_id": "own_envs:Clocks", "env_kwargs": {"masks": False}, "frame_stack": 2},
    ],
    ids=["ragged", "idle"],
)
def test_multi_step_targets_stop_at_ends_and_bootstrap_at_time_limits(task, n, buffer_size):
    args = replay.Args(num_envs=3, num_steps=7, buffer_size=buffer_size, **SMALL, **task)
    with make_batch(replay.make_env, args) as envs:
        agent, buffer = replay.Agent(envs.observation_space, envs.action_space, args), raw_buffer(envs, args)
        obs, rollouts = envs.reset([1, 2, 3]), []
        for _ in range(6):
            rollout, obs = replay.collect_rollout(agent, envs, obs, buffer.normalizer, torch.randn(7, 3, 1))
            clock = -2  # both tasks count their steps there, so a reset's observation would show
            assert (rollout.next_obs[..., clock] == rollout.obs[..., clock] + 1)[~rollout.idle].all()
            rollouts.append(rollout._replace(rewards=torch.randn(7, 3).numpy()))
            buffer.add(rollouts[-1])
    assert any(r.terminated.any() for r in rollouts) and any((r.ended & ~r.terminated).any() for r in rollouts)
    assert any(r.idle.any() for r in rollouts) == ("frame_stack" in task)
    expected = slow_transitions(rollouts, n, 0.9)
    indices, counts = np.unique(buffer.draw(20_000), return_counts=True)
    batch = buffer.transitions(indices, n, 0.9)
    found = torch.column_stack([batch.obs, batch.returns, batch.discounts, batch.next_obs])
    np.testing.assert_allclose(found, [expected[action] for action in batch.actions[:, 0].numpy()], atol=1e-5)
    assert stats.chisquare(counts).pvalue > 1e-3
    if buffer_size == 1000:
        assert len(indices) == len(expected)
    else:
        assert len(buffer.rows) == 61 and slow_transitions(rollouts[-1:], n, 0.9).keys() <= set(
            batch.actions[:, 0].numpy()
        )
    assert replay.states_to_learn_in(rollouts[-1], buffer, args).shape == (42, obs.shape[1])


@pytest.mark.parametrize("values", [[4.0], [4.0, 9.0], [9.0, 4.0]])
def test_each_critic_regresses_on_the_lowest_trailing_copy_which_then_follows_it(values):
    agent, args = lively_agent(tau=0.25, num_critics=len(values))
    for network, value in zip(agent.target_critic.networks, values):
        torch.nn.init.zeros_(network[-1].weight)
        torch.nn.init.constant_(network[-1].bias, value)
    obs, actions = torch.randn(2, 3), torch.rand(2, 2)
    batch = replay.Transitions(obs, actions, torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.0]), torch.randn(2, 3))
    guesses = [network(torch.cat([obs, actions], 1)).detach()[:, 0] for network in agent.critic.networks]
    errors = torch.stack(guesses) - torch.tensor([3.0, 2.0])
    metrics = replay.critic_step(agent, torch.optim.SGD(agent.parameters(), lr=1.0), batch, args)
    assert metrics["losses/value_loss"] == pytest.approx(errors.square().mean() / 2)
    for network, trailing, own, value in zip(agent.critic.networks, agent.target_critic.networks, errors, values):
        assert network[-1].bias.item() == pytest.approx(-own.mean() / len(values))
        assert trailing[-1].bias.item() == pytest.approx(0.75 * value + 0.25 * network[-1].bias.item())
    assert all(weights.grad is None for weights in agent.actor.parameters())


@pytest.mark.parametrize(("mean", "std"), [(0, 0.86), (1.5, 0.3), (-30, 0.05)])
def test_the_entropy_is_that_of_the_squashed_action(mean, std):
    def surprise(u):  # the density of a is that of u, times cosh(u)^2
        return -stats.norm.pdf(u, mean, std) * (stats.norm.logpdf(u, mean, std) + 2 * math.log(math.cosh(u)))

    noise = torch.tensor(stats.norm.ppf((np.arange(4000) + 0.5) / 4000), dtype=torch.float32)[:, None].repeat(1, 2)
    outputs = torch.full((2,), float(mean)), torch.full((2,), math.log(std))
    entropy = replay.SquashedGaussian(Box(-1, 1, (2,))).entropy(outputs, noise).mean()
    assert entropy / 2 == pytest.approx(integrate.quad(surprise, mean - 8 * std, mean + 8 * std)[0], abs=1e-3)


def test_advantages_and_the_clipped_loss_match_a_loop_over_squashed_distributions():
    agent, args = lively_agent(actions_per_state=4, clip_coef=0.2)
    agent, obs = agent.double(), torch.randn(70, 3).double()

    def policy(state):
        mean, logstd = agent.get_outputs(state)
        return TransformedDistribution(Normal(mean, logstd.exp()), TanhTransform())

    batch = replay.estimate_advantages(agent, obs, args)
    actions = batch.samples.tanh()
    with torch.no_grad():
        first, second = agent.critic.networks
        pairs = [[torch.cat([s, a]) for a in row] for s, row in zip(obs, actions)]
        values = torch.tensor([[(first(x) + second(x)) / 2 for x in row] for row in pairs])
        old = torch.stack([policy(s).log_prob(row).sum(1) for s, row in zip(obs, actions)])
        torch.testing.assert_close(batch.samples.mean(1), agent.get_outputs(obs)[0])  # mirrored
        agent.actor[-1].bias += 0.2
    advantages = (values - values.mean(1, keepdim=True)).double()
    advantages /= advantages.std()
    ratios = (torch.stack([policy(s).log_prob(row).sum(1) for s, row in zip(obs, actions)]) - old).exp()
    terms = [
        a * (min(r, 1.2) if a > 0 else max(r, 0.8)) for r, a in zip(ratios.flatten(), advantages.flatten().tolist())
    ]
    loss, metrics = replay.ppo_loss(agent, batch, torch.tensor(0.0), args)
    expected = -sum(terms) / len(terms)
    assert 0.1 < metrics["losses/clipfrac"] < 0.9
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(each, agent.actor[0].weight) for each in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    with_bonus, _ = replay.ppo_loss(agent, batch, torch.tensor(0.5), args)
    torch.testing.assert_close(with_bonus, loss - 0.5 * metrics["losses/entropy"])


def test_both_actor_gradients_estimate_the_same_slope():
    """The mean of n draws holds each draw itself, which shrinks PPO's estimate by up to 2 / n."""
    agent, args = lively_agent(actions_per_state=64)
    batch = replay.estimate_advantages(agent, torch.randn(1, 3).repeat(4000, 1), args)
    gradients = []
    for args.actor_gradient in ("ppo", "sac"):
        agent.zero_grad()
        replay.ppo_loss(agent, batch, torch.tensor(0.0), args)[0].backward()
        gradients.append(agent.actor[-1].bias.grad)
        assert all(weights.grad is None for weights in agent.critic.parameters())
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


def test_the_entropys_weight_moves_towards_the_line_which_never_rises():
    control = replay.EntropyControl(2, replay.Args(start_entropy=0.0, final_entropy=-2.0, ent_coef=1.0))
    assert control.learn(-3.0, 0.5) == {"charts/ent_coef": pytest.approx(math.exp(0.05)), "charts/wanted_entropy": -2}
    assert control.learn(9.0, 0.9) == {"charts/ent_coef": pytest.approx(math.exp(-0.05)), "charts/wanted_entropy": -2}


@pytest.mark.parametrize(("correlation", "expected"), [(-0.5, 0), (0.5, 0.0625), (0.9, 0.656), (0.999, 0.9), (1, 0)])
def test_the_noises_memory_follows_that_of_the_entries_that_move_in_any_unit(correlation, expected):
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], linalg.toeplitz([1, correlation]), (5000, 4, 3))
    obs = pairs * np.array([1e-6, 1, 1e6])[:, None] + np.array([0, 1000, 0])[:, None]
    obs = np.concatenate([obs, np.ones((5000, 4, 9, 2))], axis=2).astype(np.float32)
    if correlation == 1:
        obs[..., 1] = obs[..., 0]
    idle = np.arange(20_000).reshape(5000, 4) % 7 == 0
    obs[idle, :, 1] = 1e9
    rollout = replay.Rollout(obs[..., 0], None, None, obs[..., 1], None, None, idle)
    charts = variants.DriftingNoise(replay.Args(noise_memory=0.9)).learn(rollout, 1.0)
    assert charts == {"charts/noise_memory": pytest.approx(expected, abs=0.01)}


@pytest.mark.parametrize(("memory", "expected"), [(0.8, [0.2, 0.6]), (0, [0, 0])])
def test_drifting_noise_is_standard_normal_at_each_step_with_a_memory_for_each_environment(memory, expected):
    source = variants.DriftingNoise(replay.Args())
    source.memory = memory
    noise = source(torch.randn(4, 2, 20_000)).numpy()
    for env, rho in enumerate(expected):
        np.testing.assert_allclose(np.cov(noise[:, env]), linalg.toeplitz(rho ** np.arange(4)), atol=0.04)
    assert stats.kstest(noise[-1, -1], "norm").pvalue > 1e-3 and abs(np.corrcoef(noise[-1])[0, 1]) < 0.04


def entangled_inputs():
    """Rows whose second moment has the returned eigenvectors, with eigenvalues from 1e-4 to 1."""
    axes = torch.tensor(stats.ortho_group.rvs(6, random_state=0), dtype=torch.float32)
    return 8 * torch.linalg.qr(torch.randn(64, 6)).Q * torch.logspace(-2, 0, 6) @ axes.T, axes


def critic_of(network):
    critic = replay.Critic(1, replay.Args(num_critics=1, **SMALL))
    critic.networks[0] = network
    return critic


def fit(x, y, steps, along_axes, interval=1000):
    network = replay.Perceptron(torch.nn.Linear(6, 2, bias=False))
    critic = critic_of(network)
    torch.nn.init.zeros_(network[0].weight)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    if along_axes:
        network[0].axes = torch.eye(6)
    for step in range(steps):
        if step % interval == 0:  # now and then the axes are put in another order, which must not matter
            if along_axes and step:
                network[0].axes.copy_(network[0].axes.flip(1))
                for name in ("exp_avg", "exp_avg_sq"):
                    optimizer.state[network[0].weight][name].copy_(optimizer.state[network[0].weight][name].flip(1))
            replay.find_axes(network, optimizer, x)
        optimizer.zero_grad()
        (network(x) - y).square().mean().backward()
        replay.step_along_axes(critic, optimizer)
    return network[0].weight.detach()


@pytest.mark.parametrize("interval", [1000, 3])
def test_a_step_along_the_axes_is_plain_adam_on_inputs_that_were_turned_to_them(interval):
    x, axes = entangled_inputs()
    y = x @ torch.randn(6, 2)
    expected = fit(x @ axes, y, 10, along_axes=False) @ axes.T
    torch.testing.assert_close(fit(x, y, 10, along_axes=True, interval=interval), expected, atol=3e-3, rtol=0)


def test_the_axes_find_weights_that_plain_adam_has_not_found_yet():
    x, axes = entangled_inputs()
    truth = torch.ones(2, 6) @ axes.T
    along, plain = ((fit(x, x @ truth.T, 150, each) - truth).norm() for each in (True, False))
    assert along < 0.01 and plain > 0.5


def test_a_layer_with_too_many_inputs_has_no_axes_and_still_learns():
    args = replay.Args(num_critics=1, critic_sizes=(4,), hidden_sizes=(4,))
    critic = replay.Agent(Box(-1, 1, (replay.MAX_AXES,)), Box(-1, 1, (1,)), args).critic
    network = critic.networks[0]
    optimizer, x = torch.optim.Adam(network.parameters()), torch.randn(8, replay.MAX_AXES + 1)
    before = network[0].weight.clone()
    replay.find_axes(network, optimizer, x)
    network(x).sum().backward()
    replay.step_along_axes(critic, optimizer)
    assert not hasattr(network[0], "axes") and network[-1].axes.shape == (4, 4)
    assert (network[0].weight - before).abs().max().item() == pytest.approx(1e-3, rel=1e-3)


def test_in_bfloat16_the_critic_still_tells_close_values_apart():
    agent, _ = lively_agent(critic_sizes=(64, 64))
    torch.nn.init.constant_(agent.critic.networks[0][-1].bias, 1000.0)  # where bfloat16 counts in fours
    obs, actions = torch.randn(50, 3), torch.rand(50, 2)
    exact = agent.critic(obs, actions)
    replay.settle_precision(agent, torch.device("cpu"), replay.Args(bfloat16=True))
    assert 0 < (agent.critic(obs, actions) - exact).abs().max() < 0.03


@pytest.mark.parametrize("gradient", ["ppo", "sac"])
def test_bfloat16_leaves_what_the_actor_learns_from_exact(gradient):
    agent, args = lively_agent(actor_gradient=gradient)
    obs, results = torch.randn(50, 3), []
    for args.bfloat16 in (False, True):
        replay.settle_precision(agent, torch.device("cpu"), args)
        torch.manual_seed(1)
        batch = replay.estimate_advantages(agent, obs, args)
        loss, _ = replay.ppo_loss(agent, batch, torch.tensor(0.0), args)
        results.append([batch.advantages, *torch.autograd.grad(loss, agent.actor[0].weight)])
    torch.testing.assert_close(*results, atol=0, rtol=0)
