"""The normalisers against references, and the brake."""

import numpy as np
import pytest
import torch
from helpers import checkpoint_of, continuous, scalars, tiny_run
from torch.distributions import Normal, kl_divergence


@pytest.mark.parametrize("seed", range(10))
def test_the_normaliser_has_the_moments_of_all_rows_however_they_are_batched_in_any_unit(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(200, 4)) * [1e-3, 1, 1e4, 1e-15] + [1e6, 0, -5, 0]
    normalizer = continuous.ObsNormalizer((4,), True)
    for piece in np.split(rows, np.unique(rng.integers(8, 200, 30))):
        normalizer.learn(piece)
    np.testing.assert_allclose([normalizer.mean, normalizer.var], [rows.mean(0), rows.var(0)], rtol=1e-5)
    loaded = continuous.ObsNormalizer((4,), True)
    loaded.load_state_dict(normalizer.state_dict())
    np.testing.assert_allclose(loaded(torch.tensor(rows)), (rows - rows.mean(0)) / rows.std(0), atol=1e-4)
    assert loaded(torch.tensor(rows + 1e9)).max() == 10 and loaded.count == 200


def test_no_one_observation_owns_the_variance_and_a_constant_one_can_still_change():
    rows = np.column_stack([np.random.default_rng(0).normal(size=5000), np.full(5000, 0.1)])
    normalizer = continuous.ObsNormalizer((2,), True)
    normalizer.learn(rows)
    assert normalizer(torch.tensor([[0, 0.1], [0, 7]]))[:, 1].tolist() == [0, 0]
    for row in [[1e12, 0.1], *[[0, 4.1]] * 5001]:
        normalizer.learn(np.array([row]))
    assert normalizer.std.tolist() == pytest.approx([np.sqrt((5000 + 30**2) / 10_002), 2], rel=0.03)


def scaled(rewards, terminated, gamma=0.9, scaler=None):
    scaler = scaler or continuous.RewardScaler(gamma, continuous.needless_offset)
    return scaler.learn(rewards, terminated, terminated, np.zeros_like(terminated))


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
@pytest.mark.parametrize("seed", range(5))
def test_scaling_moves_every_value_of_a_small_task_alike(seed, gamma):
    """So every policy keeps its rank. The task has 6 states, and in some of them the episode ends."""
    rng = np.random.default_rng(seed)
    rewards, terminated = rng.normal(5, 3, (6, 1)), np.arange(6)[:, None] < rng.integers(gamma == 1, 4)
    scaler = continuous.RewardScaler(gamma, continuous.needless_offset)
    learned = scaled(rewards, terminated, scaler=scaler)
    bellman = np.eye(6) - gamma * rng.dirichlet(np.ones(6), 6) * ~terminated
    expected = (np.linalg.solve(bellman, rewards) - scaler.level()) / scaler.scale
    np.testing.assert_allclose(np.linalg.solve(bellman, learned), expected, atol=1e-9)
    assert abs(learned.mean()) < 1e-9


@pytest.mark.parametrize("limit", [1, 4])
def test_moving_the_prize_of_the_time_limit_costs_every_policy_the_same(limit):
    """The policies: quit at each step in turn, over three episodes of which each goes on from the one before."""
    without_prize, steps = continuous.LimitPrize(0.9, limit), np.arange(3 * limit)[:, None]
    changes = []
    for last in steps[:, 0]:
        without_prize.ages = 0
        without_prize.prize.numbers.fill_(7), without_prize.prize.count.fill_(50)
        terminated, rewards = steps == last, np.zeros(steps.shape)
        moved = without_prize(rewards, terminated, terminated | (steps % limit == limit - 1), rewards > 0)
        changes.append((moved * 0.9**steps)[: last + 1].sum())
    assert changes == pytest.approx([-7 * 0.9 ** (limit - 1) / (1 - 0.9**limit)] * len(steps))


def test_the_prize_of_the_time_limit_is_measured_across_rollouts_and_not_at_a_staggered_cut():
    without_prize, (never, ended) = continuous.LimitPrize(0.9, 5), np.zeros((2, 6, 2), bool)
    ended[4, 0] = ended[1, 1] = True
    rewards = 6.0 * ended
    moved = [without_prize(rewards[part], never[part], ended[part], never[part]) for part in (slice(3), slice(3, 6))]
    assert np.concatenate(moved)[ended].tolist() == [6, 1]  # the second rollout's mean is 1


