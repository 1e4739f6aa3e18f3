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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl import variants  # all are off by default, and then its calls change nothing
from cleanrl_utils.script import Addition, Hardware, Inherited, Network, rules
from cleanrl_utils.script import SimulatorArgs, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, flatten, float32_bounds, load_env, make_batch, without_idle
from cleanrl_utils.script import CompiledStep, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy
from cleanrl_utils.script import load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics
from cleanrl_utils.script import ranks  # for torchrun's processes. With one process, its calls change nothing.


@dataclass(kw_only=True)
class Args(variants.ContinuousFlags, SimulatorArgs):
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
    norm_adv: Addition[bool] = True  # standardise the advantages
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # standardise observations by their running mean and variance
    norm_reward: Addition[bool] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    layer_norm: Addition[Inherited[bool]] = True  # normalise each hidden layer
    rescale_actions: Addition[Inherited[bool]] = True  # map the policy's [-1, 1] onto the action bounds
    init_logstd: Addition[rules.LogStd | None] = None  # log of the first noise; by default by the number of actions
    anneal_std: Addition[bool] = True  # keep the learned noise in a band that falls linearly to --final-std
    final_std: Addition[rules.PositiveFloat | None] = None  # that band's last top; by default 0.12, over 0.025
    kl_limit: Addition[rules.OptionalLimit | None] = None  # brake the actor to this KL an update; 0 turns it off
    stagger_episodes: Addition[bool] = True  # cut the first episodes short, so that they do not run in step
    novelty_coef: Addition[rules.NonNegativeFloat] = 0.02  # bonus for unusual observations while rewards are rare
    compile: Hardware[bool | None] = None  # torch.compile the update; by default if the run is long enough to repay it


# Environments


def make_env(args: Args) -> gym.Env:
    """One environment, with its observation as a flat vector."""
    env = load_env(args, actions=(gym.spaces.Box,))
    # Add your own wrappers here.
    return flatten(env, args)


# Scales: one set of defaults has to serve observations, rewards and actions in any unit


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
        """How far beyond the bounds each action lies, in the policy's units."""
        return actions - actions.clamp((self.low - self.centre) / self.radius, (self.high - self.centre) / self.radius)


# The action distribution


def first_logstd(action_size: int, args: Args) -> float:
    """sigma = min(1, sqrt(2 / d)). Few actions need bold noise to find a reward; many would drown in it."""
    return min(0.0, 0.5 * math.log(2 / action_size)) if args.init_logstd is None else float(args.init_logstd)


