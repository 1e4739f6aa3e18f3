"""Proximal Policy Optimization for continuous actions (Schulman et al. 2017, arXiv 1707.06347).

Repeat:
    1. Act with the policy in several environments, and keep what happens: the rollout.
    2. Estimate each action's advantage A, how much better it did than the critic expected.
    3. For a few epochs, in minibatches, make actions with A > 0 likelier and the others less likely,
       but stop once an action's probability has moved by more than a small factor: the clip.
    4. In the same steps, move the critic towards the returns.

    python cleanrl/ppo_continuous_action.py --env-id Pendulum-v1

This file adds to the paper, each under a flag:
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised observations, rewards, advantages, gradients and hidden layers
    - actions scaled to their bounds, with noise that starts by their number and is held in a falling band
    - a brake on the actor's step size, by the KL divergence of an update
    - staggered first episodes, and a novelty bonus while rewards are rare
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.script import Addition, Hardware, Inherited, Network, NewAddition, Variant, rules
from cleanrl_utils.script import SimulatorArgs, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, flatten, float32_bounds, load_env, make_batch, without_idle
from cleanrl_utils.script import CompiledStep, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy, load_checkpoint, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary
from cleanrl_utils.script import ranks  # for torchrun's processes. With one process, its calls change nothing.


@dataclass(kw_only=True)
class Args(SimulatorArgs):
    """PPO for continuous actions."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, or your own as module:Name or path/file.py:Name

    # The paper's
    total_timesteps: int = 1_000_000  # environment steps to train for
    num_envs: int = 16  # environments stepped side by side
    num_steps: int = 128  # steps of each environment in a rollout
    num_minibatches: int = 8  # gradient steps in an epoch
    update_epochs: int = 6  # passes over each rollout
    learning_rate: rules.PositiveFloat = 1.2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to 0
    gamma: rules.Fraction | None = None  # discount factor; by default 0.995, or 0.99 for episodes under 400 steps
    gae_lambda: rules.Fraction = 0.92  # 0 trusts the critic, 1 trusts the sampled rewards
    clip_coef: rules.PositiveFloat = 0.2  # how far the probability ratio may move from 1
    anneal_clip: bool = False  # lower --clip-coef linearly to 0
    ent_coef: rules.FiniteFloat = 0.0  # weight of the entropy bonus; it moves the noise only within its band
    vf_coef: rules.NonNegativeFloat = 0.5  # weight of the value loss
    hidden_sizes: Network[rules.Widths] = (64, 64)  # layer widths of the actor and of the critic
    activation: Network[Literal["silu", "tanh", "relu", "elu"]] = "silu"  # the hidden layers' non-linearity

    # Our additions
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool] = True  # estimate the advantages again before every epoch
    norm_adv: Addition[rules.MinibatchSwitch] = True  # standardise the advantages of each minibatch
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # standardise observations by their running mean and variance
    norm_reward: Addition[bool] = True  # divide rewards by the running deviation of the discounted return
    centre_rewards: NewAddition[bool] = True  # and first subtract their mean, while all episodes are equally long
    layer_norm: Addition[Inherited[bool]] = True  # normalise each hidden layer
    rescale_actions: Addition[Inherited[bool]] = True  # map the policy's [-1, 1] onto the action bounds
    init_logstd: Addition[rules.LogStd | None] = None  # log of the first noise; by default by the number of actions
    anneal_std: Addition[bool] = True  # keep the learned noise in a band that falls linearly to --final-std
    final_std: Addition[rules.PositiveFloat | None] = None  # that band's last top; by default 0.12, over 0.025
    kl_limit: NewAddition[rules.OptionalLimit | None] = None  # brake the actor to this KL an update; 0 turns it off
    stagger_episodes: NewAddition[bool] = True  # cut the first episodes short, so that they do not run in step
    novelty_coef: NewAddition[rules.NonNegativeFloat] = 0.02  # bonus for unusual observations while rewards are rare
    compile: Hardware[bool | None] = None  # torch.compile the update; by default if the run is long enough to repay it

    # Variants
    critic_lr_scale: Variant[rules.PositiveFloat] = 1.0  # the critic's step size, as a multiple of --learning-rate
    critic_gain: Variant[rules.NonNegativeFloat] = 1.0  # size of the critic's last weights at the start
    bound_coef: Variant[rules.NonNegativeFloat] = 0.0  # weight of a penalty on action means outside the bounds
    rpo_alpha: Variant[rules.NonNegativeFloat] = 0.0  # half-width of uniform noise on the action mean in updates (RPO)
    barron_alpha_c: Variant[rules.BarronShape] = (2.0, 1.0)  # Barron's loss for values and advantages
    advantage_scaled_clip: Variant[bool] = False  # widen each sample's clip range by its |advantage|
    constraint: Variant[rules.Constraints] = ("clip",)  # what holds the policy back
    kl_target: Variant[rules.PositiveFloat] = 0.01  # where the penalty of --constraint kl starts
    kl_scale: Variant[rules.NonNegativeFloat] = 1.0  # the weight of that penalty
    opt_clip: Variant[rules.PositiveFloat] = 0.1  # how far --constraint opt lets a raw output move
    entropy_reward_scale: Variant[rules.NonNegativeFloat] = 0.0  # add the policy's entropy to the reward


