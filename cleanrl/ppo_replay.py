"""PPO's clipped update, with advantages from an off-policy critic that learns from replay (after PPO+, Kallel et al.).

Repeat:
    1. Act with the policy in several environments, and add what happens to a buffer that keeps the whole run.
    2. Train a critic Q(s, a) on multi-step returns drawn from that buffer, whichever policy earned them.
    3. In new and in replayed states, draw several actions from the policy. An action's advantage A is its Q less
       the mean Q of that state's actions, so none of them has to be tried.
    4. For a few epochs, in minibatches, make actions with A > 0 likelier and the others less likely, under PPO's clip.

    python cleanrl/ppo_replay.py --env-id Pendulum-v1 --total-timesteps 50000

Only the actor's update is PPO's (Schulman et al. 2017, arXiv 1707.06347); ppo_continuous_action.py is PPO itself.
This file also has:
    - actions squashed by tanh, with noise that depends on the state
    - an entropy bonus whose weight is steered, so that the entropy follows a falling line
    - twin critics where episodes terminate, of which the targets believe the lower
    - the critic's Adam steps taken along the principal axes of each layer's inputs
    - normalised observations, rewards, advantages, gradients and hidden layers
    - staggered first episodes
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.script import Addition, Hardware, Inherited, Network, Saving, Variant, rules
from cleanrl_utils.script import SimulatorArgs, UsageError, check_fits, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, flatten, float32_bounds, load_env, make_batch
from cleanrl_utils.script import StoredRows, compiled_together, has_fast_bfloat16, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy, load_checkpoint, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary

MIN_LOGSTD, FIRST_LOGSTD, MAX_LOGSTD = -4.0, -0.15, 0.5  # at first, the squashed actions are close to uniform
AXES_INTERVAL = 8  # updates between two searches for the principal axes
MAX_AXES = 1024  # a layer with more inputs keeps Adam's own axes, since the search takes cubic time

Entropy = Annotated[float, rules.Range("from -2.5 to 0.68, as the policy's is", lambda value: -2.5 <= value <= 0.68)]
EvenInt = Annotated[int, rules.Range("even, and 2 or more", lambda value: value >= 2 and value % 2 == 0)]
Share = Annotated[float, rules.Range("above 0, and 1 at most", lambda value: 0 < value <= 1)]


@dataclass(kw_only=True)
class Args(SimulatorArgs):
    """PPO's update with a critic that learns from replay, for continuous actions."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, or your own as module:Name or path/file.py:Name

    # The rollout and the buffer
    total_timesteps: int = 1_000_000  # environment steps to train for
    num_envs: int = 16  # environments stepped side by side
    num_steps: int = 32  # steps of each environment in a rollout
    buffer_size: rules.PositiveInt = 1_000_000  # observations that the replay buffer keeps; the oldest go first
    save_buffer: Saving[bool] = True  # keep the replay buffer in the run folder, so that a resumed run has it back
    learning_starts: rules.NonNegativeInt | None = None  # steps before learning; by default 2,048, or 1/4 of the run

    # The critic
    critic_sizes: Network[rules.Widths] = (256, 256)  # layer widths of the critic
    num_critics: Network[rules.PositiveInt | None] = None  # by default 2 if an episode terminates before learning, or 1
    critic_learning_rate: rules.PositiveFloat = 1e-3  # Adam's step size for the critic
    critic_interval: rules.PositiveFloat = 16.0  # environment steps for each gradient step of the critic
    critic_batch_size: rules.PositiveInt = 256  # transitions in each of those gradient steps
    gamma: rules.Fraction = 0.99  # discount factor
    return_steps: rules.PositiveInt = 3  # rewards in a target before it bootstraps
    tau: Share = 0.05  # how far the target copy moves towards the critic after each step

    # The actor
    hidden_sizes: Network[rules.Widths] = (128, 128)  # layer widths of the actor
    learning_rate: rules.PositiveFloat = 1e-3  # Adam's step size for the actor
    replayed_states: rules.NonNegativeFloat = 1.0  # states from the buffer in an update, for each one of the rollout
    actions_per_state: EvenInt = 8  # actions drawn in each state, in mirrored pairs
    num_minibatches: int = 4  # the actor's gradient steps in an epoch
    update_epochs: int = 4  # passes over each update's states
    clip_coef: rules.PositiveFloat = 0.4  # how far the ratio may move from 1; at 0.2 the actor lags behind the critic
    ent_coef: rules.PositiveFloat = 0.05  # first weight of the entropy bonus
    start_entropy: Entropy | None = None  # wanted of each action at first; by default 0.2, the last with --init-from
    final_entropy: Entropy = -1.5  # and at the end; noise of deviation 0.054 has -1.5, and uniform noise 0.69

    # Our additions
    anneal_lr: Addition[bool] = True  # lower both step sizes linearly to a tenth
    principal_axes: Addition[Inherited[bool]] = True  # step the critic along the principal axes of its layers' inputs
    max_grad_norm: Addition[rules.Limit] = 1.0  # longer gradients of the actor are scaled down to this norm
    norm_obs: Addition[Inherited[bool]] = True  # standardise observations by their running mean and variance
    norm_reward: Addition[Inherited[bool]] = True  # divide rewards by the root mean square of the discounted return
    centre_rewards: Addition[bool] = True  # and first subtract their mean, while all episodes are equally long
    stagger_episodes: Addition[bool] = True  # cut the first episodes short, so that they do not run in step
    bfloat16: Hardware[bool | None] = None  # for the critic's hidden layers; by default on a CPU that is fast at it
    compile: Hardware[bool | None] = None  # torch.compile the updates; by default if the run is long enough to repay it

    # Variants
    actor_gradient: Variant[Literal["ppo", "sac"]] = "ppo"  # sac follows the critic's slope in the action, unclipped
    noise_memory: Variant[rules.Fraction] = 0.0  # let the noise drift, with this correlation between steps at most

    @property
    def num_replayed(self) -> int:
        return round(self.replayed_states * self.batch_size)

    @property
    def minibatch_size(self) -> int:
        return (self.batch_size + self.num_replayed) // self.num_minibatches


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


