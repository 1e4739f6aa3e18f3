"""Every gradient step of a short run, in each script, against a slow PPO written with loops."""

import copy
import itertools

import pytest
import torch
from helpers import continuous, events_of, ppo, ppo_atari, ppo_qrnn, scalars, tiny_args, tiny_run
from torch.distributions import Categorical, Independent, Normal
from torch.optim.optimizer import register_optimizer_step_pre_hook

STEPS, ENVS, UPDATES, EPOCHS, MINIBATCHES = 6, 2, 2, 2, 2
GAMMA, LAMBDA, RATE, CLIP, ENTROPY, VALUE, BOUND, NORM = 0.9, 0.8, 2e-4, 0.002, 0.03, 0.7, 0.2, 0.05
FLAGS = {"num_steps": STEPS, "total_timesteps": UPDATES * STEPS * ENVS, "max_episode_steps": 4, "eval_episodes": 0}
FLAGS |= {"gamma": GAMMA, "gae_lambda": LAMBDA, "learning_rate": RATE, "clip_coef": CLIP, "anneal_clip": True}
FLAGS |= {"ent_coef": ENTROPY, "vf_coef": VALUE, "max_grad_norm": NORM}
RAGGED = {"env_id": "Counter-v0", "env_kwargs": {"ragged": True}}
RAGGED_DISCRETE = {"env_id": "Counter-v0", "env_kwargs": {"ragged": True, "discrete": True}}


def networks(script, agent, rollout):
    """The policy at each step, V(s_t) and V(s_t+1), all with the batch shape [steps, envs]."""
    obs = rollout.obs[:-1]
    if script is ppo_qrnn:
        outputs, values, _ = agent(obs, rollout.starts[:-1], rollout.state)
        if agent.is_box:
            policy = Independent(Normal(outputs[..., :1], outputs[..., 1:].exp()), 1)
        else:
            policy = Independent(Categorical(logits=outputs[:, :, None]), 1)
        return policy, values, ppo_qrnn.replay_values(agent, rollout)[1]  # which test_qrnn.py checks
    next_obs = rollout.obs[1:].clone()
    next_obs[rollout.truncated] = rollout.final_obs
    if script is ppo_atari:
        logits, values = (x.unflatten(0, (STEPS, ENVS)) for x in agent(obs.flatten(0, 1)))
        policy = Independent(Categorical(logits=logits[:, :, None]), 1)
        return policy, values, agent(next_obs.flatten(0, 1))[1].view(STEPS, ENVS)
    if script is ppo:
        policy = Independent(Categorical(logits=agent.actor(obs)[:, :, None]), 1)
    else:
        policy = Independent(Normal(agent.actor(obs), agent.distribution.logstd.exp()), 1)
    return policy, agent.critic(obs)[..., 0], agent.critic(next_obs)[..., 0]


