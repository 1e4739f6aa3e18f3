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
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl import variants  # all are off by default, and then its calls change nothing
from cleanrl_utils.script import Addition, Hardware, Inherited, Network, Saving, rules
from cleanrl_utils.script import SimulatorArgs, UsageError, check_fits, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, flatten, float32_bounds, load_env, make_batch
from cleanrl_utils.script import StoredRows, compiled_together, has_fast_bfloat16, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy
from cleanrl_utils.script import load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, mean_metrics

MIN_LOGSTD, FIRST_LOGSTD, MAX_LOGSTD = -4.0, -0.15, 0.5  # at first, the squashed actions are close to uniform
AXES_INTERVAL = 8  # updates between two searches for the principal axes
MAX_AXES = 1024  # a layer with more inputs keeps Adam's own axes, since the search takes cubic time

Outputs = tuple[Tensor, Tensor]
Entropy = Annotated[float, rules.Range("from -2.5 to 0.68, as the policy's is", lambda value: -2.5 <= value <= 0.68)]
EvenInt = Annotated[int, rules.Range("even, and 2 or more", lambda value: value >= 2 and value % 2 == 0)]
Share = Annotated[float, rules.Range("above 0, and 1 at most", lambda value: 0 < value <= 1)]
CriticCount = Annotated[rules.PositiveInt | None, rules.NETWORK]  # --init-from does not take it over


@dataclass(kw_only=True)
class Args(variants.ReplayFlags, SimulatorArgs):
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
    num_critics: CriticCount = None  # by default 2 if an episode terminates before learning, or 1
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
    norm_reward: Addition[Inherited[bool]] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    stagger_episodes: Addition[bool] = True  # cut the first episodes short, so that they do not run in step
    bfloat16: Hardware[bool | None] = None  # for the critic's hidden layers; by default on a CPU that is fast at it
    compile: Hardware[bool | None] = None  # torch.compile the updates; by default if the run is long enough to repay it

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


# The action distribution