class Perceptron(nn.Sequential):
    """Layers in a row. The hidden ones can run in bfloat16, and the last never does, so that close values differ."""

    def forward(self, input: Tensor, bfloat16: bool = False) -> Tensor:  # [..., inputs] -> [..., outputs]
        *hidden, last = self
        x = input
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bfloat16):
            for layer in hidden:
                x = layer(x)
        return last(x.to(input.dtype))


def make_network(inputs: int, widths: tuple[int, ...], outputs: int, output_gain: float) -> Perceptron:
    """LayerNorm also bounds what the critic can promise for an action that it has never seen."""
    layers = []
    for width in widths:
        layers += [layer_init(nn.Linear(inputs, width)), nn.LayerNorm(width), nn.SiLU()]
        inputs = width
    return Perceptron(*layers, layer_init(nn.Linear(inputs, outputs), output_gain))


class Critic(nn.Module):
    """Q(s, a), as one network or several see it. They learn alike, and differ only by their first weights."""

    use_bfloat16 = False

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        built = range(args.num_critics or 2)
        self.networks = nn.ModuleList(make_network(inputs, args.critic_sizes, 1, 1.0) for _ in built)
        self.count = args.num_critics or 0  # how many are in use; at 0, settle_critics has yet to say

    def in_use(self) -> list[Any]:
        return list(self.networks)[: self.count or None]

    def forward(self, obs: Tensor, actions: Tensor, exact: bool = False) -> Tensor:  # [..., size] -> [critics, ...]
        x = torch.cat([obs, actions], dim=-1)
        return torch.stack([network(x, self.use_bfloat16 and not exact).squeeze(-1) for network in self.in_use()])

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.count)

    def set_extra_state(self, state: Tensor) -> None:
        self.count = int(state)


