"""Proximal Policy Optimization for discrete actions (Schulman et al. 2017, arXiv 1707.06347).

Repeat:
    1. Act with the policy in several environments, and keep what happens: the rollout.
    2. Estimate each action's advantage A, how much better it did than the critic expected.
    3. For a few epochs, in minibatches, make actions with A > 0 likelier and the others less likely,
       but stop once an action's probability has moved by more than a small factor: the clip.
    4. In the same steps, move the critic towards the returns.

    python cleanrl/ppo.py --env-id CartPole-v1

This file adds to the paper, each under a flag:
    - action masks: an illegal choice gets no probability (Huang and Ontanon 2020, arXiv 2006.14171)
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised observations, rewards, advantages, gradients and hidden layers
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.script import Addition, Hardware, Inherited, Network, rules
from cleanrl_utils.script import ScriptArgs, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, choices_of, flatten, load_env, make_batch, without_idle
from cleanrl_utils.script import CompiledStep, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy
from cleanrl_utils.script import load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics


@dataclass(kw_only=True)
class Args(ScriptArgs):
    """PPO for discrete actions."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "CartPole-v1"  # a Gymnasium id, or your own as module:Name or path/file.py:Name

    # The paper's
    total_timesteps: int = 500_000  # environment steps to train for
    num_envs: int = 16  # environments stepped side by side
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 4  # passes over each rollout
    learning_rate: rules.PositiveFloat = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to 0
    gamma: rules.Fraction = 0.99  # discount factor
    gae_lambda: rules.Fraction = 0.95  # 0 trusts the critic, 1 trusts the sampled rewards
    clip_coef: rules.PositiveFloat = 0.2  # how far the probability ratio may move from 1
    anneal_clip: bool = False  # lower --clip-coef linearly to 0
    ent_coef: rules.FiniteFloat = 0.01  # weight of the entropy bonus
    vf_coef: rules.NonNegativeFloat = 0.5  # weight of the value loss
    hidden_sizes: Network[rules.Widths] = (64, 64)  # layer widths of the actor and of the critic
    activation: Network[Literal["silu", "tanh", "relu", "elu"]] = "silu"  # the hidden layers' non-linearity

    # Our additions
    mask_actions: Addition[bool] = True  # apply the environment's action mask, if it has one
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool] = True  # estimate the advantages again before every epoch
    norm_adv: Addition[bool] = True  # standardise the advantages
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # standardise observations by their running mean and variance
    norm_reward: Addition[bool] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    layer_norm: Addition[Inherited[bool]] = True  # normalise each hidden layer
    compile: Hardware[bool | None] = None  # torch.compile the update; by default if the run is long enough to repay it


# Environments


def make_env(args: Args) -> gym.Env:
    """One environment, with its observation as a flat vector (a Discrete one becomes one-hot)."""
    env = load_env(args, actions=(gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary))
    # Add your own wrappers here.
    return flatten(env, args, mask_actions=args.mask_actions)


# Scales: one set of defaults has to serve observations and rewards in any unit