# Environments


def make_env(args: Args) -> gym.Env:
    """One environment, with its observation as a flat vector."""
    env = load_env(args, actions=(gym.spaces.Box,))
    # Add your own wrappers here.
    return flatten(env, args)


# Agent


def layer_init(layer: Any, gain: float = math.sqrt(2)) -> Any:
    """Orthogonal weights keep the size of a signal steady from layer to layer (Saxe et al. 2014)."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    activation = {"silu": nn.SiLU, "tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}[args.activation]
    layers = []
    for width in args.hidden_sizes:
        layers.append(layer_init(nn.Linear(inputs, width)))
        layers += [nn.LayerNorm(width), activation()] if args.layer_norm else [activation()]
        inputs = width
    return nn.Sequential(*layers, layer_init(nn.Linear(inputs, outputs), output_gain))


class Agent(nn.Module):
    """The policy is a Gaussian: the actor gives its mean, and its spread is the same in every state."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        action_size = math.prod(action_space.shape)
        seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        self.critic = make_mlp(observation_space.shape[0], 1, args.critic_gain, args)
        self.actor_mean = seen.before(make_mlp(seen.size, action_size, 0.01, args))  # every mean starts near 0
        self.actor_logstd = nn.Parameter(torch.full((action_size,), first_logstd(action_size, args)))
        self.scaler = ActionScaler(action_space, args.rescale_actions)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:  # [batch, obs_size] -> [batch, action_size]
        """a = mu(s) + sigma * noise. With standard normal noise, that is a draw from the policy."""
        return self.actor_mean(obs) + self.actor_logstd.exp() * noise

    def get_value(self, obs: Tensor) -> Tensor:  # [..., obs_size] -> [...]
        return self.critic(obs).squeeze(-1)


def gaussian_log_prob(actions: Tensor, mean: Tensor, logstd: Tensor) -> Tensor:  # [..., action_size] -> [...]
    """log pi(a) = sum_j -(a_j - mu_j)^2 / (2 sigma_j^2) - log sigma_j - log(2 pi) / 2."""
    return (-0.5 * ((actions - mean) / logstd.exp()).square() - logstd - 0.5 * math.log(2 * math.pi)).sum(-1)


def gaussian_entropy(logstd: Tensor) -> Tensor:  # [..., action_size] -> [...]
    """H = sum_j log sigma_j + log(2 pi e) / 2."""
    return (logstd + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


# Rollout


class Rollout(NamedTuple):
    obs: Tensor  # [steps + 1, envs, obs_size]  the last row is where the next rollout starts
    actions: Tensor  # [steps, envs, action_size]  as sampled: the ratio needs them before clipping
    rewards: Tensor  # [steps, envs]
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    final_obs: Tensor  # [time limits, obs_size]  the true last observation of each truncated episode
    final_index: Tensor  # [time limits]  where each belongs in a flattened [steps, envs]
    idle: Tensor | None = None  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, start: Tensor, normalizer: "ObsNormalizer", reward_scaler: "RewardScaler", args: Args
) -> Rollout:
    """Act for `num_steps` steps. Only the actor runs here; values and log-probabilities come later, in one batch."""
    device = start.device
    shape = (args.num_steps, args.num_envs)
    obs = [start]
    actions = []
    final_obs = [start[:0]]
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    truncated = np.zeros(shape, bool)
    idle = np.zeros(shape, bool)
    noise = torch.randn(*shape, len(agent.actor_logstd), device=device)
    for t in range(args.num_steps):
        actions.append(agent.act(obs[t], noise[t]))
        step = envs.step(agent.scaler(actions[t]).cpu().numpy())
        rewards[t] = step.reward
        terminated[t] = step.terminated
        truncated[t] = step.truncated
        idle[t] = envs.idle
        obs.append(normalizer(step.obs, learn=True).to(device))
        if step.truncated.any():
            final_obs.append(normalizer(step.final_obs[step.truncated]).to(device))
    if not args.bootstrap_truncation:
        terminated |= truncated
    if args.norm_reward:
        rewards = ranks.jointly(reward_scaler, rewards, terminated | truncated, terminated)
    return Rollout(
        obs=torch.stack(obs),
        actions=torch.stack(actions),
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        final_obs=torch.cat(final_obs),
        final_index=torch.tensor(np.flatnonzero(truncated), device=device),
        idle=torch.tensor(idle, device=device),
    )