class Agent(nn.Module):
    """The policy draws u from a Gaussian, and acts with a = tanh(u). The critic values a state and an action."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.action_size = math.prod(action_space.shape)
        seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        self.actor = seen.before(make_network(seen.size, args.hidden_sizes, 2 * self.action_size, 0.01))
        self.critic = Critic(observation_space.shape[0] + self.action_size, args)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        if args.principal_axes:
            add_axes(self.critic)
        self.scaler = BoundsScaler(action_space)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # [..., obs_size] -> two of [..., action_size]
        """The mean of u and the log of its deviation, which a sigmoid keeps in its range."""
        mean, spread = self.actor(obs).chunk(2, dim=-1)
        start = math.log((FIRST_LOGSTD - MIN_LOGSTD) / (MAX_LOGSTD - FIRST_LOGSTD))
        return mean, MIN_LOGSTD + (MAX_LOGSTD - MIN_LOGSTD) * torch.sigmoid(spread + start)

    def act(self, obs: Tensor, noise: Tensor | None = None) -> Tensor:  # [batch, obs_size] -> [batch, action_size]
        """a = tanh(mu(s) + sigma(s) * noise), from -1 to 1."""
        mean, logstd = self.gaussian(obs)
        return torch.tanh(mean + logstd.exp() * (torch.randn_like(mean) if noise is None else noise))


def gaussian_log_prob(actions: Tensor, mean: Tensor, logstd: Tensor) -> Tensor:  # [..., action_size] -> [...]
    """log pi(a) = sum_j -(a_j - mu_j)^2 / (2 sigma_j^2) - log sigma_j - log(2 pi) / 2."""
    return (-0.5 * ((actions - mean) / logstd.exp()).square() - logstd - 0.5 * math.log(2 * math.pi)).sum(-1)


def squashed_entropy(mean: Tensor, logstd: Tensor, noise: Tensor) -> Tensor:  # [..., action_size] -> [...]
    """H = sum_j log sigma_j + log(2 pi e) / 2 + E log(1 - tanh(u_j)^2), with one draw of u for the expectation."""
    u = mean + logstd.exp() * noise
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # stays finite where tanh rounds to 1
    return (logstd + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)


# Rollout


class Rollout(NamedTuple):
    """Observations and rewards are raw, because their scales will have moved by the time that they are replayed."""

    obs: np.ndarray  # [steps, envs, obs_size]
    actions: np.ndarray  # [steps, envs, action_size]  from -1 to 1
    rewards: np.ndarray  # [steps, envs]
    next_obs: np.ndarray  # [steps, envs, obs_size]  the true last observation where an episode ended
    terminated: np.ndarray  # [steps, envs]
    ended: np.ndarray  # [steps, envs]  terminated, or cut by a time limit
    idle: np.ndarray  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, obs: np.ndarray, normalizer: "ObsNormalizer", memory: float, args: Args
) -> tuple[Rollout, np.ndarray]:
    """Act for `num_steps` steps. Also returns the observations where the next rollout starts."""
    device = agent.scaler.low.device
    steps = []
    size = agent.action_size
    noises = drifting_noise(size, memory, args) if memory else torch.randn(args.num_steps, args.num_envs, size)
    for noise in noises.to(device):
        actions = agent.act(normalizer(obs, learn=True).to(device), noise)
        step = envs.step(agent.scaler(actions).cpu().numpy())
        ended = step.terminated | step.truncated
        next_obs = np.where(ended[:, None], step.final_obs, step.obs)
        steps.append((obs, actions.cpu().numpy(), step.reward, next_obs, step.terminated, ended, envs.idle))
        obs = step.obs
    return Rollout(*map(np.stack, zip(*steps))), obs


# Replay


class Transitions(NamedTuple):
    obs: Tensor  # [batch, obs_size]
    actions: Tensor  # [batch, action_size]
    returns: Tensor  # [batch]  the discounted sum of the next n rewards
    discounts: Tensor  # [batch]  gamma^n, or 0 if the episode terminated
    next_obs: Tensor  # [batch, obs_size]  n steps later


class ReplayBuffer:
    """A table with a row for each observation: [observation, action, reward, is_last, is_terminal].

    An environment's steps lie one below the other, so each next observation is stored only as the next row. Where an
    episode or a rollout ends, a last row holds just the observation that was reached.
    """

    REWARD, IS_LAST, IS_TERMINAL = -3, -2, -1

    def __init__(
        self, envs: Envs, normalizer: "ObsNormalizer", reward_scaler: "ReturnScaler", device: torch.device, args: Args
    ) -> None:
        self.normalizer = normalizer
        self.reward_scaler = reward_scaler
        self.device = device
        self.obs = slice(0, envs.observation_space.shape[0])
        self.action = slice(self.obs.stop, self.obs.stop + math.prod(envs.action_space.shape))
        capacity = min(args.buffer_size, 2 * args.total_timesteps)  # a step adds two rows at most
        self.rows = StoredRows(capacity, self.action.stop + 3, 2 * args.batch_size, args.save_buffer)

    def add(self, rollout: Rollout) -> None:
        table = np.zeros((*rollout.rewards.shape, 2, self.rows.width), np.float32)  # [steps, envs, 2, width]
        step_rows = table[:, :, 0]
        step_rows[..., self.obs] = rollout.obs
        step_rows[..., self.action] = rollout.actions
        step_rows[..., self.REWARD] = rollout.rewards
        last_rows = table[:, :, 1]
        last_rows[..., self.obs] = rollout.next_obs
        last_rows[..., self.IS_LAST] = 1
        last_rows[..., self.IS_TERMINAL] = rollout.terminated
        ends = rollout.ended.copy()
        ends[-1] = True
        wanted = np.stack([~rollout.idle, ~rollout.idle & ends], axis=-1)  # [steps, envs, 2]
        self.rows.append(table.swapaxes(0, 1)[wanted.swapaxes(0, 1)])

    def draw(self, count: int) -> np.ndarray:
        """The indices of steps, all equally likely."""
        indices = torch.randint(len(self.rows), (count,)).numpy()
        while (is_last := self.rows.take(indices, self.IS_LAST) == 1).any():
            indices[is_last] = torch.randint(len(self.rows), (int(is_last.sum()),)).numpy()
        return indices

    def states(self, indices: np.ndarray) -> Tensor:  # [batch] -> [batch, obs_size]
        return self.normalizer(self.rows.take(indices, self.obs)).to(self.device)

    def transitions(self, indices: np.ndarray, return_steps: int, gamma: float) -> Transitions:
        """From each index, n = `return_steps` steps, or as many as come before a last row."""
        ahead = indices[:, None] + np.arange(return_steps)  # [batch, return_steps]
        counts = np.cumprod(self.rows.take(ahead, self.IS_LAST) == 0, axis=1)  # 1 before the first last row, then 0
        n = counts.sum(1)
        rewards = self.reward_scaler(self.rows.take(ahead, self.REWARD))
        returns = (counts * rewards * gamma ** np.arange(return_steps)).sum(1)
        # A time limit ends the episode but not the task, so only a termination zeroes the value that follows.
        discounts = gamma**n * (1 - self.rows.take(indices + n, self.IS_TERMINAL))
        return Transitions(
            obs=self.states(indices),
            actions=torch.from_numpy(self.rows.take(indices, self.action)).to(self.device),
            returns=torch.tensor(returns, dtype=torch.float32, device=self.device),
            discounts=torch.tensor(discounts, dtype=torch.float32, device=self.device),
            next_obs=self.states(indices + n),
        )


# The critic's update


def critic_loss(agent: Agent, batch: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
    """L = (Q(s, a) - y)^2 / 2, with y = sum_k gamma^k r_k + gamma^n min Q_target(s', a') and a' from today's policy."""
    with torch.no_grad():
        next_values = agent.target_critic(batch.next_obs, agent.act(batch.next_obs)).amin(0)  # the lowest critic's
        targets = batch.returns + batch.discounts * next_values
    errors = agent.critic(batch.obs, batch.actions) - targets  # [critics, batch]
    loss = 0.5 * errors.square().mean()
    return loss, {
        "losses/value_loss": loss.detach(),
        "losses/explained_variance": 1 - errors.detach().var(correction=0) / targets.var(correction=0),
        "charts/q_value": targets.mean(),
    }


def critic_step(agent: Agent, optimizer: torch.optim.Optimizer, batch: Transitions, args: Args) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    loss, metrics = critic_loss(agent, batch)
    optimizer.zero_grad()
    loss.backward()
    step_along_axes(agent.critic, optimizer)  # optimizer.step(), and see "Additions"
    with torch.no_grad():  # the targets come from a trailing copy, so that the critic does not chase its own steps
        for trailing, weights in zip(agent.target_critic.parameters(), agent.critic.parameters()):
            trailing.lerp_(weights, args.tau)
    return metrics


def update_critic(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: ReplayBuffer, step: Callable, args: Args
) -> dict[str, Tensor]:
    history = []
    for _ in range(math.ceil(args.batch_size / args.critic_interval)):
        indices = buffer.draw(args.critic_batch_size)
        batch = buffer.transitions(indices, min(args.return_steps, args.num_steps), args.gamma)
        history.append(step(agent, optimizer, batch, args))
    return mean_metrics(history) | {"charts/critics": torch.tensor(agent.critic.count)}


def mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([row[tag] for row in history]).mean() for tag in history[0]}


# Advantages


class Batch(NamedTuple):
    obs: Tensor  # [states, 1, obs_size]
    noise: Tensor  # [states, draws, action_size]
    samples: Tensor  # [states, draws, action_size]  u, before the tanh
    log_probs: Tensor  # [states, draws]  of u, under the policy that drew it
    advantages: Tensor  # [states, draws]
    unit: Tensor  # [states, 1]  what the advantages were divided by


@torch.no_grad()
def estimate_advantages(agent: Agent, obs: Tensor, args: Args) -> Batch:  # [states, obs_size]
    """A(s, a_i) = Q(s, a_i) - mean_j Q(s, a_j), with every a_j drawn now, from the policy as it is."""
    obs = obs[:, None]
    mean, logstd = agent.gaussian(obs)
    noise = torch.randn(len(obs), args.actions_per_state // 2, agent.action_size, device=obs.device)
    noise = torch.cat([noise, -noise], dim=1)  # in a mirrored pair, the critic's slope cancels out of the mean
    samples = mean + logstd.exp() * noise
    pieces = zip(obs.expand(-1, args.actions_per_state, -1).split(64), samples.tanh().split(64))  # these fit the cache
    values = torch.cat([agent.critic(states, actions, exact=True).mean(0) for states, actions in pieces])
    advantages = values - values.mean(1, keepdim=True)
    unit = advantages.std() + 1e-8
    log_probs = gaussian_log_prob(samples, mean, logstd)
    return Batch(obs, noise, samples, log_probs, advantages / unit, unit.repeat(len(obs), 1))


# The actor's update


def ppo_loss(agent: Agent, batch: Batch, ent_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) - c_ent H, with r = pi(a) / pi_old(a)."""
    mean, logstd = agent.gaussian(batch.obs)
    entropy = squashed_entropy(mean, logstd, batch.noise).mean()
    log_ratio = gaussian_log_prob(batch.samples, mean, logstd) - batch.log_probs  # the tanh's slope cancels in a ratio
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    if args.actor_gradient == "sac":  # not PPO: see "Variants"
        policy_loss = sac_loss(agent, batch, mean, logstd)
    loss = policy_loss - ent_coef * entropy

    with torch.no_grad():
        return loss, {
            "losses/policy_loss": policy_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratio.mean(),
            "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
            "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
            "charts/policy_std": logstd.exp().mean(),
        }


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, ent_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    minibatch = Batch(*[column.index_select(0, indices) for column in batch])
    loss, metrics = ppo_loss(agent, minibatch, ent_coef, args)
    optimizer.zero_grad()
    loss.backward()
    metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.actor.parameters(), args.max_grad_norm)
    optimizer.step()
    return metrics


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, obs: Tensor, step: Callable, ent_coef: float, args: Args
) -> dict[str, Tensor]:
    """Make `update_epochs` passes over these states, and return the last pass's metrics."""
    batch = estimate_advantages(agent, obs, args)
    weight = torch.tensor(ent_coef, device=obs.device)  # a new float would compile the step again
    for _ in range(args.update_epochs):
        minibatches = torch.randperm(len(obs), device=obs.device).tensor_split(args.num_minibatches)
        history = [step(agent, optimizer, batch, indices, weight, args) for indices in minibatches]
    return mean_metrics(history)


