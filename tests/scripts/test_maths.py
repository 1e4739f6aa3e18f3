"""The scripts' mathematics against independent references."""

import copy
import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from helpers import ROOT, continuous, ppo, tiny_args
from torch.distributions import Categorical, Normal, kl_divergence

from cleanrl import variants
from cleanrl_utils.envs.build import make_batch

VECTORS = json.loads((ROOT / "tests/data/variant_vectors.json").read_text())


def test_gae_matches_the_worked_example():
    case = VECTORS["gae"][0]
    given = {name: torch.tensor(value, dtype=torch.float64) for name, value in (case["in"] | case["out"]).items()}
    columns = [given[name][:, None] for name in ("rew", "V", "V_next", "term", "trunc")]
    torch.testing.assert_close(continuous.compute_gae(*columns, 0.9, 0.8)[:, 0], given["adv"], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_gae_is_the_discounted_sum_of_td_errors_within_an_episode(seed):
    rng = np.random.default_rng(seed)
    shape, (gamma, lam) = rng.integers(1, 12, 2), rng.choice([0, 0.5, 0.97, 1], 2)
    rewards, values, next_values = rng.normal(size=(3, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.2
    expected = np.zeros(shape)
    for t, env in np.ndindex(*shape):
        for k in range(t, shape[0]):
            future = 0 if terminated[k, env] else gamma * next_values[k, env]
            expected[t, env] += (gamma * lam) ** (k - t) * (rewards[k, env] + future - values[k, env])
            if terminated[k, env] or truncated[k, env]:
                break
    columns = map(torch.tensor, (rewards, values, next_values, terminated, truncated))
    np.testing.assert_allclose(continuous.compute_gae(*columns, gamma, lam), expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_scaled_actions_span_the_bounds_and_never_leave_them(seed):
    rng = np.random.default_rng(seed)
    low = rng.normal(size=(2, 3)) * 10
    space = Box(low, low + rng.uniform(0.01, 50, (2, 3)), dtype=np.float64)
    scaler, actions = continuous.ActionScaler(space, True), torch.linspace(-3, 3, 13)[:, None].repeat(1, 6)
    for action, scaled in zip(actions, scaler(actions).double().numpy()):
        assert space.contains(scaled)
        share = np.interp(action[0], [-1, 1], [0, 1])
        np.testing.assert_allclose(scaled, space.low + share * (space.high - space.low), atol=1e-4)
    torch.testing.assert_close(scaler.excess(actions), actions - actions.clamp(-1, 1), atol=1e-3, rtol=0)


def test_unbounded_huge_half_open_and_fixed_ranges_are_only_clipped():
    space = Box(np.array([-np.inf, -1e10, 0, 4, -1e300]), np.array([np.inf, 1e10, np.inf, 4, 1e300]), dtype=float)
    scaler, actions = continuous.ActionScaler(space, True), torch.full((1, 5), -7.0)
    assert scaler(actions).tolist() == [[-7, -7, 0, 4, -7]]
    assert scaler.excess(actions).tolist() == [[0, 0, -7, -11, 0]]
    assert continuous.ActionScaler(Box(-2, 2, (2,)), False)(torch.tensor([[1.5, 3]])).tolist() == [[1.5, 2]]


def test_the_gaussian_matches_torch():
    gaussian = continuous.Gaussian(Box(-1, 1, (2, 2)), tiny_args())
    torch.nn.init.normal_(gaussian.logstd, std=0.3)
    mean, actions = torch.randn(2, 7, 4)
    outputs, normal = gaussian(mean), Normal(mean, gaussian.logstd.exp())
    torch.testing.assert_close(gaussian.log_prob(actions, outputs), normal.log_prob(actions).sum(-1))
    torch.testing.assert_close(gaussian.entropy(outputs), normal.entropy().sum(-1))
    draws = gaussian.sample(outputs[0].repeat(40_000, 1))
    torch.testing.assert_close([draws.mean(0), draws.std(0)], [mean[0], normal.stddev[0]], atol=0.03, rtol=0)
    assert torch.equal(gaussian.mode(outputs), mean)


@pytest.mark.parametrize("counts", [[4], [2, 2, 3, 2, 1]])
def test_the_categorical_matches_torch_in_each_part(counts):
    categorical, (old, logits) = ppo.Categorical(MultiDiscrete(counts)), torch.randn(2, 5, 3, sum(counts))
    olds, parts = ([Categorical(logits=part) for part in each.split(counts, -1)] for each in (old, logits))
    actions = categorical.sample(logits)
    log_probs = sum(part.log_prob(column) for part, column in zip(parts, actions.unbind(-1)))
    torch.testing.assert_close(categorical.log_prob(actions, logits), log_probs)
    torch.testing.assert_close(categorical.entropy(logits), sum(part.entropy() for part in parts))
    torch.testing.assert_close(variants.exact_kl(categorical, old, logits), sum(map(kl_divergence, olds, parts)))
    assert torch.equal(categorical.mode(logits), torch.stack([part.mode for part in parts], -1))
    for part, draws in zip(parts, categorical.sample(logits[0, 0].repeat(40_000, 1)).T):
        torch.testing.assert_close(draws.bincount() / 40_000, part.probs[0, 0], atol=0.01, rtol=0)


def test_the_cost_of_choices_follows_their_sum():
    agent = ppo.Agent(Box(-1, 1, (3,)), MultiDiscrete([2000] + [2] * 200), tiny_args(ppo))
    outputs = agent.get_outputs(torch.zeros(1, 3))
    assert sum(block.numel() for block in agent.distribution.split(outputs)) == outputs.numel() == 2400


def reference_loss(log_probs, entropy, values, batch, args):
    total, advantages = 0, batch.advantages
    for i, advantage in enumerate(advantages):
        ratio = (log_probs[i] - batch.log_probs[i]).exp()
        gain = advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))
        total += -gain + args.vf_coef * (values[i] - batch.returns[i]) ** 2 / 2 - args.ent_coef * entropy[i]
    return total / len(advantages)


def assert_same_loss(agent, ours, expected):
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(agent.parameters())) for loss in (ours, expected)))