class Shadow:
    """Follows a run through its rollouts and shuffles, and works out each gradient for itself."""

    def __init__(self, script, args):
        self.script, self.args, self.rollouts, self.steps_checked, self.clipped = script, args, [], 0, 0

    @torch.no_grad()
    def see_rollout(self, agent, rollout):
        if self.rollouts:
            assert torch.equal(rollout.obs[0], self.rollouts[-1].obs[-1])
        rollout.rewards.normal_()
        self.agent, self.rollout, self.advantages = agent, rollout, None
        self.remaining = 1 - len(self.rollouts) / UPDATES
        self.rollouts.append(rollout)
        policy, self.old_values, _ = networks(self.script, agent, rollout)
        self.old_log_probs = policy.log_prob(rollout.actions)

    @torch.no_grad()
    def see_shuffle(self, order):
        if self.script is ppo_qrnn:
            self.minibatches = [[(t, env) for t in range(STEPS)] for env in order.tolist()]
        else:
            self.minibatches = [[divmod(i, ENVS) for i in half] for half in order.view(MINIBATCHES, -1).tolist()]
        if self.advantages is None or self.args.recompute_gae:
            rollout, (_, values, next_values) = self.rollout, networks(self.script, self.agent, self.rollout)
            errors = rollout.rewards + GAMMA * next_values * ~rollout.terminated - values
            self.advantages = torch.zeros(STEPS, ENVS)
            for t, env in itertools.product(range(STEPS), range(ENVS)):
                for k in range(t, STEPS):
                    self.advantages[t, env] += (GAMMA * LAMBDA) ** (k - t) * errors[k, env]
                    if rollout.terminated[k, env] or rollout.truncated[k, env]:
                        break
            self.returns = self.advantages + values

    def loss(self, cells):
        policy, values, _ = networks(self.script, self.agent, self.rollout)
        ratios, clip = (policy.log_prob(self.rollout.actions) - self.old_log_probs).exp(), CLIP * self.remaining
        advantages = torch.stack([self.advantages[cell] for cell in cells])
        if self.args.norm_adv and self.script is ppo_atari:
            advantages = (advantages - advantages.mean()) / advantages.std()
        elif self.args.norm_adv:
            advantages = (advantages - self.advantages.mean()) / self.advantages.std(correction=0)
        total = 0
        for cell, advantage in zip(cells, advantages):
            ratio = min(ratios[cell], 1 + clip) if advantage > 0 else max(ratios[cell], 1 - clip)
            self.clipped += isinstance(ratio, float)
            guesses = [values[cell]]
            if self.args.clip_vloss:
                guesses.append(min(max(values[cell], self.old_values[cell] - clip), self.old_values[cell] + clip))
            total += VALUE * max((guess - self.returns[cell]) ** 2 for guess in guesses) / 2
            total -= ratio * advantage + ENTROPY * policy.entropy()[cell]
            if self.rollout.actions.is_floating_point():
                total += BOUND * (policy.mean[cell].abs() - 1).relu().square().sum()
        return total / len(cells)

    def see_step(self, optimizer, *_):
        weights = list(self.agent.parameters())
        with torch.enable_grad():
            gradients = torch.autograd.grad(self.loss(self.minibatches.pop(0)), weights)
        expected, actual = (torch.cat([g.flatten() for g in gs]) for gs in (gradients, [w.grad for w in weights]))
        expected *= min(1, NORM / expected.norm())
        assert (actual - expected).norm() < 1e-3 * expected.norm()
        rates = {id(weight): group["lr"] for group in optimizer.param_groups for weight in group["params"]}
        for name, weight in self.agent.named_parameters():
            scale = self.args.critic_lr_scale if self.script is continuous and name.startswith("critic") else 1
            assert rates[id(weight)] == pytest.approx(RATE * self.remaining * scale), name
        self.steps_checked += 1


@pytest.mark.parametrize("switches", [{}, {"clip_vloss": True, "recompute_gae": False, "norm_adv": False}], ids=str)
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo, RAGGED_DISCRETE),
        (continuous, RAGGED | {"bound_coef": BOUND, "critic_lr_scale": 3, "kl_limit": 0}),
        (ppo_atari, {"bfloat16": False}),
        (ppo_qrnn, RAGGED_DISCRETE),
        (ppo_qrnn, RAGGED | {"bound_coef": BOUND}),
    ],
)
def test_each_gradient_step_is_ppos(script, flags, switches, monkeypatch):
    args = tiny_args(script, **FLAGS | flags | switches)
    shadow, collect, shuffle = Shadow(script, args), script.collect_rollout, torch.randperm

    def collect_rollout(agent, *others):
        result = collect(agent, *others)
        shadow.see_rollout(agent, result[0] if script is ppo_qrnn else result)
        return result

    def randperm(*size, **options):
        shadow.see_shuffle(order := shuffle(*size, **options))
        return order

    # Large outputs, so that ratios reach the clip range and means pass the bounds.
    monkeypatch.setattr(script, "layer_init", lambda layer, gain=1, init=script.layer_init: init(layer, max(gain, 2)))
    monkeypatch.setattr(script, "collect_rollout", collect_rollout)
    monkeypatch.setattr(torch, "randperm", randperm)
    with register_optimizer_step_pre_hook(shadow.see_step):
        script.train(args)
    assert shadow.steps_checked == UPDATES * EPOCHS * MINIBATCHES and shadow.clipped
    assert any(rollout.truncated.any() for rollout in shadow.rollouts)