def states_to_learn_in(rollout: Rollout, buffer: ReplayBuffer, args: Args) -> Tensor:  # [states, obs_size]
    """The rollout's, and replayed ones, so that the policy stays good where the critic's targets ask it to act."""
    recent = buffer.normalizer(rollout.obs[~rollout.idle]).to(buffer.device)
    return torch.cat([recent, buffer.states(buffer.draw(args.num_replayed + int(rollout.idle.sum())))])


class EntropyControl:
    """Steers the entropy's weight, as a thermostat would: log c_ent += 0.1 * clip(wanted - actual, -1, 1)."""

    def __init__(self, action_size: int, args: Args) -> None:
        assert args.start_entropy is not None
        self.action_size = action_size
        self.start = args.start_entropy
        self.final = args.final_entropy
        self.wanted = self.start
        self.coef = args.ent_coef

    def learn(self, entropy: float, remaining: float) -> dict[str, float]:
        scheduled = remaining * self.start + (1 - remaining) * self.final
        self.wanted = min(self.wanted, scheduled)  # a run that is extended does not get its noise back
        gap = np.clip(self.wanted - entropy / self.action_size, -1, 1)
        self.coef = float(np.clip(self.coef * math.exp(0.1 * gap), 1e-4, 100))  # from further out it is slow to return
        return {"charts/ent_coef": self.coef, "charts/wanted_entropy": self.wanted * self.action_size}

    def state_dict(self) -> dict[str, Any]:
        return {"wanted": self.wanted, "coef": self.coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.wanted = state["wanted"]
        self.coef = state["coef"]


def anneal(optimizer: torch.optim.Optimizer, learning_rate: float, remaining: float, args: Args) -> None:
    """Set the step size for the share of the run that remains."""
    optimizer.param_groups[0]["lr"] = learning_rate * (0.1 + 0.9 * remaining if args.anneal_lr else 1.0)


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
            mean, _ = self.agent.gaussian(obs.float())
            return self.agent.scaler(mean.tanh())
        return self.agent.scaler(self.agent.act(obs.float()))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    agent = Agent(*stored_spaces(checkpoint), args)
    agent.load_state_dict(checkpoint["agent"])
    return Policy(agent, checkpoint["obs_normalizer"], args.norm_obs).ready(checkpoint)


# Training


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env) as args, make_batch(make_env, args) as envs:
        learning_starts = settle_args(args, envs)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        settle_precision(agent, device, args)
        optimizer = torch.optim.Adam(agent.actor.parameters(), fused=True)
        critic_optimizer = torch.optim.Adam(agent.critic.parameters(), betas=(0.9, 0.99), fused=True)
        steps: list[Callable] = [gradient_step, critic_step]
        step_actor, step_critic = compiled_together(steps) if args.compile else steps
        entropy = EntropyControl(agent.action_size, args)
        normalizer = ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        reward_scaler = ReturnScaler(args.num_envs, args.gamma, args.norm_reward, args.centre_rewards)
        buffer = ReplayBuffer(envs, normalizer, reward_scaler, device, args)
        state = {"agent": agent, "optimizer": optimizer, "critic_optimizer": critic_optimizer, "entropy": entropy}
        state |= {"obs_normalizer": normalizer, "reward_scaler": reward_scaler, "replay": buffer.rows}

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            obs = envs.reset(run.env_seeds)
            start_additions(envs, run, args)
            memory = 0.0  # of the noise, which is fresh at every step unless --noise-memory lets it drift
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                anneal(optimizer, args.learning_rate, remaining, args)
                anneal(critic_optimizer, args.critic_learning_rate, remaining, args)
                rollout, obs = collect_rollout(agent, envs, obs, normalizer, memory, args)
                buffer.add(rollout)
                reward_scaler.update(rollout)
                metrics: dict[str, Any] = {"charts/buffer_rows": len(buffer.rows)}
                if args.noise_memory:  # see "Variants"
                    memory = metrics["charts/noise_memory"] = remaining * noise_memory(rollout, args)
                if (iteration + 1) * args.batch_size >= learning_starts:
                    settle_critics(agent, buffer)
                    if args.principal_axes and (iteration % AXES_INTERVAL == 0 or not optimizer.state):
                        for network in agent.critic.in_use():
                            find_axes(network, critic_optimizer, critic_inputs(buffer))
                    metrics |= update_critic(agent, critic_optimizer, buffer, step_critic, args)
                    states = states_to_learn_in(rollout, buffer, args)
                    metrics |= update(agent, optimizer, states, step_actor, entropy.coef, args)
                    metrics |= entropy.learn(metrics["losses/entropy"].item(), remaining)
                run.end_iteration(metrics)  # logs, evaluates, saves and stops
    return run.summary