# Advantages


def compute_gae(
    rewards: Tensor,  # [steps, envs]
    values: Tensor,  # [steps, envs]  V(s_t)
    next_values: Tensor,  # [steps, envs]  V(s_t+1), from the true last observation where an episode ended
    terminated: Tensor,  # [steps, envs]
    truncated: Tensor,  # [steps, envs]
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016, eq. 16).

    delta_t = r_t + gamma * V(s_t+1) - V(s_t)
    A_t = delta_t + gamma * lambda * A_t+1
    """
    # A time limit ends the episode but not the task, so only a termination zeroes the next value.
    next_values = next_values.masked_fill(terminated.bool(), 0.0)
    deltas = (rewards + gamma * next_values - values).numpy(force=True)  # NumPy is faster at a loop of small rows
    # Either kind of ending stops the sum, because the next row belongs to another episode.
    goes_on = ~terminated.logical_or(truncated).numpy(force=True)
    advantages = deltas.copy()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] = deltas[t] + gamma * gae_lambda * advantages[t + 1] * goes_on[t]
    return torch.from_numpy(advantages).to(rewards.device)


@torch.no_grad()
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages and the values that they rest on, both [batch], by the critic as it is now."""
    assert args.gamma is not None
    values = agent.get_value(rollout.obs)
    next_values = values[1:].clone()
    # After a time limit the next row holds a new episode, so the old one's future is valued from its last observation.
    next_values.view(-1)[rollout.final_index] = agent.get_value(rollout.final_obs)
    advantages = compute_gae(
        rollout.rewards, values[:-1], next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages.flatten(), values[:-1].flatten()


# Loss


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_size]
    actions: Tensor  # [batch, action_size]
    means: Tensor  # [batch, action_size]  this and the next three are as they were in the rollout
    logstds: Tensor  # [batch, action_size]
    log_probs: Tensor  # [batch]
    values: Tensor  # [batch]
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    mean = agent.actor_mean(batch.obs)
    values = agent.get_value(batch.obs)
    actions, mean, logstd = variant_inputs(batch, mean, agent.actor_logstd, args)  # by default, as they are
    entropy = gaussian_entropy(logstd)
    log_ratio = gaussian_log_prob(actions, mean, logstd) - batch.log_probs
    ratio = log_ratio.exp()
    advantages = batch.advantages
    if args.norm_adv:
        joint = ranks.join(advantages)
        advantages = (advantages - joint.mean()) / (joint.std() + 1e-8)

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages)
    value_loss = 0.5 * (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_values - batch.returns).square())
    loss = (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).mean()
    metrics = loss_metrics(policy_loss, value_loss, entropy, log_ratio, clip_coef)

    if args.bound_coef:  # not PPO, from here on
        loss = loss + args.bound_coef * agent.scaler.excess(mean).square().sum(-1).mean()
    if uses_loss_variants(args):
        kl = gaussian_kl(batch.means, batch.logstds, mean, logstd)
        change, variant_metrics = variant_change(ratio, advantages, values, entropy, kl, batch, clip_coef, args)
        return loss + change, metrics | variant_metrics
    return loss, metrics


@torch.no_grad()
def loss_metrics(
    policy_loss: Tensor, value_loss: Tensor, entropy: Tensor, log_ratio: Tensor, clip_coef: Tensor | float
) -> dict[str, Tensor]:
    ratio = log_ratio.exp()
    return {
        "losses/policy_loss": policy_loss.mean(),
        "losses/value_loss": value_loss.mean(),
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": ((ratio - 1).abs() > clip_coef).float().mean(),
    }