def test_the_continuous_loss_and_its_gradient():
    args = tiny_args(ent_coef=0.03, bound_coef=0.1)
    agent = continuous.Agent(Box(-1, 1, (3,)), Box(-2, 2, (2,)), args)
    agent.actor[-1].weight.data *= 300
    obs, columns = torch.randn(32, 3), torch.randn(4, 32)
    policy = Normal(agent.actor(obs), agent.distribution.logstd.exp())
    log_probs = policy.log_prob(actions := policy.sample()).sum(-1)
    batch = continuous.Batch(obs, actions, None, log_probs.detach() + 0.3 * columns[0], *columns[1:])
    penalty = 0.1 * (policy.mean.abs() - 1).relu().square().sum(-1).mean()
    expected = reference_loss(log_probs, policy.entropy().sum(-1), agent.critic(obs)[:, 0], batch, args) + penalty
    assert penalty > 0
    assert_same_loss(agent, continuous.ppo_loss(agent, batch, torch.tensor(0.2), args)[0], expected)


def test_the_discrete_loss_and_its_gradient_with_parts_of_unequal_size():
    args = tiny_args(ppo, ent_coef=0.03)
    agent = ppo.Agent(Box(-1, 1, (3,)), MultiDiscrete([2, 3]), args)
    agent.actor[-1].weight.data *= 100
    obs, columns = torch.randn(32, 3), torch.randn(4, 32)
    parts = Categorical(logits=agent.actor(obs)[:, :2]), Categorical(logits=agent.actor(obs)[:, 2:])
    actions = torch.stack([part.sample() for part in parts], 1)
    log_probs = sum(part.log_prob(column) for part, column in zip(parts, actions.T))
    batch = ppo.Batch(obs, None, actions, log_probs.detach() + 0.3 * columns[0], *columns[1:])
    expected = reference_loss(log_probs, sum(part.entropy() for part in parts), agent.critic(obs)[:, 0], batch, args)
    assert_same_loss(agent, ppo.ppo_loss(agent, batch, 0.2, args)[0], expected)


def one_rollout(**changes):
    args = tiny_args(**{"env_id": "Counter-v0", "norm_obs": False, "num_steps": 12, "gamma": 0.99} | changes)
    with make_batch(continuous.make_env, args) as envs:
        agent = continuous.Agent(envs.observation_space, envs.action_space, args)
        normalizer = continuous.ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        scaler = continuous.RewardScaler(args.gamma, None)
        start = normalizer(torch.from_numpy(envs.reset([1, 2])))
        rollout = continuous.collect_rollout(agent, envs, start, normalizer, scaler, args)
        return args, agent, rollout, scaler, envs.take_episodes()