@pytest.mark.parametrize(
    ("rewarded", "flags", "weight"),
    [
        (0, {}, 0.02),
        (1, {"novelty_coef": 0.5}, 0.5),
        (2, {}, 0),
        (0, {"novelty_coef": 0}, 0),
        (1, {"prize": -1}, 0),
        (0, {"usual": 1}, 0),
        (1, {"usual": -1, "env_kwargs": {}}, 0.02),
        (0, {"norm_obs": False}, 0),
        (0, {"norm_reward": False}, 0),
    ],
)
def test_novelty_is_paid_only_while_under_one_step_in_a_hundred_is_rewarded(rewarded, flags, weight, monkeypatch):
    seen, collect, flags = [], continuous.collect_rollout, dict(flags)
    usual, prize = flags.pop("usual", 0), flags.pop("prize", 1)

    def collect_rollout(*arguments):
        rollout = collect(*arguments)
        rollout.raw_rewards[:] = usual
        rollout.raw_rewards[:rewarded, 0] = prize
        seen.append((rollout, rollout.rewards.clone()))
        return rollout

    monkeypatch.setattr(continuous, "collect_rollout", collect_rollout)
    monkeypatch.setattr(continuous, "novelty", lambda obs: obs[..., 1])
    folder = tiny_run(num_steps=80, total_timesteps=320, **RAGGED | flags)
    for remaining, (rollout, rewards) in zip((1, 0.5), seen, strict=True):
        torch.testing.assert_close(rollout.rewards, rewards + remaining * weight * rollout.obs[:80, :, 1])
    if weight:
        assert [value for _, value in scalars(folder, "charts/reward_density")] == pytest.approx([rewarded / 160] * 2)
    else:
        assert "charts/reward_density" not in events_of(folder).Tags()["scalars"]


@pytest.mark.parametrize(
    ("script", "flags"), [(ppo, RAGGED_DISCRETE), (continuous, RAGGED), (ppo_atari, {}), (ppo_qrnn, RAGGED)]
)
def test_a_rollout_holds_what_the_environments_returned(script, flags, monkeypatch):
    steps, rollouts, collect = [], [], script.collect_rollout

    def collect_rollout(agent, envs, *others):
        def step(actions, step=envs.step):
            steps.append(copy.deepcopy(result := step(actions)))
            return result

        monkeypatch.setattr(envs, "step", step)
        result = collect(agent, envs, *others)
        rollouts.append(result[0] if script is ppo_qrnn else result)
        return result

    def seen(rows):
        return torch.cat([torch.from_numpy(row) for row in rows]).to(rollout.obs.dtype)

    monkeypatch.setattr(script, "collect_rollout", collect_rollout)
    script.train(tiny_args(script, total_timesteps=32, max_episode_steps=4, eval_episodes=0, norm_obs=False, **flags))
    (rollout,) = rollouts
    final_obs = torch.cat(list(rollout.final_obs.values())) if script is ppo_qrnn else rollout.final_obs
    assert torch.equal(rollout.obs[1:].flatten(0, 1), seen(step.obs for step in steps))
    assert torch.equal(final_obs, seen(step.final_obs[step.truncated] for step in steps if step.truncated.any()))
    assert not torch.equal(final_obs, rollout.obs[1:][rollout.truncated])
    assert rollout.terminated.tolist() == [step.terminated.tolist() for step in steps]
    assert rollout.truncated.tolist() == [step.truncated.tolist() for step in steps]