class Gaussian(nn.Module):
    """The distribution of Box actions. The actor gives the mean, and the spread is learned, the same in every state.

    Its methods take what `forward` returns, called the outputs: the means, then the logs of the deviations.
    """

    def __init__(self, space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.size = math.prod(space.shape)  # how many numbers the actor has to give
        self.logstd = nn.Parameter(torch.full((self.size,), first_logstd(self.size, args)))
        self.to_env = ActionScaler(space, args.rescale_actions)
        self.inherited: Tensor | None = None

    def forward(self, mean: Tensor) -> Tensor:  # [..., size] -> [..., 2 * size]
        return torch.cat([mean, self.logstd.expand_as(mean)], -1)

    def sample(self, outputs: Tensor) -> Tensor:  # -> [..., action_size]
        mean, logstd = outputs.chunk(2, -1)
        return torch.addcmul(mean, logstd.exp(), torch.randn_like(mean))

    def mode(self, outputs: Tensor) -> Tensor:  # -> [..., action_size]
        return outputs[..., : self.size]

    def log_prob(self, actions: Tensor, outputs: Tensor) -> Tensor:  # -> [...]
        """log pi(a) = sum_j -(a_j - mu_j)^2 / (2 sigma_j^2) - log sigma_j - log(2 pi) / 2."""
        mean, logstd = outputs.chunk(2, -1)
        return (-0.5 * ((actions - mean) / logstd.exp()).square() - logstd - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:  # -> [...]
        """H = sum_j log sigma_j + log(2 pi e) / 2."""
        return outputs[..., self.size :].sum(-1) + 0.5 * self.size * math.log(2 * math.pi * math.e)

    def penalty(self, outputs: Tensor) -> Tensor:  # -> [...]
        """For --bound-coef. Beyond the bounds all samples are clipped to one action, so nothing else pulls back."""
        return self.to_env.excess(self.mode(outputs)).square().sum(-1)

    @torch.no_grad()
    def narrow(self, remaining: float, args: Args) -> dict[str, Tensor]:
        """Left alone, the noise collapses early on some tasks and never falls on others. Hold it in [top / 2, top]."""
        if self.inherited is None:  # a policy that came with less noise was not trained to bear more
            self.inherited = self.logstd.clone()
        if args.anneal_std:
            start = math.exp(first_logstd(self.size, args))
            # Forced to go almost without noise, a policy can fall apart. So by default it may keep 0.12 to the end.
            final, kept = (0.05, 0.12) if args.final_std is None else (args.final_std, 0.0)
            top = remaining * start + (1 - remaining) * min(start, final)
            self.logstd.clamp_(min=self.inherited.clamp(max=math.log(top / 2)))
            self.logstd.clamp_(max=math.log(max(top, min(start, kept))))
        return {"charts/policy_std": self.logstd.exp().mean()}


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

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.distribution = Gaussian(action_space, args)
        seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        self.critic = make_mlp(observation_space.shape[0], 1, args.critic_gain, args)
        self.actor = seen.before(make_mlp(seen.size, self.distribution.size, 0.01, args))  # all it gives starts near 0

    def get_outputs(self, obs: Tensor) -> Tensor:  # [..., obs_size] -> [..., outputs]
        return self.distribution(self.actor(obs))

    def get_value(self, obs: Tensor) -> Tensor:  # [..., obs_size] -> [...]
        return self.critic(obs).squeeze(-1)

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions drawn from the policy, and the outputs that they were drawn from."""
        outputs = self.get_outputs(obs)
        return self.distribution.sample(outputs), outputs


# Rollout


class Rollout(NamedTuple):
    obs: Tensor  # [steps + 1, envs, obs_size]  the last row is where the next rollout starts
    actions: Tensor  # [steps, envs, action_size]  as sampled: the ratio needs them before clipping
    outputs: Tensor  # [steps, envs, outputs]
    rewards: Tensor  # [steps, envs]  scaled
    raw_rewards: np.ndarray  # [steps, envs]
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    final_obs: Tensor  # [time limits, obs_size]  the true last observation of each truncated episode
    idle: Tensor  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from
    infos: list[dict[str, np.ndarray]]  # for each step, the keys of --log-info and of envs.keep_info, each [envs]


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, start: Tensor, normalizer: ObsNormalizer, reward_scaler: RewardScaler, args: Args
) -> Rollout:
    """Act for `num_steps` steps. Only the actor runs here; the values come later, in one batch."""
    device = start.device
    obs = [start]
    final_obs = [start[:0]]
    choices = []
    infos = []
    rewards = np.zeros((args.num_steps, args.num_envs))
    terminated, truncated, idle = np.zeros((3, *rewards.shape), bool)
    for t in range(args.num_steps):
        with torch.inference_mode():  # faster still than no_grad
            actions, outputs = agent.act(obs[t])
            moves = agent.distribution.to_env(actions).cpu().numpy()
        step = envs.step(moves)
        choices.append((actions, outputs))
        infos.append(envs.info.copy())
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
    ended = terminated | truncated
    scaled = ranks.jointly(reward_scaler.learn, rewards, terminated, ended, idle) if args.norm_reward else rewards
    actions, outputs = (torch.stack(column) for column in zip(*choices))
    return Rollout(
        obs=torch.stack(obs),
        actions=actions,
        outputs=outputs,
        rewards=torch.tensor(scaled, dtype=torch.float32, device=device),
        raw_rewards=rewards,
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        final_obs=torch.cat(final_obs),
        idle=torch.tensor(idle, device=device),
        infos=infos,
    )


def novelty(obs: Tensor) -> Tensor:  # [steps, envs, obs_size], standardised -> [steps, envs]
    """How lonely each observation is: log of the distance to the 8th nearest of 256 others (after Seo et al. 2021)."""
    points = obs.flatten(0, 1)
    others = points[torch.randint(len(points), (256,), device=obs.device)]
    log_distance = (torch.cdist(points, others).topk(8, largest=False).values[:, -1] + 1e-3).log()
    return (log_distance - log_distance.mean()).view(obs.shape[:2])  # centred, so that staying alive earns nothing


class NoveltyBonus(nn.Module):
    """With no reward to follow, the policy would follow the critic's errors, and soon stop exploring."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.coef = args.novelty_coef if args.norm_obs and args.norm_reward else 0.0  # it is sized for both scales
        self.terminations = nn.Buffer(torch.tensor(0))
        self.balance = nn.Buffer(torch.tensor(0))  # rewards above the usual one so far, less those below it

    def add_to(self, rollout: Rollout, remaining: float) -> dict[str, float]:
        """Pay it while under 1% of the steps have an unusual reward, unless those are penalties: then all is well."""
        rewards = ranks.join(rollout.raw_rewards, axis=1)
        self.terminations.add_(int(ranks.join(rollout.terminated, axis=1).sum()))
        usual = 0.0 if self.terminations else np.median(rewards)  # a task that can end has a true zero
        self.balance.add_(int(np.sign(rewards - usual).sum()))
        density = float(np.mean(rewards != usual))
        if not self.coef or density >= 0.01 or self.balance < 0:
            return {}
        rollout.rewards.add_(remaining * self.coef * novelty(rollout.obs[:-1]))
        return {"charts/reward_density": density}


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
    assert args.gamma is not None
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
    actions: Tensor  # [batch, action_size]
    outputs: Tensor  # [batch, outputs]  this and the next two are as they were in the rollout
    log_probs: Tensor  # [batch]
    values: Tensor  # [batch]
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    distribution = agent.distribution
    outputs = variants.held_near(agent.get_outputs(batch.obs), batch.outputs, args)
    values = agent.get_value(batch.obs)
    entropy = distribution.entropy(outputs if args.ent_coef else outputs.detach())  # with no weight, it is only logged
    log_ratio = distribution.log_prob(variants.with_rpo_noise(batch.actions, args), outputs) - batch.log_probs
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    policy_loss = -torch.min(ratio * batch.advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantages)
    value_loss = 0.5 * (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_values - batch.returns).square())

    terms = variants.Terms(policy_loss, value_loss, entropy)
    terms = terms.replaced(distribution, outputs, ratio, values, batch, clip_coef, args)  # by the variants that are on
    loss = (terms.policy + args.vf_coef * terms.value - args.ent_coef * terms.entropy).mean()
    if args.bound_coef:
        loss = loss + args.bound_coef * distribution.penalty(outputs).mean()
    return loss, loss_metrics(terms.policy, terms.value, entropy, log_ratio, clip_coef)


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
    obs, actions, outputs = (column.flatten(0, 1) for column in (rollout.obs[:-1], rollout.actions, rollout.outputs))
    log_probs = agent.distribution.log_prob(actions, outputs)
    real = ~rollout.idle.flatten()
    advantages, first_values = estimate_advantages(agent.get_value, rollout, args)
    returns = advantages + first_values
    metrics = advantage_metrics(advantages, returns)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent.get_value, rollout, args)
            returns = advantages + values
        weights = standardised(advantages, ranks.join(advantages[real])) if args.norm_adv else advantages
        batch = Batch(obs, actions, outputs, log_probs, first_values, weights, returns)
        order = without_idle(torch.randperm(args.batch_size, device=obs.device), rollout.idle)
        minibatches = order.tensor_split(args.num_minibatches)
        history = [step(agent, optimizer, batch, indices, clip_coef, args) for indices in minibatches]
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return metrics | mean_metrics(history)