def test_three_step_episodes_give_only_real_transitions():
    _, _, rollout, scaler, episodes = one_rollout(env_kwargs={"length": 3}, gamma=0.5)
    assert rollout.obs[:-1, :, 0].T.tolist() == [[0, 1, 2] * 4] * 2  # although the environment reuses its array
    assert rollout.terminated.T.tolist() == [[False, False, True] * 4] * 2
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(3, 3)] * 8
    assert scaler.scale == pytest.approx(np.std([1, 1.5, 1.75]))


def test_episodes_that_end_on_different_steps_are_each_counted_once():
    _, _, rollout, _, episodes = one_rollout(env_kwargs={"ragged": True})
    assert not torch.equal(*rollout.terminated.T)
    assert [episode.step - 1 for episode in episodes] == rollout.terminated.flatten().nonzero()[:, 0].tolist()
    assert [episode.length for episode in episodes] == (rollout.obs[:-1, :, 0][rollout.terminated] + 1).tolist()


@pytest.mark.parametrize("bootstrap", [True, False])
def test_a_time_limit_bootstraps_from_the_true_last_observation(bootstrap):
    flags = {"gae_lambda": 0, "gamma": 0.9, "norm_reward": False, "bootstrap_truncation": bootstrap}
    args, agent, rollout, _, _ = one_rollout(max_episode_steps=5, **flags)
    advantages, values = continuous.estimate_advantages(agent.get_value, rollout, args)
    true_next = agent.get_value(rollout.obs[:-1] + torch.tensor([1, 0])).detach()
    expected = 1 + 0.9 * true_next * (bootstrap | ~rollout.truncated)
    assert rollout.truncated.sum() == 4
    torch.testing.assert_close(advantages + values, expected.flatten())


def spy_on_update(**changes):
    args, agent, rollout, _, _ = one_rollout(**changes)
    calls = []

    def step(agent, optimizer, batch, indices, clip_coef, args):
        before = copy.deepcopy(agent)
        calls.append(
            (before, batch, indices, continuous.gradient_step(agent, optimizer, batch, indices, clip_coef, args))
        )
        calls[-1][3]["norm"] = torch.cat([weight.grad.flatten() for weight in agent.parameters()]).norm()
        return calls[-1][3]

    continuous.update(agent, torch.optim.Adam(agent.parameters(), 0.01), rollout, step, torch.tensor(0.2), args)
    return args, rollout, calls


def test_the_first_ratio_is_one_under_a_wide_gaussian():
    _, rollout, calls = spy_on_update(env_id="Pendulum-v1", init_logstd=2, norm_obs=True)
    assert rollout.actions.abs().max() > 5
    assert abs(calls[0][3]["losses/old_approx_kl"]) < 1e-6 and calls[0][3]["losses/clipfrac"] == 0
    assert abs(calls[-1][3]["losses/old_approx_kl"]) > 1e-4


@pytest.mark.parametrize("recompute", [True, False])
def test_each_epoch_uses_each_step_once_with_advantages_from_the_current_critic(recompute):
    args, rollout, calls = spy_on_update(recompute_gae=recompute, num_minibatches=5, max_grad_norm=0.01)
    for epoch in (calls[:5], calls[5:]):
        assert sorted(torch.cat([indices for _, _, indices, _ in epoch]).tolist()) == list(range(24))
    advantages, values = continuous.estimate_advantages(calls[5 if recompute else 0][0].get_value, rollout, args)
    standardised = (advantages - advantages.mean()) / advantages.std(correction=0)
    torch.testing.assert_close([calls[5][1].advantages, calls[5][1].returns], [standardised, advantages + values])
    assert torch.equal(calls[5][1].values, calls[0][1].values) and torch.equal(
        calls[5][1].log_probs, calls[0][1].log_probs
    )
    assert [metrics["norm"].item() for *_, metrics in calls] == pytest.approx([0.01] * 10, rel=1e-3)