class SquashedGaussian(nn.Module):
    """The distribution of actions: a = tanh(u), with u from a Gaussian whose mean and spread the actor gives.

    Its methods take what `forward` returns, called the outputs: the mean of u, and the log of its deviation.
    """

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        self.action_size = math.prod(space.shape)
        self.size = 2 * self.action_size  # how many numbers the actor has to give
        self.to_env = BoundsScaler(space)

    def forward(self, given: Tensor) -> Outputs:  # [..., size] -> two of [..., action_size]
        mean, spread = given.chunk(2, dim=-1)
        start = math.log((FIRST_LOGSTD - MIN_LOGSTD) / (MAX_LOGSTD - FIRST_LOGSTD))
        return mean, MIN_LOGSTD + (MAX_LOGSTD - MIN_LOGSTD) * torch.sigmoid(spread + start)  # keeps it in its range

    def unsquashed(self, outputs: Outputs, noise: Tensor) -> Tensor:  # -> [..., action_size]
        """u = mu + sigma * noise."""
        mean, logstd = outputs
        return mean + logstd.exp() * noise

    def sample(self, outputs: Outputs, noise: Tensor | None = None) -> Tensor:  # -> [..., action_size]
        return self.unsquashed(outputs, torch.randn_like(outputs[0]) if noise is None else noise).tanh()

    def mode(self, outputs: Outputs) -> Tensor:  # -> [..., action_size]
        return outputs[0].tanh()

    def log_prob(self, u: Tensor, outputs: Outputs) -> Tensor:  # -> [...]
        """Of u, since the tanh's slope cancels in a ratio."""
        mean, logstd = outputs
        return (-0.5 * ((u - mean) / logstd.exp()).square() - logstd - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self, outputs: Outputs, noise: Tensor) -> Tensor:  # -> [...]
        """H = sum_j log sigma_j + log(2 pi e) / 2 + E log(1 - tanh(u_j)^2), with one draw of u for the expectation."""
        u = self.unsquashed(outputs, noise)
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # stays finite where tanh rounds to 1
        return (outputs[1] + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)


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
        self.count = 0  # how many are in use; at 0, none has learned yet
        self.register_load_state_dict_pre_hook(Critic.take_any_number)

    def in_use(self) -> list[Any]:
        return list(self.networks)[: self.count or None]

    def forward(self, obs: Tensor, actions: Tensor, exact: bool = False) -> Tensor:  # [..., size] -> [critics, ...]
        x = torch.cat([obs, actions], dim=-1)
        return torch.stack([network(x, self.use_bfloat16 and not exact).squeeze(-1) for network in self.in_use()])

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.count)

    def set_extra_state(self, state: Tensor) -> None:
        self.count = min(int(state), len(self.networks))

    def take_any_number(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """The run of --init-from may have had more networks, or fewer."""
        loaded = {name: state.get(name, own) for name, own in self.state_dict(prefix=prefix).items()}
        state.clear()
        state.update(loaded)


class Agent(nn.Module):
    """The actor says what to do in a state, and the critic how much reward to expect from a state and an action."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.distribution = SquashedGaussian(action_space)
        seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        self.actor = seen.before(make_network(seen.size, args.hidden_sizes, self.distribution.size, 0.01))
        self.critic = Critic(observation_space.shape[0] + self.distribution.action_size, args)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        for layer in self.critic.modules() if args.principal_axes else []:
            if isinstance(layer, nn.Linear) and layer.in_features <= MAX_AXES:
                layer.axes = nn.Buffer(torch.eye(layer.in_features))  # the directions in which Adam steps it

    def get_outputs(self, obs: Tensor) -> Outputs:  # [..., obs_size]
        return self.distribution(self.actor(obs))

    def act(self, obs: Tensor, noise: Tensor | None = None) -> Tensor:  # [batch, obs_size] -> [batch, action_size]
        """Actions drawn from the policy, from -1 to 1."""
        return self.distribution.sample(self.get_outputs(obs), noise)


def policy_weights(agent: Agent) -> list[nn.Parameter]:
    """Every weight but the critics', one that you add too."""
    return [weights for name, weights in agent.named_parameters() if not name.startswith(("critic.", "target_critic."))]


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
    agent: Agent, envs: Envs, obs: np.ndarray, normalizer: ObsNormalizer, noises: Tensor
) -> tuple[Rollout, np.ndarray]:
    """Act once for each row of `noises` [steps, envs, action_size]. Also returns where the next rollout starts."""
    steps = []
    for noise in noises:
        normalizer.learn(obs)
        actions = agent.act(normalizer(torch.from_numpy(obs)).to(noises.device), noise)
        step = envs.step(agent.distribution.to_env(actions).cpu().numpy())
        ended = step.terminated | step.truncated
        next_obs = np.where(ended[:, None], step.final_obs, step.obs)
        rewards = step.reward.astype(np.float32).astype(np.float64)  # as the buffer will round them
        steps.append((obs, actions.cpu().numpy(), rewards, next_obs, step.terminated, ended, envs.idle))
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
        self, envs: Envs, normalizer: ObsNormalizer, reward_scaler: RewardScaler, device: torch.device, args: Args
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
        return self.normalizer(torch.from_numpy(self.rows.take(indices, self.obs))).to(self.device)

    def transitions(self, indices: np.ndarray, return_steps: int, gamma: float) -> Transitions:
        """From each index, n = `return_steps` steps, or as many as come before a last row."""
        ahead = indices[:, None] + np.arange(return_steps)  # [batch, return_steps]
        counts = np.cumprod(self.rows.take(ahead, self.IS_LAST) == 0, axis=1)  # 1 before the first last row, then 0
        n = counts.sum(1)
        returns = (counts * self.rows.take(ahead, self.REWARD) * gamma ** np.arange(return_steps)).sum(1)
        # A time limit ends the episode but not the task, so only a termination zeroes the value that follows.
        discounts = gamma**n * (1 - self.rows.take(indices + n, self.IS_TERMINAL))
        return Transitions(
            obs=self.states(indices),
            actions=torch.from_numpy(self.rows.take(indices, self.action)).to(self.device),
            returns=torch.tensor(self.reward_scaler(returns, 1 - discounts), dtype=torch.float32, device=self.device),
            discounts=torch.tensor(discounts, dtype=torch.float32, device=self.device),
            next_obs=self.states(indices + n),
        )


# Adam along principal axes
#
# Adam gives each weight its own step size, which is little help where a layer's inputs move together, as hidden units
# do. Along the eigenvectors R of E[x x^T] they do not. So Adam gets the gradient G R, and its step S is turned back
# to S R^T. That is one side of SOAP (Vyas et al. 2024, arXiv 2409.11321), with R from the inputs as in K-FAC.
# The actor has no axes: with them it learns to balance more slowly.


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


# The critic's update