class ObsNormalizer(nn.Module):
    """(obs - mean) / deviation, by all observations so far. An entry that has never changed comes out as 0."""

    def __init__(self, shape: tuple[int, ...], enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.var = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.std = nn.Buffer(torch.full_like(self.var, math.inf), persistent=False)
        self.waiting: list[np.ndarray] = []
        self.register_load_state_dict_post_hook(ObsNormalizer.set_std)

    def forward(self, obs: Tensor) -> Tensor:  # [batch, *shape]
        return ((obs - self.mean) / self.std).clamp(-10, 10).float() if self.enabled else obs.float()

    def learn(self, obs: np.ndarray) -> None:  # [envs, *shape]
        """Add a batch to the moments (Chan et al. 1979), in NumPy, which is faster at such small arrays."""
        if not self.enabled:
            return
        self.waiting.append(obs)
        if len(self.waiting) * len(obs) < 256 and self.count.item() > 4096:  # by now, a few rows change little
            return
        rows = np.concatenate(self.waiting)
        self.waiting.clear()
        count, mean, var = self.count.numpy(), self.mean.numpy(), self.var.numpy()  # views of the buffers
        if count == 0:
            mean[...] = rows[0]  # keeps the offsets small, and so the variance precise
        limit = 30 * self.std.numpy()  # or one freak number would own the variance for the rest of the run
        offsets = (rows - mean).clip(-limit, limit)
        total = float(count) + len(rows)
        shift = offsets.sum(0) / total
        var[...] = (var * count + np.square(offsets).sum(0)) / total - np.square(shift)
        mean += shift
        count[...] = total
        self.set_std()

    def set_std(self, *_: Any) -> None:
        """No epsilon, which would assume a unit. A spread that is only the mean's rounding is no change."""
        std = np.sqrt(self.var.numpy())
        self.std.numpy()[...] = np.where(std > 1e-12 * np.abs(self.mean.numpy()), std, math.inf)


class RecentMedian(nn.Module):
    """The median of the last 50 numbers. Unlike a mean, it cannot be owned by one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers = nn.Buffer(torch.zeros(50, dtype=torch.float64))
        self.count = nn.Buffer(torch.tensor(0))

    def add(self, number: float) -> None:
        self.numbers[self.count % len(self.numbers)] = number
        self.count.add_(1)

    def forward(self) -> float:
        return self.numbers[: self.count].median().item() if self.count else 0.0


class LimitPrize(nn.Module):
    """Takes a prize for lasting until the time limit out of the rewards, and charges a termination what it forfeits.

    That is the potential b gamma^(T - t) / (1 - gamma^T), so the best policy stays as it is (Ng et al. 1999). Left
    in, the prize would be credited to whatever grows with time, since the critic has no clock.
    """

    def __init__(self, gamma: float, limit: int | None) -> None:
        super().__init__()
        self.gamma = gamma
        self.limit = limit  # T
        self.prize = RecentMedian()  # b, what the last step pays beyond an average one
        self.ages: Any = 0  # t, for each environment

    def forward(self, rewards: np.ndarray, terminated: np.ndarray, ended: np.ndarray, idle: np.ndarray) -> np.ndarray:
        if not self.limit:
            return rewards
        ages = np.empty(rewards.shape)
        for t, goes_on in enumerate(~(ended | idle)):
            ages[t] = self.ages + 1
            self.ages = ages[t] * goes_on
        is_last = ended & (ages == self.limit)
        if is_last.any():
            self.prize.add(rewards[is_last].mean() - rewards[~idle].mean())
        forfeited = self.gamma ** (self.limit - ages).clip(0) / (1 - self.gamma**self.limit or 1)
        return rewards - self.prize() * np.where(terminated, forfeited, is_last)


class RewardScaler(nn.Module):
    """r' = (r - c * leak) / scale, with leak = 1 - gamma * (1 - terminated), so that values are near 1 on any task.

    The leaks of any future, discounted, add up to 1. So every value falls by the same c, whether episodes end or not,
    and the best policy stays as it is. To subtract the mean reward instead would put a price on staying alive.
    """

    def __init__(self, gamma: float, offset: Callable[[np.ndarray], float] | None, limit: int | None = None) -> None:
        super().__init__()
        self.gamma = gamma
        self.offset = offset  # from a rollout's rewards to what c takes out of each; with None, c is 0
        self.without_prize = LimitPrize(gamma, limit if offset else None)
        self.level = RecentMedian()  # c, the value of an average state
        self.spread = RecentMedian()  # the deviation of the discounted return within a rollout
        self.widest = nn.Buffer(torch.zeros((), dtype=torch.float64))  # the highest that this median has been
        self.scale = 1.0

    def forward(self, rewards: np.ndarray, leaks: np.ndarray) -> np.ndarray:
        return (rewards - self.level() * leaks) / self.scale

    def learn(self, rewards: np.ndarray, terminated: np.ndarray, ended: np.ndarray, idle: np.ndarray) -> np.ndarray:
        """Learn from a rollout, and return its scaled rewards. All are [steps, envs]."""
        rewards = self.without_prize(rewards, terminated, ended, idle)
        leaks = np.where(idle, 0.0, 1 - self.gamma * ~terminated)
        mean_leak = leaks[~idle].mean() or 1 / len(leaks)  # at gamma = 1, nothing leaks until an episode terminates
        self.level.add(self.offset(rewards[~idle]) / mean_leak if self.offset else 0.0)
        returns = rewards - self.level() * leaks
        for t, discount in enumerate(self.gamma * ~ended[:-1]):
            returns[t + 1] += discount * returns[t]
        spread = float(returns[~idle].std())
        if spread > 1e-12 * abs(self.level()):  # a rollout with nothing but c says nothing of the unit
            self.spread.add(spread)
        if self.spread.count >= 5:  # on a mastered task it collapses, and the critic could no longer value a fall
            self.widest.clamp_(min=self.spread())
        self.scale = max(self.widest.item(), self.spread(), spread / 10) or 1.0  # a freak shrinks only its own rollout
        return self(rewards, leaks)


def needless_offset(rewards: np.ndarray) -> float:
    """The mean, but for some of a negative one. While steps cost, untried states look better, and get explored."""
    mean = float(rewards.mean())
    deviation = float(rewards.std())
    is_constant = deviation <= 1e-12 * abs(mean)
    return mean + min(max(0.0, -mean), math.inf if is_constant else 3 * deviation)


# The action distribution


class Categorical(nn.Module):
    """The distribution of discrete actions: a softmax for each part. A Discrete action has one part.

    Its methods take what `forward` returns, called the outputs: a logit for each choice, part after part.
    """

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        first, counts = (torch.from_numpy(column) for column in choices_of(space))
        self.size = int(counts.sum())  # how many numbers the actor has to give
        self.first = nn.Buffer(first.view(space.shape or ()), persistent=False)  # each part's lowest action
        self.places = nn.Buffer(counts.cumsum(0) - counts, persistent=False)  # where each part's logits start
        self.blocks = [(len(list(parts)), choices) for choices, parts in groupby(counts.tolist())]

    def forward(self, logits: Tensor, legal: Tensor | None = None) -> Tensor:  # [..., size]
        """exp(-1e9) is exactly 0: an illegal choice is never drawn, adds no entropy and gets no gradient."""
        return logits if legal is None else logits.where(legal, -1e9)

    def split(self, outputs: Tensor) -> list[Tensor]:  # -> each [..., parts, choices]
        """Neighbouring parts with equally many choices form one block, so that nothing is padded."""
        pieces = outputs.split([parts * choices for parts, choices in self.blocks], -1)
        return [piece.unflatten(-1, block) for piece, block in zip(pieces, self.blocks)]

    def log_softmax(self, outputs: Tensor) -> Tensor:  # -> [..., size]
        if len(self.places) == 1:
            return outputs.log_softmax(-1)
        return torch.cat([block.log_softmax(-1).flatten(-2) for block in self.split(outputs)], -1)

    def sample(self, outputs: Tensor) -> Tensor:  # -> [..., parts]
        """With Gumbel noise on the logits, the largest is a draw from their softmax."""
        return self.mode(outputs - torch.empty_like(outputs).exponential_().log())

    def mode(self, outputs: Tensor) -> Tensor:  # -> [..., parts]
        return torch.cat([block.argmax(-1) for block in self.split(outputs)], -1)

    def log_prob(self, actions: Tensor, outputs: Tensor) -> Tensor:  # -> [...]
        """The parts are drawn independently, so their log-probabilities add, and so do their entropies."""
        return self.log_softmax(outputs).gather(-1, actions + self.places).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:  # -> [...]
        """H = -sum_j p_j log p_j."""
        log_probs = self.log_softmax(outputs)
        return -(log_probs.exp() * log_probs).sum(-1)

    def to_env(self, actions: Tensor) -> Tensor:  # [batch, parts] -> [batch, *shape]
        return actions.view(-1, *self.first.shape) + self.first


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
    """The actor says what to do in a state, and the critic how much reward to expect from there."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.distribution = Categorical(action_space)
        seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        self.critic = make_mlp(observation_space.shape[0], 1, 1.0, args)
        self.actor = seen.before(make_mlp(seen.size, self.distribution.size, 0.01, args))  # starts near uniform

    def get_outputs(self, obs: Tensor, legal: Tensor | None = None) -> Tensor:  # [..., obs_size] -> [..., choices]
        return self.distribution(self.actor(obs), legal)

    def get_value(self, obs: Tensor) -> Tensor:  # [..., obs_size] -> [...]
        return self.critic(obs).squeeze(-1)

    def act(self, obs: Tensor, legal: Tensor) -> tuple[Tensor, Tensor]:
        """Actions drawn from the policy, and the outputs that they were drawn from."""
        outputs = self.get_outputs(obs, legal)
        return self.distribution.sample(outputs), outputs


# Rollout


class Rollout(NamedTuple):
    obs: Tensor  # [steps + 1, envs, obs_size]  the last row is where the next rollout starts
    legal: Tensor  # [steps, envs, choices]  all true, unless the environment has a mask
    actions: Tensor  # [steps, envs, parts]
    outputs: Tensor  # [steps, envs, choices]
    rewards: Tensor  # [steps, envs]  scaled
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    final_obs: Tensor  # [time limits, obs_size]  the true last observation of each truncated episode
    idle: Tensor  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, start: Tensor, normalizer: ObsNormalizer, reward_scaler: RewardScaler, args: Args
) -> Rollout:
    """Act for `num_steps` steps. Only the actor runs here; the values come later, in one batch."""
    device = start.device
    obs = [start]
    final_obs = [start[:0]]
    choices = []
    rewards = np.zeros((args.num_steps, args.num_envs))
    terminated, truncated, idle = np.zeros((3, *rewards.shape), bool)
    legal = torch.ones(*rewards.shape, agent.distribution.size, dtype=torch.bool, device=device)
    for t in range(args.num_steps):
        if envs.legal is not None:
            legal[t] = torch.from_numpy(envs.legal)
        actions, outputs = agent.act(obs[t], legal[t])
        step = envs.step(agent.distribution.to_env(actions).cpu().numpy())
        choices.append((actions, outputs))
        rewards[t] = step.reward
        terminated[t] = step.terminated
        truncated[t] = step.truncated
        idle[t] = envs.idle
        normalizer.learn(step.obs)
        obs.append(normalizer(torch.from_numpy(step.obs)).to(device))
        if step.truncated.any():
            final_obs.append(normalizer(torch.from_numpy(step.final_obs[step.truncated])).to(device))
    if not args.bootstrap_truncation:
        terminated |= truncated
    if args.norm_reward:
        rewards = reward_scaler.learn(rewards, terminated, terminated | truncated, idle)
    actions, outputs = (torch.stack(column) for column in zip(*choices))
    return Rollout(
        obs=torch.stack(obs),
        legal=legal,
        actions=actions,
        outputs=outputs,
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        final_obs=torch.cat(final_obs),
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
def estimate_advantages(get_value: Callable, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages and the values that they rest on, both [batch], by the critic as it is now."""
    values = get_value(rollout.obs)
    next_values = values[1:].clone()
    # After a time limit the next row holds a new episode, so the old one's future is valued from its last observation.
    next_values[rollout.truncated] = get_value(rollout.final_obs)
    advantages = compute_gae(
        rollout.rewards, values[:-1], next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages.flatten(), values[:-1].flatten()


def standardised(advantages: Tensor, whole_batch: Tensor) -> Tensor:
    """Not by each minibatch, where a rare large advantage would set the scale, and so shrink itself."""
    return (advantages - whole_batch.mean()) / (whole_batch.std(correction=0) + 1e-8)


# Loss


class Batch(NamedTuple):
    obs: Tensor  # [batch, obs_size]
    legal: Tensor  # [batch, choices]  so that the loss sees the distribution that acted
    actions: Tensor  # [batch, parts]
    log_probs: Tensor  # [batch]  this and the next are as they were in the rollout
    values: Tensor  # [batch]
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    outputs = agent.get_outputs(batch.obs, batch.legal)
    values = agent.get_value(batch.obs)
    entropy = agent.distribution.entropy(outputs)
    log_ratio = agent.distribution.log_prob(batch.actions, outputs) - batch.log_probs
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    policy_loss = -torch.min(ratio * batch.advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantages)
    value_loss = 0.5 * (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_values - batch.returns).square())
    loss = (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).mean()
    return loss, loss_metrics(policy_loss, value_loss, entropy, log_ratio, clip_coef)


# Update


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    minibatch = Batch(*[column.index_select(0, indices) for column in batch])
    loss, metrics = ppo_loss(agent, minibatch, clip_coef, args)
    optimizer.zero_grad()
    loss.backward()
    metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    return metrics


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, step: Callable, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Make `update_epochs` passes over a rollout, and return the last pass's metrics."""
    obs, legal, actions = (column.flatten(0, 1) for column in (rollout.obs[:-1], rollout.legal, rollout.actions))
    log_probs = agent.distribution.log_prob(rollout.actions, rollout.outputs).flatten()
    real = ~rollout.idle.flatten()
    advantages, first_values = estimate_advantages(agent.get_value, rollout, args)
    returns = advantages + first_values
    charts = advantage_metrics(advantages, returns)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent.get_value, rollout, args)
            returns = advantages + values
        weights = standardised(advantages, advantages[real]) if args.norm_adv else advantages
        batch = Batch(obs, legal, actions, log_probs, first_values, weights, returns)
        order = without_idle(torch.randperm(args.batch_size, device=obs.device), rollout.idle)
        minibatches = order.tensor_split(args.num_minibatches)
        history = [step(agent, optimizer, batch, indices, clip_coef, args) for indices in minibatches]
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return charts | mean_metrics(history)


def anneal(optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> float:
    """Set the step size and return the clip range, for the share of the run that remains."""
    optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    return args.clip_coef * (remaining if args.anneal_clip else 1.0)


# Evaluation


class Policy(TrainedPolicy):
    """A trained agent as users see it: raw observations in, the environment's actions out, nothing learning."""

    def __init__(self, agent: Agent, normalizer: ObsNormalizer) -> None:
        super().__init__()
        self.agent = agent
        self.normalizer = normalizer

    def forward(self, obs: Tensor, deterministic: bool = True, legal: Tensor | None = None) -> Tensor:
        distribution = self.agent.distribution
        outputs = self.agent.get_outputs(self.normalizer(obs), legal)
        return distribution.to_env(distribution.mode(outputs) if deterministic else distribution.sample(outputs))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    observation_space, action_space = stored_spaces(checkpoint)
    agent = load_part(Agent(observation_space, action_space, args), checkpoint, "agent")
    normalizer = load_part(ObsNormalizer(observation_space.shape, args.norm_obs), checkpoint, "obs_normalizer")
    return Policy(agent, normalizer).ready(checkpoint)


# Training


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env) as args, make_batch(make_env, args) as envs:
        if args.compile is None:
            args.compile = repays_compiling(args)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        step = CompiledStep(gradient_step) if args.compile else gradient_step
        normalizer = ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        offset = needless_offset if args.centre_rewards else None
        reward_scaler = RewardScaler(args.gamma, offset, envs.max_episode_steps)
        state = {"agent": agent, "optimizer": optimizer, "obs_normalizer": normalizer, "reward_scaler": reward_scaler}

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            first_obs = envs.reset(run.env_seeds)
            normalizer.learn(first_obs)
            obs = normalizer(torch.from_numpy(first_obs)).to(device)
            run.name_additions(mask_actions=envs.legal is not None, centre_rewards=args.norm_reward)
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = torch.tensor(anneal(optimizer, remaining, args), device=device)  # a float would recompile
                rollout = collect_rollout(agent, envs, obs, normalizer, reward_scaler, args)
                obs = rollout.obs[-1]
                charts = update(agent, optimizer, rollout, step, clip_coef, args)
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