class Brake(nn.Module):
    """A ceiling on the actor's step size, which falls after an update whose KL divergence passed the limit.

    The clip does not bound an update: samples inside their range go on moving all the others.
    """

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self.limit = limit or math.inf
        self.ceiling = nn.Buffer(torch.zeros((), dtype=torch.float64))  # 0 until the first update

    def apply_to(self, actor_group: dict[str, Any], agent: Agent, rollout: Rollout) -> dict[str, float]:
        scheduled = actor_group["lr"]
        if self.limit == math.inf:
            return {}
        if not self.ceiling:  # nothing is measured yet, but the KL goes by d (step / width of the noise)^2
            d = rollout.actions.shape[-1]
            width = math.exp(ranks.join(agent.distribution.entropy(rollout.outputs[0])).mean().item() / d)
            self.ceiling.fill_(0.0029 * width * math.sqrt(self.limit / d))
        actor_group["lr"] = self.ceiling.clamp_(max=scheduled).item()
        return {"charts/learning_rate": scheduled, "charts/kl_brake": actor_group["lr"] / scheduled}

    @torch.no_grad()
    def learn(self, agent: Agent, rollout: Rollout) -> None:
        """KL = E[r - 1 - log r], with r the ratio that the update has left (Schulman 2020)."""
        if self.limit == math.inf:
            return
        log_prob = agent.distribution.log_prob
        outputs = agent.get_outputs(rollout.obs[:-1])
        log_ratio = log_prob(rollout.actions, outputs) - log_prob(rollout.actions, rollout.outputs)
        kl = ranks.join(log_ratio.expm1() - log_ratio, axis=1).mean().item()
        self.ceiling.mul_(min(1.2, max(0.5, (self.limit / max(kl, 1e-12)) ** 0.25)))