def critic_loss(agent: Agent, batch: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
    """L = (Q(s, a) - y)^2 / 2, with y = sum_k gamma^k r_k + gamma^n min Q_target(s', a') and a' from today's policy."""
    with torch.no_grad():
        next_values = agent.target_critic(batch.next_obs, agent.act(batch.next_obs)).amin(0)  # the lowest critic's
        targets = batch.returns + batch.discounts * next_values
    values = agent.critic(batch.obs, batch.actions)  # [critics, batch]
    # Values are near 1. Past an error of 10 the loss goes on straight, as the buffer never forgets a freak reward.
    loss = nn.functional.huber_loss(values, targets.expand_as(values), delta=10.0)
    return loss, {
        "losses/value_loss": loss.detach(),
        "losses/explained_variance": 1 - (values.detach() - targets).var(correction=0) / targets.var(correction=0),
        "charts/q_value": targets.mean(),
    }


def critic_step(agent: Agent, optimizer: torch.optim.Optimizer, batch: Transitions, args: Args) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    loss, metrics = critic_loss(agent, batch)
    optimizer.zero_grad()
    loss.backward()
    step_along_axes(agent.critic, optimizer)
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


@torch.no_grad()
def settle_critics(agent: Agent, buffer: ReplayBuffer, args: Args) -> None:
    """When learning starts: use both critics if an episode has terminated, and otherwise the first alone.

    A policy seeks out its critic's hopeful errors, and where a fall ends the episode, those cost it everything. The
    lower of two values has fewer (Fujimoto et al. 2018). Elsewhere one critic takes less time.
    """
    trained = agent.critic.count  # by the run of --init-from
    terminates = buffer.rows.take(np.arange(len(buffer.rows)), buffer.IS_TERMINAL).any()
    agent.critic.count = agent.target_critic.count = args.num_critics or max(trained, 2 if terminates else 1)
    # Beside a trained critic, a blank one would mislead the policy. So it starts as a rough copy.
    for index in range(trained, agent.critic.count if trained else 0):
        networks = agent.critic.networks[index], agent.critic.networks[0], agent.target_critic.networks[index]
        for weights, learned, trailing in zip(*[network.parameters() for network in networks]):
            trailing.copy_(weights.lerp_(learned, 0.9))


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
    distribution = agent.distribution
    obs = obs[:, None]
    outputs = agent.get_outputs(obs)
    noise = torch.randn(len(obs), args.actions_per_state // 2, distribution.action_size, device=obs.device)
    noise = torch.cat([noise, -noise], dim=1)  # in a mirrored pair, the critic's slope cancels out of the mean
    samples = distribution.unsquashed(outputs, noise)
    pieces = zip(obs.expand(-1, args.actions_per_state, -1).split(64), samples.tanh().split(64))  # these fit the cache
    values = torch.cat([agent.critic(states, actions, exact=True).mean(0) for states, actions in pieces])
    advantages = values - values.mean(1, keepdim=True)
    unit = advantages.std() + 1e-8
    log_probs = distribution.log_prob(samples, outputs)
    return Batch(obs, noise, samples, log_probs, advantages / unit, unit.repeat(len(obs), 1))


# The actor's update


def ppo_loss(agent: Agent, batch: Batch, ent_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) - c_ent H, with r = pi(a) / pi_old(a)."""
    outputs = agent.get_outputs(batch.obs)
    entropy = agent.distribution.entropy(outputs, batch.noise).mean()
    log_ratio = agent.distribution.log_prob(batch.samples, outputs) - batch.log_probs
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    if args.actor_gradient == "sac":  # this variant replaces the term
        policy_loss = variants.sac_loss(agent.critic, batch, agent.distribution.sample(outputs))
    loss = policy_loss - ent_coef * entropy

    with torch.no_grad():
        return loss, {
            "losses/policy_loss": policy_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratio.mean(),
            "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
            "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
            "charts/policy_std": outputs[1].exp().mean(),
        }


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, ent_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    minibatch = Batch(*[column.index_select(0, indices) for column in batch])
    loss, metrics = ppo_loss(agent, minibatch, ent_coef, args)
    optimizer.zero_grad()
    loss.backward()
    metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(policy_weights(agent), args.max_grad_norm)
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
    recent = buffer.normalizer(torch.from_numpy(rollout.obs[~rollout.idle])).to(buffer.device)
    return torch.cat([recent, buffer.states(buffer.draw(args.num_replayed + int(rollout.idle.sum())))])


class EntropyControl(nn.Module):
    """Steers the entropy's weight, as a thermostat would: log c_ent += 0.1 * clip(wanted - actual, -1, 1)."""

    def __init__(self, action_size: int, args: Args) -> None:
        super().__init__()
        assert args.start_entropy is not None
        self.action_size = action_size
        self.start = args.start_entropy
        self.final = args.final_entropy
        self.wanted = nn.Buffer(torch.tensor(self.start, dtype=torch.float64))
        self.coef = nn.Buffer(torch.tensor(args.ent_coef, dtype=torch.float64))

    def learn(self, entropy: float, remaining: float) -> dict[str, float]:
        scheduled = remaining * self.start + (1 - remaining) * self.final
        self.wanted.clamp_(max=scheduled)  # a run that is extended does not get its noise back
        gap = (self.wanted - entropy / self.action_size).clamp(-1, 1)
        self.coef.mul_((0.1 * gap).exp()).clamp_(1e-4, 100)  # from further out it is slow to return
        return {"charts/ent_coef": self.coef.item(), "charts/wanted_entropy": self.wanted.item() * self.action_size}


def anneal(optimizer: torch.optim.Optimizer, learning_rate: float, remaining: float, args: Args) -> None:
    """Set the step size for the share of the run that remains."""
    optimizer.param_groups[0]["lr"] = learning_rate * (0.1 + 0.9 * remaining if args.anneal_lr else 1.0)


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
    critics = args.num_critics or 2
    weights = sum(a * b for a, b in pairwise([envs.observation_space.shape[0], *args.critic_sizes, 1]))
    check_fits(24 * critics * weights, f"Keeping {critics:,} critics", "Lower --num-critics or --critic-sizes.")
    units = envs.observation_space.shape[0] + critics * sum(args.critic_sizes)
    check_fits(16 * args.critic_batch_size * units, "The critic's batch", "Lower --critic-batch-size.")
    return args.learning_starts


def settle_precision(agent: Agent, device: torch.device, args: Args) -> None:
    """Ratios and advantages stay in float32: both compare numbers that differ by less than bfloat16's rounding."""
    if args.bfloat16 is None:
        args.bfloat16 = has_fast_bfloat16(device)
    agent.critic.use_bfloat16 = agent.target_critic.use_bfloat16 = args.bfloat16


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env) as args, make_batch(make_env, args) as envs:
        learning_starts = settle_args(args, envs)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        settle_precision(agent, device, args)
        optimizer = torch.optim.Adam(policy_weights(agent), fused=True)
        critic_optimizer = torch.optim.Adam(agent.critic.parameters(), betas=(0.9, 0.99), fused=True)
        steps: list[Callable] = [gradient_step, critic_step]
        step_actor, step_critic = compiled_together(steps) if args.compile else steps
        entropy = EntropyControl(agent.distribution.action_size, args)
        drift = variants.DriftingNoise(args)
        normalizer = ObsNormalizer(envs.observation_space.shape, args.norm_obs)
        reward_scaler = RewardScaler(args.gamma, np.mean if args.centre_rewards else None)
        centres = args.norm_reward and args.centre_rewards
        without_prize = LimitPrize(args.gamma, envs.max_episode_steps if centres else None)
        buffer = ReplayBuffer(envs, normalizer, reward_scaler, device, args)
        state = {"agent": agent, "optimizer": optimizer, "critic_optimizer": critic_optimizer, "entropy": entropy}
        state |= {"obs_normalizer": normalizer, "reward_scaler": reward_scaler, "limit_prize": without_prize}
        state |= {"replay": buffer.rows}  # all of these are saved

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            obs = envs.reset(run.env_seeds)
            # In step, one rollout would hold only the starts of episodes, and another only their ends.
            staggers = args.stagger_episodes and envs.stagger()
            run.name_additions(stagger_episodes=staggers, centre_rewards=args.norm_reward)
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                anneal(optimizer, args.learning_rate, remaining, args)
                anneal(critic_optimizer, args.critic_learning_rate, remaining, args)
                noises = drift(torch.randn(args.num_steps, args.num_envs, agent.distribution.action_size))
                rollout, obs = collect_rollout(agent, envs, obs, normalizer, noises.to(device))
                endings = rollout.terminated, rollout.ended, rollout.idle
                rollout = rollout._replace(rewards=without_prize(rollout.rewards, *endings))
                buffer.add(rollout)
                if args.norm_reward:
                    reward_scaler.learn(rollout.rewards, *endings)
                charts: dict[str, Any] = {"charts/buffer_rows": len(buffer.rows)} | drift.learn(rollout, remaining)
                if (iteration + 1) * args.batch_size >= learning_starts:
                    is_first = not optimizer.state
                    if is_first:
                        settle_critics(agent, buffer, args)
                    if args.principal_axes and (is_first or iteration % AXES_INTERVAL == 0):
                        for network in agent.critic.in_use():
                            find_axes(network, critic_optimizer, critic_inputs(buffer))
                    charts |= update_critic(agent, critic_optimizer, buffer, step_critic, args)
                    states = states_to_learn_in(rollout, buffer, args)
                    charts |= update(agent, optimizer, states, step_actor, entropy.coef.item(), args)
                    charts |= entropy.learn(charts["losses/entropy"].item(), remaining)
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