# ======================================================================================================================
# The method ends here. The rest speeds up learning, puts things on one scale, checks flags, and holds the variants.
# ======================================================================================================================


# Additions: Adam along principal axes
#
# Adam gives each weight its own step size, which is little help where a layer's inputs move together, as hidden units
# do. Along the eigenvectors R of E[x x^T] they do not. So Adam gets the gradient G R, and its step S is turned back
# to S R^T. That is one side of SOAP (Vyas et al. 2024, arXiv 2409.11321), with R from the inputs as in K-FAC.
# The actor has no axes: with them it learned to balance a double pendulum more slowly.


def add_axes(critic: Critic) -> None:
    for layer in critic.modules():
        if isinstance(layer, nn.Linear) and layer.in_features <= MAX_AXES:
            layer.axes = nn.Buffer(torch.eye(layer.in_features))


@torch.no_grad()
def step_along_axes(critic: Critic, optimizer: torch.optim.Optimizer) -> None:
    """optimizer.step(), with each layer that has axes turned to them and back."""
    layers = [layer for network in critic.in_use() for layer in network if hasattr(layer, "axes")]
    starts = [layer.weight.clone() for layer in layers]
    dtype = torch.bfloat16 if critic.use_bfloat16 else torch.float32
    for layer in layers:
        layer.weight.grad.copy_(layer.weight.grad.to(dtype) @ layer.axes.to(dtype))
        layer.weight.zero_()  # so that the weights are about to hold just the step
    optimizer.step()
    for layer, start in zip(layers, starts):
        layer.weight.copy_(start + layer.weight.to(dtype) @ layer.axes.to(dtype).T)