# Update


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    minibatch = Batch(*[column.index_select(0, indices) for column in batch])
    loss, metrics = ppo_loss(agent, minibatch, clip_coef, args)
    optimizer.zero_grad()
    loss.backward()
    ranks.average_gradients(agent, metrics)
    metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    return metrics


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, step: Callable, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Make `update_epochs` passes over a rollout, and return the last pass's metrics."""
    with torch.no_grad():
        obs = rollout.obs[:-1].flatten(0, 1)
        actions = rollout.actions.flatten(0, 1)
        means = agent.actor_mean(obs)
        logstds = agent.actor_logstd.repeat(len(obs), 1)
        log_probs = gaussian_log_prob(actions, means, logstds)
    advantages, values = estimate_advantages(agent, rollout, args)
    batch = Batch(obs, actions, means, logstds, log_probs, values, advantages, advantages + values)
    explained_variance = 1 - advantages.var(correction=0) / batch.returns.var(correction=0)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent, rollout, args)
            batch = batch._replace(advantages=advantages, returns=advantages + values)
        order = without_idle(torch.randperm(args.batch_size, device=obs.device), rollout.idle)
        minibatches = order.tensor_split(args.num_minibatches)
        history = [step(agent, optimizer, batch, indices, clip_coef, args) for indices in minibatches]
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    metrics = {tag: torch.stack([row[tag] for row in history]).mean() for tag in history[0]}
    return metrics | {"losses/explained_variance": explained_variance, "charts/policy_std": logstds[0].exp().mean()}