@pytest.mark.parametrize("one_step", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_scaled_rewards_are_the_same_in_any_unit_and_with_any_offset(seed, sign, one_step):
    rng = np.random.default_rng(seed)
    rewards, terminated = rng.uniform(size=(3, 6, 2)), np.full((6, 2), one_step)
    results = []
    for scale, offset in [(1, 0 if sign > 0 else -3), (10.0 ** rng.integers(-12, 12), sign * rng.uniform(3, 100))]:
        scaler = continuous.RewardScaler(0.9, continuous.needless_offset)
        results.append([scaled(scale * (each + offset), terminated, scaler=scaler) for each in rewards])
    np.testing.assert_allclose(*results, atol=1e-8)


@pytest.mark.parametrize("rewards", [np.full((6, 2), -0.1), -np.arange(12.0).reshape(6, 2)])
def test_an_ordinary_cost_of_a_step_is_left_in(rewards):
    """It is what drives Acrobot and MountainCar to explore, before any episode has reached the goal."""
    returns = [np.polyval(rewards[: t + 1, env], 0.9) for t in range(6) for env in range(2)]
    np.testing.assert_allclose(scaled(rewards, np.zeros((6, 2), bool)), rewards / np.std(returns))


@pytest.mark.parametrize("freak", [1e30, -1e6])
@pytest.mark.parametrize("at", [0, 3])
def test_a_freak_reward_is_not_clipped_and_leaves_later_rollouts_alone(freak, at):
    rewards, terminated = np.random.default_rng(0).uniform(size=(30, 4)), np.zeros((30, 4), bool)
    spoiled = rewards.copy()
    spoiled[5, 0] = freak
    scaler = continuous.RewardScaler(0.9, continuous.needless_offset)
    results = [scaled(spoiled if index == at else rewards, terminated, scaler=scaler) for index in range(6)]
    np.testing.assert_allclose(results[-1], scaled(rewards, terminated))
    assert np.abs(results[at]).max() < 100
    if freak < 0:
        assert (results[at][5, 0] - results[at][0, 0]) / np.ptp(results[at][6:]) == pytest.approx(freak, rel=0.1)


def test_the_unit_does_not_collapse_once_a_task_is_mastered():
    rewards, never = np.random.default_rng(0).normal(size=(8, 4)), np.zeros((8, 4), bool)
    scaler, scales = continuous.RewardScaler(0.9, np.mean), []
    for size in [1] * 5 + [1e-4] * 60 + [100] * 30:
        scaled(size * (rewards - rewards.mean()), never, scaler=scaler)
        scales.append(scaler.scale)
    assert scales[64] == scales[0] == pytest.approx(scales[-1] / 100)


def test_a_rollout_without_news_keeps_the_unit_and_idle_steps_count_for_nothing():
    scaler, (terminated, idle) = continuous.RewardScaler(0.9, continuous.needless_offset), np.zeros((2, 4, 2), bool)
    assert np.abs(scaled(np.full((4, 2), 0.1), terminated, scaler=scaler)).max() < 1e-12 and not scaler.spread.count
    terminated[::2] = idle[1::2] = True
    rewards = np.array([[1000.0, 1002], [0, 0], [1002, 1000], [0, 0]])
    learned = continuous.RewardScaler(0.9, continuous.needless_offset).learn(rewards, terminated, terminated, idle)
    assert learned[::2].tolist() == [[-1, 1], [1, -1]]


def test_three_hundred_actions_stay_finite_and_improve():
    flags = {"num_envs": 16, "num_steps": 32, "num_minibatches": 8, "update_epochs": 6, "total_timesteps": 6144}
    folder = tiny_run(env_id="odd:ManyActions-v0", env_kwargs={"actions": 300}, **flags)
    rms = [value for _, value in scalars(folder, "charts/reward_rms")]
    assert max(value for _, value in scalars(folder, "losses/old_approx_kl")) < 10 and np.mean(rms[-3:]) < np.mean(
        rms[:3]
    )


def test_the_brake_follows_the_true_kl_and_leaves_the_critic_and_the_schedule_alone(monkeypatch):
    rates, divergences, update = [], [], continuous.update

    def spy(agent, optimizer, rollout, *rest):
        def policy():
            return Normal(agent.actor(rollout.obs[:-1]).detach(), agent.distribution.logstd.detach().exp())

        rates.append([group["lr"] for group in optimizer.param_groups])
        before, metrics = policy(), update(agent, optimizer, rollout, *rest)
        divergences.append(kl_divergence(before, policy()).mean().item())
        return metrics

    monkeypatch.setattr(continuous, "update", spy)
    flags = {"learning_rate": 0.01, "anneal_lr": False, "num_envs": 8, "total_timesteps": 30 * 128}
    folder = tiny_run(kl_limit=1e-4, rpo_alpha=0.5, **flags)
    actor, critic = np.array(rates).T
    expected = np.clip((1e-4 / np.array(divergences[:-1])) ** 0.25, 0.5, 1.2)
    np.testing.assert_allclose(actor[1:] / actor[:-1], expected, rtol=0.15)  # it is estimated from 128 samples
    assert set(critic) == {0.01} and 2e-5 < np.median(divergences[15:]) < 5e-4
    assert [value for _, value in scalars(folder, "charts/learning_rate")] == pytest.approx([0.01] * 30)
    assert checkpoint_of(folder)["brake"]["ceiling"] < 0.01