def make_optimizer(agent: Agent) -> torch.optim.Optimizer:
    """Two groups, so that the brake holds the policy alone. The second has every other weight, one that you add too."""
    policy = [*agent.actor.parameters(), *agent.distribution.parameters()]
    others = [weights for weights in agent.parameters() if weights not in set(policy)]
    return torch.optim.Adam([{"params": policy}, {"params": others}], eps=1e-5, fused=True)


def anneal(optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> float:
    """Set the step sizes and return the clip range, for the share of the run that remains."""
    actor_group, critic_group = optimizer.param_groups
    actor_group["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    critic_group["lr"] = actor_group["lr"] * args.critic_lr_scale
    return args.clip_coef * (remaining if args.anneal_clip else 1.0)


# Evaluation


class Policy(TrainedPolicy):
    """A trained agent as users see it: raw observations in, the environment's actions out, nothing learning."""

    def __init__(self, agent: Agent, normalizer: ObsNormalizer) -> None:
        super().__init__()
        self.agent = agent
        self.normalizer = normalizer

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:  # [batch, obs_size] -> [batch, *shape]
        distribution = self.agent.distribution
        outputs = self.agent.get_outputs(self.normalizer(obs))
        return distribution.to_env(distribution.mode(outputs) if deterministic else distribution.sample(outputs))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    observation_space, action_space = stored_spaces(checkpoint)
    agent = load_part(Agent(observation_space, action_space, args), checkpoint, "agent")
    normalizer = load_part(ObsNormalizer(observation_space.shape, args.norm_obs), checkpoint, "obs_normalizer")
    return Policy(agent, normalizer).ready(checkpoint)


# Training


def settle_args(args: Args, envs: Envs) -> float:
    """Fill in the flags that were left on auto, and return the discount factor."""
    action_size = math.prod(envs.action_space.shape)
    args.init_logstd = first_logstd(action_size, args)
    if args.kl_limit is None:  # the KL divergence is a sum over the actions, so very many of them need more room
        args.kl_limit = 0.025 + 0.006 * max(0, action_size - 20)
    if args.compile is None:
        args.compile = repays_compiling(args)
    if args.gamma is None:  # 0.995 looks 200 steps ahead, and short episodes give the critic too little of that
        args.gamma = 0.99 if (envs.max_episode_steps or math.inf) < 400 else 0.995
    return args.gamma


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env, distributed=True) as args, make_batch(make_env, args) as envs:
        gamma = settle_args(args, envs)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        optimizer = make_optimizer(agent)
        step = CompiledStep(gradient_step) if args.compile else gradient_step
        normalizer = ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        reward_scaler = RewardScaler(gamma, needless_offset if args.centre_rewards else None, envs.max_episode_steps)
        bonus = NoveltyBonus(args)
        entropy_reward = variants.EntropyReward(args)
        brake = Brake(args.kl_limit)
        state = {"agent": agent, "optimizer": optimizer, "obs_normalizer": normalizer, "reward_scaler": reward_scaler}
        state |= {"novelty": bonus, "entropy_reward": entropy_reward, "brake": brake}  # all of these are saved

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            first_obs = envs.reset(run.env_seeds)
            normalizer.learn(first_obs)
            obs = normalizer(torch.from_numpy(first_obs)).to(device)
            # In step, one rollout would hold only the starts of episodes, and another only their ends.
            staggers = args.stagger_episodes and envs.stagger()
            run.name_additions(
                stagger_episodes=staggers,
                novelty_coef=bonus.coef,
                centre_rewards=args.norm_reward,
                final_std=args.anneal_std,
            )
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = torch.tensor(anneal(optimizer, remaining, args), device=device)  # a float would recompile
                charts: dict[str, Any] = agent.distribution.narrow(remaining, args)
                rollout = collect_rollout(agent, envs, obs, normalizer, reward_scaler, args)
                obs = rollout.obs[-1]
                charts |= bonus.add_to(rollout, remaining)
                entropy_reward.add_to(rollout, agent.distribution)
                charts |= brake.apply_to(optimizer.param_groups[0], agent, rollout)
                charts |= update(agent, optimizer, rollout, step, clip_coef, args)
                brake.learn(agent, rollout)
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