def anneal(agent: Agent, optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> Tensor:
    """Set the step sizes and return the clip range, for the share of the run that remains."""
    actor_group, critic_group = optimizer.param_groups
    actor_group["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    critic_group["lr"] = actor_group["lr"] * args.critic_lr_scale
    clip_coef = args.clip_coef * (remaining if args.anneal_clip else 1.0)
    return torch.tensor(clip_coef, device=agent.actor_logstd.device)  # a new float would compile the step again


# Evaluation


class Policy(TrainedPolicy):
    """A trained agent as users see it: raw observations in, the environment's actions out, nothing learning."""

    def __init__(self, agent: Agent, normalizer: dict[str, Any], norm_obs: bool) -> None:
        super().__init__()
        self.agent = agent
        self.norm_obs = norm_obs
        self.mean = nn.Buffer(normalizer["mean"])
        self.std = nn.Buffer((normalizer["var"] + 1e-8).sqrt())

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:  # [batch, obs_size] -> [batch, *shape]
        if self.norm_obs:
            obs = ((obs - self.mean) / self.std).clamp(-10, 10)
        if deterministic:
            return self.agent.scaler(self.agent.actor_mean(obs.float()))
        noise = torch.randn(len(obs), len(self.agent.actor_logstd), device=obs.device)
        return self.agent.scaler(self.agent.act(obs.float(), noise))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    agent = Agent(*stored_spaces(checkpoint), args)
    agent.load_state_dict(checkpoint["agent"])
    return Policy(agent, checkpoint["obs_normalizer"], args.norm_obs).ready(checkpoint)


# Training


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env, distributed=True) as args, make_batch(make_env, args) as envs:
        gamma = settle_args(args, envs)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        actor_weights = [*agent.actor_mean.parameters(), agent.actor_logstd]
        groups = [{"params": actor_weights}, {"params": list(agent.critic.parameters())}]
        optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        step = CompiledStep(gradient_step, args) if args.compile else gradient_step
        normalizer = ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        reward_scaler = RewardScaler(ranks.all_envs(args), gamma, args.centre_rewards)
        additions = Additions(agent, optimizer, reward_scaler, args)
        state = {"agent": agent, "optimizer": optimizer, "obs_normalizer": normalizer, "reward_scaler": reward_scaler}

        with Run(args, __file__, envs, state | additions.state, make_env, load_policy, callback) as run:
            obs = normalizer(envs.reset(run.env_seeds), learn=True).to(device)
            additions.start(envs, run)  # no line with `additions` is PPO: see below
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = anneal(agent, optimizer, remaining, args)
                additions.hold_noise(remaining)
                rollout = collect_rollout(agent, envs, obs, normalizer, reward_scaler, args)
                obs = rollout.obs[-1]
                additions.add_bonuses(rollout, remaining)
                with additions.braking(rollout):
                    metrics = update(agent, optimizer, rollout, step, clip_coef, args)
                run.end_iteration(metrics | additions.charts)  # logs, evaluates, saves and stops
    return run.summary


# ======================================================================================================================
# PPO ends here. The rest is optional, and a flag turns each part on or off.
# ======================================================================================================================


# Additions: putting observations, rewards and actions on one scale


class RunningMoments:
    """The mean and variance of all rows seen so far, by Welford's method, a batch at a time."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.mean = np.zeros(shape)
        self.var = np.ones(shape)
        self.count = 0

    def update(self, rows: np.ndarray) -> None:
        total = self.count + len(rows)
        if self.count == 0:
            self.mean = rows.mean(0, dtype=np.float64)  # keeps the offsets small, and so the variance precise
        offsets = rows - self.mean
        self.mean = self.mean + offsets.sum(0) / total
        self.var = (self.var * self.count + (offsets * (rows - self.mean)).sum(0)) / total
        self.count = total

    def state_dict(self) -> dict[str, Any]:
        return {"mean": torch.tensor(self.mean), "var": torch.tensor(self.var), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean = state["mean"].numpy()
        self.var = state["var"].numpy()
        self.count = state["count"]


class ObsNormalizer(RunningMoments):
    """Standardises observations. One serves all environments, and it works on their whole batch."""

    def __init__(self, shape: tuple[int, ...], enabled: bool) -> None:
        super().__init__(shape)
        self.enabled = enabled

    def __call__(self, obs: np.ndarray, learn: bool = False) -> Tensor:  # [envs, obs_size]
        if self.enabled:
            if learn:
                self.update(obs)
            obs = ((obs - self.mean) / np.sqrt(self.var + 1e-8)).clip(-10, 10)
        return torch.from_numpy(obs.astype(np.float32))


class RewardScaler(RunningMoments):
    """Divides rewards by the deviation of the discounted return, so that values are near 1 on any task.

    With `centre`, it first subtracts the mean reward. That leaves the best policy the same only while no episode can
    end sooner than another: otherwise the mean is what it pays to stay alive, or costs.
    """

    def __init__(self, num_envs: int, gamma: float, centre: bool = False) -> None:
        super().__init__()
        self.gamma = gamma
        self.centre = centre
        self.discounted = np.zeros(num_envs)
        self.ages = np.zeros(num_envs)  # steps into each environment's episode
        self.rewards = RunningMoments()
        self.level = 0.0  # the mean reward, once it is scaled
        self.earliest_end = math.inf  # the length of the shortest episode that terminated
        self.longest = 0.0

    @property
    def is_centring(self) -> bool:
        return self.centre and self.earliest_end >= self.longest

    def __call__(self, rewards: np.ndarray, ended: np.ndarray, terminated: np.ndarray | None = None) -> np.ndarray:
        """All are [steps, envs]."""
        if self.is_centring:
            self.measure_episodes(ended, ended if terminated is None else terminated)
        self.rewards.update(rewards.ravel())
        offset = self.needless_offset() if self.is_centring else 0.0
        returns = np.empty_like(rewards)
        for t, reward in enumerate(rewards - offset):
            returns[t] = self.gamma * self.discounted + reward
            self.discounted = np.where(ended[t], 0.0, returns[t])
        self.update(returns.ravel())
        if not self.centre:  # the usual form, whose two constants assume that rewards are near 1
            return (rewards / np.sqrt(self.var + 1e-8)).clip(-10, 10)
        mean = self.rewards.mean
        scale = np.sqrt(self.var + (1e-9 * mean) ** 2) or 1.0
        self.level = float((mean - offset) / scale)
        return ((rewards - mean) / scale).clip(-10, 10) + self.level

    def needless_offset(self) -> float:
        """The mean, but for some of a negative one. While steps cost, untried states look better, and get explored."""
        mean = float(self.rewards.mean)
        deviation = math.sqrt(self.rewards.var)
        is_constant = deviation <= 1e-9 * abs(mean)
        return mean + min(max(0.0, -mean), math.inf if is_constant else 3 * deviation)

    def measure_episodes(self, ended: np.ndarray, terminated: np.ndarray) -> None:
        ages = np.empty(ended.shape)
        for t in range(len(ended)):
            ages[t] = self.ages + 1
            self.ages = np.where(ended[t], 0, ages[t])
        self.longest = float(ages.max(initial=self.longest))
        self.earliest_end = float(ages[terminated].min(initial=self.earliest_end))

    def state_dict(self) -> dict[str, Any]:
        lengths = [self.earliest_end, self.longest]
        return super().state_dict() | {"rewards": self.rewards.state_dict(), "lengths": lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "rewards" in state:  # an older run has not kept these
            self.rewards.load_state_dict(state["rewards"])
            self.earliest_end, self.longest = state["lengths"]


class ActionScaler(nn.Module):
    """From the policy's units to the environment's: [-1, 1] is stretched over the bounds, and the rest is clipped."""

    def __init__(self, space: gym.spaces.Box, rescale: bool) -> None:
        super().__init__()
        low, high = (torch.from_numpy(bound) for bound in float32_bounds(space))
        stretch = (low < high) & (high - low < 1e6) & rescale  # a huge range only means "unbounded"
        self.shape = space.shape
        self.low = nn.Buffer(low)
        self.high = nn.Buffer(high)
        self.centre = nn.Buffer(torch.where(stretch, (low + high) / 2, 0.0))
        self.radius = nn.Buffer(torch.where(stretch, (high - low) / 2, 1.0))

    def forward(self, actions: Tensor) -> Tensor:  # [batch, action_size] -> [batch, *shape]
        return torch.addcmul(self.centre, self.radius, actions).clamp(self.low, self.high).view(-1, *self.shape)

    def excess(self, actions: Tensor) -> Tensor:
        """How far beyond the bounds each action lies, in the policy's units.

        Out there all samples are clipped to one action, so only a penalty on this pulls a mean back.
        """
        return actions - actions.clamp((self.low - self.centre) / self.radius, (self.high - self.centre) / self.radius)


# Additions: defaults that go by the task


def settle_args(args: Args, envs: Envs) -> float:
    """Fill in the flags that were left on auto, and return the discount factor."""
    action_size = math.prod(envs.action_space.shape)
    args.init_logstd = first_logstd(action_size, args)
    if args.kl_limit is None:
        args.kl_limit = default_kl_limit(action_size)
    if args.compile is None:
        args.compile = repays_compiling(args)
    if args.gamma is None:  # 0.995 looks 200 steps ahead, and short episodes give the critic too little of that
        args.gamma = 0.99 if (envs.max_episode_steps or math.inf) < 400 else 0.995
    return args.gamma


def first_logstd(action_size: int, args: Args) -> float:
    """sigma = min(1, sqrt(2 / d)). Few actions need bold noise to find a reward; many would drown in it."""
    return min(0.0, 0.5 * math.log(2 / action_size)) if args.init_logstd is None else float(args.init_logstd)


def default_kl_limit(action_size: int) -> float:
    """The KL divergence is a sum over the actions, so very many of them need more room."""
    return 0.025 + 0.006 * max(0, action_size - 20)


# Additions: exploring, and the size of a step


@torch.no_grad()
def narrow_noise(logstd: Tensor, remaining: float, args: Args, inherited: Tensor | None = None) -> None:
    """Left alone, the noise collapses early on some tasks and never falls on others. Hold it in [top / 2, top].

    A policy that came with less noise, `inherited`, is not pushed back up: it was not trained to bear more.
    """
    start = math.exp(first_logstd(len(logstd), args))
    # Forced to go almost without noise, a policy can fall apart. So by default it may keep 0.12 to the end.
    final, kept = (0.05, 0.12) if args.final_std is None else (args.final_std, 0.0)
    top = remaining * start + (1 - remaining) * min(start, final)
    bottom = torch.full_like(logstd, math.log(top / 2))
    logstd.clamp_(min=bottom if inherited is None else torch.min(bottom, inherited))
    logstd.clamp_(max=math.log(max(top, min(start, kept))))


def novelty(obs: Tensor) -> Tensor:  # [steps, envs, obs_size], standardised -> [steps, envs]
    """How lonely each observation is: log of the distance to the 8th nearest of 256 others (after Seo et al. 2021)."""
    points = obs.flatten(0, 1)
    others = points[torch.randint(len(points), (256,), device=obs.device)]
    log_distance = (torch.cdist(points, others).topk(8, largest=False).values[:, -1] + 1e-3).log()
    return (log_distance - log_distance.mean()).view(obs.shape[:2])  # centred, so that staying alive earns nothing


class Brake:
    """A ceiling on the actor's step size, which falls after an update whose KL divergence passed the limit.

    The clip does not bound an update: samples inside their range go on moving all the others.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.ceiling: float | None = None

    def step_size(self, scheduled: float, logstd: Tensor) -> float:
        if self.ceiling is None:  # nothing is measured yet, but KL = sum_j (change in mu_j)^2 / (2 sigma_j^2)
            self.ceiling = 0.012 * logstd.mean().exp().item() * math.sqrt(self.limit / len(logstd))
        self.ceiling = min(self.ceiling, scheduled)
        return self.ceiling

    def learn(self, kl: float) -> None:
        assert self.ceiling is not None
        self.ceiling *= min(1.2, max(0.5, (self.limit / max(kl, 1e-12)) ** 0.25))

    def state_dict(self) -> dict[str, Any]:
        return {"ceiling": self.ceiling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ceiling = state["ceiling"]


class Additions:
    """What `train` does around PPO's rollout and update. With their flags off, these methods do nothing."""

    def __init__(self, agent: Agent, optimizer: torch.optim.Optimizer, reward_scaler: RewardScaler, args: Args) -> None:
        self.agent = agent
        self.optimizer = optimizer
        self.reward_scaler = reward_scaler
        self.args = args
        self.seeks_novelty = bool(args.novelty_coef) and args.norm_obs and args.norm_reward  # it needs both scales
        self.brake = Brake(args.kl_limit) if args.kl_limit and args.kl_limit < math.inf else None
        self.entropy_reward = EntropyReward()
        self.state = {"entropy_reward": self.entropy_reward} | ({"brake": self.brake} if self.brake else {})
        self.charts: dict[str, float] = {}

    def start(self, envs: Envs, run: Run) -> None:
        args = self.args
        self.inherited_logstd = self.agent.actor_logstd.detach().clone()  # from --resume or --init-from, if any
        staggers = args.stagger_episodes and envs.can_stagger()
        if staggers and (limit := envs.max_episode_steps):
            # In step, a rollout would hold only the starts of episodes, and a later one only their ends.
            count = ranks.all_envs(args)
            envs.cut_first_episodes(ranks.own([limit * index // count for index in range(count)]))
        run.name_additions(
            stagger_episodes=staggers,
            novelty_coef=self.seeks_novelty,
            centre_rewards=args.norm_reward,
            final_std=args.anneal_std,
        )

    def hold_noise(self, remaining: float) -> None:
        if self.args.anneal_std:
            narrow_noise(self.agent.actor_logstd, remaining, self.args, self.inherited_logstd)

    def add_bonuses(self, rollout: Rollout, remaining: float) -> None:
        args = self.args
        self.charts = {}
        # With no reward to follow, the policy would follow the critic's errors, and soon stop exploring.
        if self.seeks_novelty and (density := self.density_of_prizes(ranks.join(rollout.rewards, axis=1))) < 0.01:
            rollout.rewards.add_(remaining * args.novelty_coef * novelty(rollout.obs[:-1]))
            self.charts["charts/reward_density"] = density
        if args.entropy_reward_scale:
            entropy = gaussian_entropy(self.agent.actor_logstd.detach())
            bonus = self.entropy_reward(ranks.join(rollout.rewards, axis=1), entropy)
            rollout.rewards.add_(args.entropy_reward_scale * bonus)

    def density_of_prizes(self, rewards: Tensor) -> float:
        """The share of steps with an unusual reward. If those are penalties, all other steps are the prize."""
        if self.reward_scaler.is_centring:
            usual = rewards.median().item()
            are_penalties = usual > self.reward_scaler.level + 1e-6  # they have pulled the mean below the usual reward
        else:
            usual = 0.0
            are_penalties = bool(self.reward_scaler.mean < 0)
        return 1.0 if are_penalties else (rewards != usual).count_nonzero().item() / rewards.numel()

    @contextmanager
    def braking(self, rollout: Rollout) -> Iterator[None]:
        """Lower the actor's step size for one update, then measure how far the policy moved."""
        if self.brake is None:
            yield
            return
        obs = rollout.obs[:-1:8]  # a sample is enough
        old_mean = self.agent.actor_mean(obs).detach()
        old_logstd = self.agent.actor_logstd.detach().clone()
        actor_group = self.optimizer.param_groups[0]
        scheduled = actor_group["lr"]
        actor_group["lr"] = self.brake.step_size(scheduled, old_logstd)
        self.charts["charts/kl_brake"] = actor_group["lr"] / scheduled
        yield
        actor_group["lr"] = scheduled
        kl = gaussian_kl(old_mean, old_logstd, self.agent.actor_mean(obs), self.agent.actor_logstd)
        self.brake.learn(ranks.join(kl, axis=1).mean().item())


def gaussian_kl(old_mean: Tensor, old_logstd: Tensor, mean: Tensor, logstd: Tensor) -> Tensor:
    """KL(old || new) = sum of log(sigma / sigma_old) + (sigma_old^2 + (mu - mu_old)^2) / (2 sigma^2) - 1/2."""
    spread = (2 * old_logstd).exp() + (mean - old_mean).square()
    return (logstd - old_logstd + spread / (2 * (2 * logstd).exp()) - 0.5).sum(-1)


# Variants: all are off by default


def variant_inputs(batch: Batch, mean: Tensor, logstd: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The actions, the mean and the log deviation, as --rpo-alpha and --constraint opt have the loss see them."""
    actions = batch.actions
    if "opt" in args.constraint:
        mean = KeepNear.apply(mean, batch.means, args.opt_clip)
        logstd = KeepNear.apply(logstd.expand_as(mean), batch.logstds, args.opt_clip)
    if args.rpo_alpha:  # to the log-probability, noise taken from the action is noise added to the mean
        actions = actions - args.rpo_alpha * (2 * torch.rand_like(mean) - 1)
    return actions, mean, logstd


def uses_loss_variants(args: Args) -> bool:
    return tuple(args.barron_alpha_c) != (2, 1) or args.advantage_scaled_clip or tuple(args.constraint) != ("clip",)


def barron_loss(x: Tensor, alpha: float, c: float) -> Tensor:
    """rho(x) of Barron 2019 (arXiv 1701.03077): x^2 / 2 at alpha = 2, and gentler on outliers below that."""
    u = (x / c).square()
    b = abs(alpha - 2)
    if alpha == 2:
        return u / 2
    if alpha == 0:
        return torch.log1p(u / 2)
    if alpha == -math.inf:
        return -torch.expm1(-u / 2)
    return b / alpha * torch.expm1(alpha / 2 * torch.log1p(u / b))


def barron_slope(x: Tensor, alpha: float, c: float) -> Tensor:
    """rho'(x)."""
    u = (x / c).square()
    if alpha == 2:
        return x / c**2
    if alpha == -math.inf:
        return x / c**2 * torch.exp(-u / 2)
    return x / c**2 * torch.exp((alpha / 2 - 1) * torch.log1p(u / abs(alpha - 2)))


class KeepNear(torch.autograd.Function):
    """The identity, except that an output more than `limit` from its old value cannot be pushed further away."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, old_output: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward(output - old_output > limit, output - old_output < -limit)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        above, below = ctx.saved_tensors
        return grad.masked_fill(above & (grad < 0) | below & (grad > 0), 0.0), None, None


def variant_terms(
    ratio: Tensor,
    advantages: Tensor,
    values: Tensor,
    entropy: Tensor,
    kl: Tensor,
    batch: Batch,
    clip_coef: Tensor,
    args: Args,
    plain: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's policy loss, value loss and entropy bonus, under the variants or, if `plain`, under none."""
    alpha, c = (2.0, 1.0) if plain else args.barron_alpha_c
    constraint = ("clip",) if plain else args.constraint
    advantages = barron_slope(advantages, alpha, c)
    radius = clip_coef * advantages.abs() if args.advantage_scaled_clip and not plain else clip_coef
    policy_loss = -ratio * advantages
    if "clip" in constraint:
        policy_loss = torch.max(policy_loss, -ratio.clamp(1 - radius, 1 + radius) * advantages)
    value_loss = barron_loss(values - batch.returns, alpha, c)
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-radius, radius)
        value_loss = torch.max(value_loss, barron_loss(clipped_values - batch.returns, alpha, c))
    if "kl" in constraint:  # past the target, a sample keeps only a penalty that pulls it back
        within = kl <= args.kl_target
        penalty = args.kl_scale * (kl - args.kl_target).square() / args.kl_target
        policy_loss = torch.where(within, policy_loss, penalty)
        entropy = entropy * within
    return policy_loss, value_loss, entropy


def variant_change(
    ratio: Tensor,
    advantages: Tensor,
    values: Tensor,
    entropy: Tensor,
    kl: Tensor,
    batch: Batch,
    clip_coef: Tensor,
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The variants' loss less plain PPO's, and their metrics. As it is added, an edit to `ppo_loss` still counts."""
    inputs = (ratio, advantages, values, entropy, kl, batch, clip_coef, args)
    policy_loss, value_loss, bonus = variant_terms(*inputs)
    plain_policy_loss, plain_value_loss, _ = variant_terms(*inputs, plain=True)
    change = policy_loss - plain_policy_loss
    change = change + args.vf_coef * (value_loss - plain_value_loss) - args.ent_coef * (bonus - entropy)
    metrics = {"losses/policy_loss": policy_loss.detach().mean(), "losses/value_loss": value_loss.detach().mean()}
    return change.mean(), metrics


class EntropyReward:
    """The policy's entropy in the units of the reward: times the root mean square of all rewards so far."""

    def __init__(self) -> None:
        self.sum_of_squares = 0.0
        self.count = 0

    def __call__(self, rewards: Tensor, entropy: Tensor) -> Tensor:
        self.sum_of_squares += rewards.cpu().double().square().sum().item()
        self.count += rewards.numel()
        return math.sqrt(self.sum_of_squares / self.count) * entropy

    def state_dict(self) -> dict[str, Any]:
        return {"sum_of_squares": self.sum_of_squares, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sum_of_squares = state["sum_of_squares"]
        self.count = state["count"]


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