def test_target_kl_ends_the_update_after_an_epoch():
    assert len(spy_on_update(target_kl=1e-9, update_epochs=5)[2]) == 2
    assert len(spy_on_update(target_kl=1e9, update_epochs=5)[2]) == 10


def test_rpo_adds_uniform_noise_of_that_half_width_to_the_mean():
    args = tiny_args(rpo_alpha=0.5, init_logstd=0)
    agent, zeros = continuous.Agent(Box(-1, 1, (1,)), Box(-1, 1, (1,)), args), torch.zeros(20_000, 1)
    at_mean = Normal(0, 1).log_prob(zeros[:, 0])
    batch = continuous.Batch(zeros, zeros, None, at_mean, *torch.randn(3, 20_000))
    kl = continuous.ppo_loss(agent, batch, torch.tensor(0.2), args)[1]["losses/old_approx_kl"]
    assert kl == pytest.approx(0.5**2 / 3 / 2, rel=0.03)  # E[u^2] / 2 for u uniform on [-0.5, 0.5]


def narrowed(stds, remaining, args, is_inherited=False):
    gaussian = continuous.Gaussian(Box(-1, 1, (len(stds),)), args)
    if not is_inherited:
        gaussian.narrow(1, args)
    gaussian.logstd.data = torch.tensor(stds).log()
    gaussian.narrow(remaining, args)
    return gaussian.logstd.exp().tolist()


@pytest.mark.parametrize(
    ("shape", "given", "std"),
    [((1,), None, 1), ((2,), None, 1), ((2, 4), None, 0.5), ((32,), None, 0.25), ((8,), 0, 1)],
)
def test_the_first_noise_goes_by_the_number_of_actions_unless_it_is_given(shape, given, std):
    args = tiny_args(init_logstd=given)
    logstd = continuous.Gaussian(Box(-1, 1, shape), args).logstd
    assert logstd.exp().tolist() == pytest.approx([std] * np.prod(shape))
    assert narrowed([5.0] * np.prod(shape), 1, args) == pytest.approx([std] * np.prod(shape))


@pytest.mark.parametrize("gain", [0, 1, 3])
def test_the_critic_gain_is_the_length_of_its_last_weights(gain):
    agent = continuous.Agent(Box(-1, 1, (3,)), Box(-1, 1, (1,)), tiny_args(critic_gain=gain))
    assert agent.critic[-1].weight.norm().item() == pytest.approx(gain)


def test_the_noise_band_falls_linearly():
    args = tiny_args(init_logstd=0, final_std=0.1)
    assert narrowed([0.01, 0.4, 5], 0.5, args) == pytest.approx([0.275, 0.4, 0.55])
    assert narrowed([0.01, 0.4, 5], 0.5, args, is_inherited=True) == pytest.approx([0.01, 0.4, 0.55])


@pytest.mark.parametrize(("start", "final", "top"), [(1, None, 0.12), (1, 0.05, 0.05), (0.1, None, 0.1)])
def test_the_band_ends_where_it_is_told_or_else_with_room_to_spare(start, final, top):
    args = tiny_args(init_logstd=np.log(start), final_std=final)
    assert narrowed([0.001, 0.04, 5], 0, args) == pytest.approx([0.025, 0.04, top])


def test_novelty_is_the_centred_log_distance_to_the_eighth_neighbour():
    obs = torch.randn(20, 3, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1)
    others = obs.view(60, 4)[torch.randint(60, (256,))].numpy()
    logs = np.log([[np.sort(np.linalg.norm(others - o, axis=1))[7] + 1e-3 for o in row] for row in obs.numpy()])
    torch.manual_seed(1)
    np.testing.assert_allclose(continuous.novelty(obs), logs - logs.mean(), atol=1e-3)


def test_an_empty_middle_is_as_novel_as_the_far_outside_and_sameness_is_not():
    torch.manual_seed(0)
    obs = 0.01 * torch.randn(128, 2, 1) + torch.tensor([[-1.0], [1.0]])
    obs[0] = torch.tensor([[0.0], [2.0]])
    bonus = continuous.novelty(obs).numpy()
    assert bonus[0, 0] == pytest.approx(bonus[0, 1], abs=0.05) and bonus[0, 0] > bonus[1:].max() + 2
    assert continuous.novelty(torch.zeros(1, 2, 3)).tolist() == [[0, 0]]