@torch.no_grad()
def find_axes(network: Perceptron, optimizer: torch.optim.Optimizer, x: Tensor) -> None:  # [batch, inputs]
    """Give each layer the principal axes of what `x` feeds it, and carry Adam's moments over to them."""
    layer: Any
    for layer in network:
        if hasattr(layer, "axes"):
            precise = x.cpu().double()
            axes = torch.linalg.eigh(precise.T @ precise).eigenvectors.to(x)
            if moments := optimizer.state.get(layer.weight):
                turn = layer.axes.T @ axes
                moments["exp_avg"].copy_(moments["exp_avg"] @ turn)
                moments["exp_avg_sq"].copy_(moments["exp_avg_sq"] @ turn.square())
            layer.axes.copy_(axes)
        x = layer(x)


def critic_inputs(buffer: ReplayBuffer) -> Tensor:  # [batch, obs_size + action_size]
    batch = buffer.transitions(buffer.draw(2 * MAX_AXES), return_steps=1, gamma=0.0)
    return torch.cat([batch.obs, batch.actions], dim=-1)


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


class ReturnScaler:
    """Divides rewards by the root mean square of the discounted return, so that values are near 1 on any task.

    With `centre`, it first subtracts the mean reward. That leaves the best policy the same only while no episode can
    end sooner than another: otherwise the mean is what it pays to stay alive, or costs.

    With m taken from every reward, a return is G - m C, where C is the return of a reward of 1. So the sums of the
    products of G and C give the root mean square for any m, however often that changes.
    """

    def __init__(self, num_envs: int, gamma: float, enabled: bool, centre: bool) -> None:
        self.gamma = gamma
        self.enabled = enabled
        self.centre = centre
        self.discounted = np.zeros((num_envs, 2))  # G and C of each environment's episode so far
        self.ages = np.zeros(num_envs)  # steps into that episode
        self.products = np.zeros((2, 2))
        self.rewards = RunningMoments()
        self.extremes = [math.inf, -math.inf]  # the lowest reward and the highest
        self.earliest_end = math.inf  # the length of the shortest episode that terminated
        self.longest = 0.0
        self.offset = 0.0
        self.scale = 1.0

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards.astype(np.float64) - self.offset) / self.scale

    def update(self, rollout: Rollout) -> None:
        if not self.enabled:
            return
        rewards = rollout.rewards.astype(np.float32).astype(np.float64)  # as the buffer rounds them
        for reward, terminated, ended, idle in zip(rewards, rollout.terminated, rollout.ended, rollout.idle):
            self.discounted = self.gamma * self.discounted + np.stack([reward, np.ones_like(reward)], axis=1)
            self.products += self.discounted[~idle].T @ self.discounted[~idle]
            self.ages += 1
            self.longest = float(self.ages.max(initial=self.longest))
            self.earliest_end = float(self.ages[terminated].min(initial=self.earliest_end))
            self.discounted[ended | idle] = 0
            self.ages[ended | idle] = 0
        paid = rewards[~rollout.idle]
        self.rewards.update(paid)
        self.extremes = [float(paid.min(initial=self.extremes[0])), float(paid.max(initial=self.extremes[1]))]

        self.offset = float(self.rewards.mean) if self.centre and self.earliest_end >= self.longest else 0.0
        weights = np.array([1.0, -self.offset])
        mean_square = max(0.0, weights @ self.products @ weights) / self.rewards.count
        largest = max(abs(reward - self.offset) for reward in self.extremes)
        # A first rare prize must not swamp the critic, and the rounding of a constant reward is no signal.
        self.scale = max(math.sqrt(mean_square), largest / 10, 1e-6 * abs(self.offset)) or 1.0

    def state_dict(self) -> dict[str, Any]:
        sums = {"products": torch.tensor(self.products), "rewards": self.rewards.state_dict()}
        return sums | {"extremes": self.extremes, "lengths": [self.earliest_end, self.longest]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.products = state["products"].numpy().copy()
        self.rewards.load_state_dict(state["rewards"])
        self.extremes = state["extremes"]
        self.earliest_end, self.longest = state["lengths"]


class BoundsScaler(nn.Module):
    """From the policy's units to the environment's: [-1, 1] is stretched over the bounds."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        low, high = (torch.from_numpy(bound) for bound in float32_bounds(space))
        self.shape = space.shape
        self.low = nn.Buffer(low)
        self.high = nn.Buffer(high)

    def forward(self, actions: Tensor) -> Tensor:  # [batch, action_size] -> [batch, *shape]
        stretched = torch.addcmul((self.low + self.high) / 2, (self.high - self.low) / 2, actions)
        return stretched.clamp(self.low, self.high).view(-1, *self.shape)  # rounding may pass a bound


# Additions: starting a run


def settle_args(args: Args, envs: Envs) -> int:
    """Fill in the flags that were left on auto, refuse what cannot work, and return the step where learning starts."""
    final_step = args.num_iterations * args.batch_size
    if args.learning_starts is None:
        args.learning_starts = min(2048, final_step // 4)
    if args.start_entropy is None:  # a trained policy is not pushed back up to a beginner's noise
        args.start_entropy = args.final_entropy if args.init_from else max(0.2, args.final_entropy)
    if args.compile is None:
        args.compile = repays_compiling(args)

    if not (envs.action_space.high.astype(float) - envs.action_space.low < 1e6).all():  # more only means "unbounded"
        raise UsageError(
            f"this script stretches a tanh over the action bounds, and {args.env_id} has {envs.action_space}. "
            "Give the actions their true bounds, or use ppo_continuous_action.py."
        )
    if args.learning_starts > final_step:
        raise UsageError(f"--learning-starts lies after the last step, {final_step:,}. Lower it, or train for longer.")
    if args.buffer_size < 2 * args.batch_size:
        raise UsageError(f"--buffer-size must hold a rollout, which can take {2 * args.batch_size:,} rows. Raise it.")
    if args.start_entropy < args.final_entropy:
        raise UsageError(f"the entropy can only fall. Raise --start-entropy to {args.final_entropy} or more.")
    draws = (args.batch_size + args.num_replayed) * args.actions_per_state * math.prod(envs.action_space.shape)
    check_fits(16 * draws, "The actor's batch", "Lower --actions-per-state or --replayed-states.")
    units = envs.observation_space.shape[0] + (args.num_critics or 2) * sum(args.critic_sizes)
    check_fits(16 * args.critic_batch_size * units, "The critic's batch", "Lower --critic-batch-size.")
    return args.learning_starts


def settle_critics(agent: Agent, buffer: ReplayBuffer) -> None:
    """Once, when learning starts: use both critics if an episode has terminated, and otherwise the first alone.

    A policy seeks out its critic's hopeful errors, and where a fall ends the episode, those cost it everything. The
    lower of two values has fewer (Fujimoto et al. 2018). Elsewhere one critic takes less time.
    """
    if not agent.critic.count:
        terminates = buffer.rows.take(np.arange(len(buffer.rows)), buffer.IS_TERMINAL).any()
        agent.critic.count = agent.target_critic.count = 2 if terminates else 1


def settle_precision(agent: Agent, device: torch.device, args: Args) -> None:
    """Ratios and advantages stay in float32: both compare numbers that differ by less than bfloat16's rounding."""
    if args.bfloat16 is None:
        args.bfloat16 = has_fast_bfloat16(device)
    agent.critic.use_bfloat16 = agent.target_critic.use_bfloat16 = args.bfloat16


def start_additions(envs: Envs, run: Run, args: Args) -> None:
    staggers = args.stagger_episodes and envs.can_stagger()
    if staggers and (limit := envs.max_episode_steps):
        # In step, a rollout would hold only the starts of episodes, and a later one only their ends.
        envs.cut_first_episodes([limit * index // args.num_envs for index in range(args.num_envs)])
    run.name_additions(stagger_episodes=staggers, centre_rewards=args.norm_reward)


# Variants: off by default


def noise_memory(rollout: Rollout, args: Args) -> float:
    """c^4, so that noise lasts a quarter as long as a state. c is the median entry's correlation with its next value.

    Fresh noise at every step cancels out before a slow body has moved. A quick one answers to each step's own.
    """
    now = rollout.obs[~rollout.idle].astype(np.float64)
    then = rollout.next_obs[~rollout.idle].astype(np.float64)
    change = np.square(then - now).mean(0)
    spread = now.var(0) + then.var(0)
    moves = (change > 0) & (spread > 0)
    correlation = np.median(1 - change[moves] / spread[moves]) if moves.any() else 0.0
    return min(max(0.0, float(correlation)) ** 4, args.noise_memory)


def drifting_noise(action_size: int, memory: float, args: Args) -> Tensor:  # [steps, envs, action_size]
    """x_t = rho x_t-1 + sqrt(1 - rho^2) xi_t, which at any one step is the standard normal that the policy expects."""
    rho = memory * (torch.arange(args.num_envs)[:, None] + 0.5) / args.num_envs  # each environment has its own
    noise = torch.randn(args.num_steps, args.num_envs, action_size)
    for t in range(1, args.num_steps):
        noise[t] = rho * noise[t - 1] + (1 - rho**2).sqrt() * noise[t]
    return noise


def sac_loss(agent: Agent, batch: Batch, mean: Tensor, logstd: Tensor) -> Tensor:
    """L = -Q(s, tanh(mu + sigma * noise)), differentiated through the action (Haarnoja et al. 2018).

    It takes one action in each state, as SAC does, and is in the advantages' unit, so that only the gradient differs.
    """
    frozen = {name: weights.detach() for name, weights in agent.critic.named_parameters()}
    actions = torch.tanh(mean + logstd.exp() * torch.randn_like(mean))
    values = torch.func.functional_call(agent.critic, frozen, (batch.obs, actions), {"exact": True})
    return -(values / batch.unit).mean()


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
