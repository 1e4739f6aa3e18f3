"""Proximal Policy Optimization for several agents, on PettingZoo (MAPPO: Yu et al. 2022, arXiv 2103.01955).

Repeat:
    1. Play several games. Agents of one kind are a team, and act with one policy on their own observations.
    2. Line up each agent's own moves, each with all the reward that came before its next one.
    3. Estimate each move's advantage A, with a critic that may see more than the agent did.
    4. For each team, make moves with A > 0 likelier and the others less likely, as far as PPO's clip allows.
    5. Where agents compete, keep a pool of earlier policies, and draw each game's opponent from it.

    python cleanrl/ppo_multi_agent.py --env-id classic/tictactoe-v3

This file adds to PPO, each under a flag:
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised observations, rewards, advantages, gradients and hidden layers
    - Box actions scaled to their bounds, with noise that starts by their number and is held in a falling band
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.script import Addition, Inherited, Network, Saving, Teams, rules
from cleanrl_utils.script import GameArgs, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Game, Games, Outcome, Team, as_one_env, load_game, make_games
from cleanrl_utils.script import choices_of, float32_bounds, place
from cleanrl_utils.script import Checkpoint, Lineup, load_checkpoint, load_part, stored_args, stored_teams
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics


@dataclass(kw_only=True)
class Args(GameArgs):
    """PPO for several agents: teams and self-play."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "mpe/simple_spread-v4"  # a PettingZoo id, or your own as module:function or path/file.py:function
    eval_episodes: Saving[rules.NonNegativeInt] = 100  # games in an evaluation; 0 turns evaluation off

    # The paper's
    total_timesteps: int = 1_000_000  # steps to train for: in each, all agents move, or the one whose turn it is
    num_envs: int = 64  # games played side by side
    num_steps: int = 32  # steps of each game in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch, for each team
    update_epochs: int = 4  # passes over each rollout
    learning_rate: rules.PositiveFloat = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to 0
    gamma: rules.Fraction = 0.99  # discount factor, for each of an agent's own moves
    gae_lambda: rules.Fraction = 0.8  # 0 trusts the critic, 1 trusts the sampled rewards
    clip_coef: rules.PositiveFloat = 0.2  # how far the probability ratio may move from 1
    ent_coef: rules.FiniteFloat | None = None  # weight of the entropy bonus; by default 0.05, or 0.1 in self-play
    vf_coef: rules.NonNegativeFloat = 0.5  # weight of the value loss
    hidden_sizes: Network[rules.Widths] = (128, 128)  # layer widths of each actor and of each critic
    activation: Network[Literal["silu", "tanh", "relu", "elu"]] = "silu"  # the hidden layers' non-linearity

    # Self-play
    pool_size: Teams[rules.PositiveInt] = 8  # earlier policies that are kept as opponents
    pool_share: Teams[rules.Fraction] = 0.5  # the share of games in which the opponent is not the newest policy
    random_share: Teams[Annotated[rules.Fraction, rules.ABOVE_ZERO]] = 0.5  # of those, the random player's share

    # Our additions
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool] = True  # estimate the advantages again before every epoch
    norm_adv: Addition[bool] = True  # standardise each team's advantages
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    norm_obs: Addition[Inherited[bool]] = True  # standardise observations by their running mean and variance
    norm_reward: Addition[bool] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    layer_norm: Addition[Inherited[bool]] = True  # normalise each hidden layer
    rescale_actions: Addition[Inherited[bool]] = True  # map the policy's [-1, 1] onto the bounds of a Box
    init_logstd: Addition[rules.LogStd | None] = None  # log of the first noise; by default by the number of actions
    anneal_std: Addition[bool] = True  # keep the learned noise in a band that falls linearly to --final-std
    final_std: Addition[rules.PositiveFloat | None] = None  # that band's last top; by default 0.12, over 0.025


# Environments


def make_env(args: Args) -> Game:
    """One game, parallel or turn-based. Observations become flat vectors, and action masks are read."""
    env = load_game(args)
    # Add your own PettingZoo wrappers here.
    return as_one_env(env, args)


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


# The action distributions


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
    """One team's networks. Their input is an agent's observation, its id, and what only the critic may read."""

    def __init__(self, team: Team, args: Args) -> None:
        super().__init__()
        space = team.action_space
        self.distribution = Gaussian(space, args) if isinstance(space, gym.spaces.Box) else Categorical(space)
        self.seen = nn.Buffer(torch.tensor(team.seen), persistent=False)
        self.critic = make_mlp(team.input_size, 1, 1.0, args)
        self.actor = make_mlp(len(team.seen), self.distribution.size, 0.01, args)

    def get_outputs(self, obs: Tensor, legal: Tensor | None) -> Tensor:  # [batch, input_size] -> [batch, outputs]
        raw = self.actor(obs.index_select(-1, self.seen))
        return self.distribution(raw, legal) if isinstance(self.distribution, Categorical) else self.distribution(raw)

    def get_value(self, obs: Tensor) -> Tensor:  # [batch, input_size] -> [batch]
        return self.critic(obs).squeeze(-1)


class Policy(nn.Module):
    """One team's agent as an opponent or a user sees it: raw inputs in, the game's actions out, nothing learning."""

    def __init__(self, team: Team, args: Args) -> None:
        super().__init__()
        self.agent = Agent(team, args)
        self.normalizer = ObsNormalizer((team.input_size,), args.norm_obs)

    def forward(self, obs: Tensor, deterministic: bool = True, legal: Tensor | None = None) -> Tensor:
        distribution = self.agent.distribution
        outputs = self.agent.get_outputs(self.normalizer(obs), legal)
        return distribution.to_env(distribution.mode(outputs) if deterministic else distribution.sample(outputs))


# Self-play


class Pool(nn.Module):
    """Earlier policies. One that only had to beat its present self would go in circles: rock, paper, scissors, rock."""

    def __init__(self, teams: list[Team], args: Args) -> None:
        super().__init__()
        untrained: Any = nn.ModuleList(Policy(team, args) for team in teams)
        for policy in untrained:
            del policy.agent.critic
        size = args.pool_size if args.self_play else 0
        self.members: Any = nn.ModuleList(copy.deepcopy(untrained) for _ in range(1 + size))  # the first stays random
        self.offered = nn.Buffer(torch.tensor(0))

    @property
    def earlier(self) -> Any:
        return self.members[1 : 1 + int(self.offered)]

    def offer(self, policies: list[Policy]) -> None:
        """Reservoir sampling (Vitter 1985): every policy so far is equally likely to be in the pool."""
        size = len(self.members) - 1
        slot = int(self.offered) if self.offered < size else np.random.randint(int(self.offered) + 1)
        self.offered.add_(1)
        if slot < size:
            for kept, policy in zip(self.members[1 + slot], policies):
                kept.load_state_dict(policy.state_dict(), strict=False)  # but for the critic


class Seating:
    """Who plays each game: the newest policy on all sides, or on one side against a member of the pool."""

    def __init__(self, pool: Pool, games: Games, args: Args) -> None:
        self.pool = pool
        self.games = games
        self.args = args
        self.learns = np.ones((args.num_envs, len(games.sides)), bool)  # [games, agents]
        self.opponents = np.zeros(args.num_envs, int)  # [games]  a member of the pool, for those who do not learn
        self.draw_member()
        self.begin(np.ones(args.num_envs, bool))

    def draw_member(self) -> None:
        """One for all games that begin in a rollout, since each opponent at the table costs a call of its network."""
        count = len(self.pool.earlier)
        self.member = 1 + np.random.randint(count) if count else 0

    def begin(self, is_new: np.ndarray) -> None:  # [games]
        if not (self.args.self_play and (count := is_new.sum())):
            return
        sides = self.games.sides
        is_own_side = sides == np.random.randint(sides.max() + 1, size=(count, 1))
        self.learns[is_new] = is_own_side | (np.random.rand(count, 1) >= self.args.pool_share)
        self.opponents[is_new] = np.where(np.random.rand(count) < self.args.random_share, 0, self.member)
        self.games.seat(self.learns, (self.opponents == 0) & ~self.learns.all(1))

    def act(self, acts: np.ndarray) -> None:  # [games, agents]
        """Choose the moves of all who do not learn."""
        waiting = acts & ~self.learns
        for member in np.unique(self.opponents[waiting.any(1)]):
            for team, policy in zip(self.games.teams, self.pool.members[member]):
                if (chosen := waiting & team.holds & (self.opponents == member)[:, None]).any():
                    obs, legal = self.games.look(team, chosen)
                    self.games.choose(team, chosen, policy(torch.from_numpy(obs), False, legal))


# Rollout


class Moves(NamedTuple):
    obs: Tensor  # [moves, input_size]
    legal: Tensor  # [moves, choices]  so that the loss sees the distribution that acted
    actions: Tensor  # [moves, parts]  as sampled: the ratio needs them before clipping
    outputs: Tensor  # [moves, outputs]


class Rollout(NamedTuple):
    """One team's. A seat is one agent in one game, and its column holds its own moves, one after another."""

    moves: Moves  # a row for each true entry of `real`
    next_obs: Tensor  # [moves, input_size]  when that agent was to move again, or had finished
    real: Tensor  # [turns, seats]  false at the top of a column with fewer moves than another
    rewards: Tensor  # [turns, seats]  scaled
    terminated: Tensor  # [turns, seats]
    truncated: Tensor  # [turns, seats]


class Learner:
    """Acts for one team. A move stays open until its agent is to move again, which may be in a later rollout."""

    def __init__(self, team: Team, games: Games, args: Args) -> None:
        self.team = team
        self.games = games
        self.policy = Policy(team, args)
        self.reward_scaler = RewardScaler(args.gamma, needless_offset if args.centre_rewards else None)
        has_a_clock = args.centre_rewards and not games.takes_turns  # else the time limit does not count own moves
        self.without_prize = LimitPrize(args.gamma, games.max_episode_steps if has_a_clock else None)
        self.open: list[Tensor] = []  # the columns of `Moves`, each [games, agents, ...]
        self.closed: list[Moves] = []
        self.next_obs: list[np.ndarray] = []

    def act(self, acts: np.ndarray) -> None:  # [games, agents]
        if not (chosen := acts & self.team.holds).any():
            return
        agent = self.policy.agent
        raw_obs, legal = self.games.look(self.team, chosen)
        self.policy.normalizer.learn(raw_obs)
        obs = self.policy.normalizer(torch.from_numpy(raw_obs)).to(agent.seen.device)
        legal = legal.to(obs.device)
        outputs = agent.get_outputs(obs, legal)
        moves = Moves(obs, legal, agent.distribution.sample(outputs), outputs)
        self.games.choose(self.team, chosen, agent.distribution.to_env(moves.actions))
        self.open = self.open or [column.new_zeros(*chosen.shape, column.shape[1]) for column in moves]
        for column, rows in zip(self.open, moves):
            column[torch.from_numpy(chosen)] = rows

    def close(self, closed: np.ndarray) -> None:  # [games, agents]
        if (chosen := closed & self.team.holds).any():
            self.closed.append(Moves(*[column[torch.from_numpy(chosen)] for column in self.open]))
            self.next_obs.append(self.games.look_back(self.team, chosen))

    def take_rollout(self, outcomes: Outcome, args: Args) -> Rollout:  # each [steps, games, agents]
        """Push each seat's closed moves together, so that its advantages and its discount follow its own steps."""
        closed, rewards, terminated, truncated, game_over = (
            column[..., self.team.members].reshape(len(column), -1) for column in outcomes
        )
        if not args.bootstrap_truncation:
            terminated = terminated | truncated
        if args.norm_reward:
            rewards = self.without_prize(rewards, terminated, game_over, np.zeros_like(closed))
        rows = closed.cumsum().reshape(closed.shape) - 1  # where each move lies among those that were kept
        steps = closed.argsort(0, stable=True)[-closed.sum(0).max() :]  # [turns, seats]
        real, rows, rewards, terminated, truncated = (
            np.take_along_axis(column * closed, steps, 0) for column in (closed, rows, rewards, terminated, truncated)
        )
        if args.norm_reward:
            rewards = self.reward_scaler.learn(rewards, terminated, terminated | truncated, ~real)
        moves = Moves(*[torch.cat(column)[rows[real]] for column in zip(*self.closed)])
        next_obs = self.policy.normalizer(torch.from_numpy(np.concatenate(self.next_obs)[rows[real]]))
        self.closed.clear()
        self.next_obs.clear()
        columns = (next_obs, real, rewards.astype(np.float32), terminated, truncated)
        return Rollout(moves, *[torch.as_tensor(column, device=moves.obs.device) for column in columns])


@torch.no_grad()
def collect_rollout(learners: list[Learner], seating: Seating, games: Games, args: Args) -> list[tuple[Agent, Rollout]]:
    """Play for `num_steps` steps. A team that has closed no move in them has no rollout."""
    history = []
    seating.draw_member()
    for _ in range(args.num_steps):
        acts = games.acts
        seating.act(acts)
        for learner in learners:
            learner.act(acts & seating.learns)
        outcome = games.play()
        outcome = outcome._replace(closed=outcome.closed & seating.learns)
        for learner in learners:
            learner.close(outcome.closed)
        history.append(outcome)
        seating.begin(outcome.game_over[:, 0])
    outcomes = Outcome(*map(np.stack, zip(*history)))
    return [(learner.policy.agent, learner.take_rollout(outcomes, args)) for learner in learners if learner.closed]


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
    """The advantages and the values that they rest on, both [moves], by the critic as it is now."""
    values, next_values = torch.zeros(2, *rollout.real.shape, device=rollout.real.device)
    values[rollout.real] = get_value(rollout.moves.obs)
    next_values[:-1] = values[1:]
    # After a time limit the next row holds a new game, and after a seat's last move there is no row.
    has_no_next = rollout.truncated.clone()
    has_no_next[-1] = rollout.real[-1]
    next_values[has_no_next] = get_value(rollout.next_obs[has_no_next[rollout.real]])
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages[rollout.real], values[rollout.real]


def standardised(advantages: Tensor, whole_batch: Tensor) -> Tensor:
    """Not by each minibatch, where a rare large advantage would set the scale, and so shrink itself."""
    return (advantages - whole_batch.mean()) / (whole_batch.std(correction=0) + 1e-8)


# Loss


class Batch(NamedTuple):
    obs: Tensor  # [batch, input_size]
    legal: Tensor  # [batch, choices]
    actions: Tensor  # [batch, parts]
    log_probs: Tensor  # [batch]  as they were when the moves were made
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    outputs = agent.get_outputs(batch.obs, batch.legal)
    entropy = agent.distribution.entropy(outputs)
    log_ratio = agent.distribution.log_prob(batch.actions, outputs) - batch.log_probs
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages)
    value_loss = 0.5 * (agent.get_value(batch.obs) - batch.returns).square()
    assert args.ent_coef is not None
    loss = (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).mean()
    return loss, loss_metrics(policy_loss, value_loss, entropy, log_ratio, args.clip_coef)


# Update


def update(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, args: Args) -> dict[str, Tensor]:
    """Make `update_epochs` passes over one team's rollout. The others' weights get no gradient, and so no step."""
    obs, legal, actions, outputs = rollout.moves
    log_probs = agent.distribution.log_prob(actions, outputs)
    advantages, values = estimate_advantages(agent.get_value, rollout, args)
    charts = advantage_metrics(advantages, advantages + values)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent.get_value, rollout, args)
        weights = standardised(advantages, advantages) if args.norm_adv else advantages
        batch = Batch(obs, legal, actions, log_probs, weights, advantages + values)
        history = []
        for indices in torch.randperm(len(obs), device=obs.device).tensor_split(min(args.num_minibatches, len(obs))):
            minibatch = Batch(*[column.index_select(0, indices) for column in batch])
            loss, metrics = ppo_loss(agent, minibatch, args)
            optimizer.zero_grad()
            loss.backward()
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
            history.append(metrics)
    return charts | mean_metrics(history)


def anneal(agents: nn.ModuleList, optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> dict[str, Tensor]:
    """Set the step size and the band of noise, for the share of the run that remains."""
    optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    charts = [module.narrow(remaining, args) for module in agents.modules() if isinstance(module, Gaussian)]
    return mean_metrics(charts) if charts else {}


# Evaluation


def networks_of(policies: list[Policy]) -> dict[str, nn.ModuleList]:
    """Under the names that they have in a checkpoint."""
    agents = nn.ModuleList(policy.agent for policy in policies)
    return {"agent": agents, "obs_normalizer": nn.ModuleList(policy.normalizer for policy in policies)}


def load_policy(checkpoint: Checkpoint | str | Path) -> Lineup:
    """The policies of all agents. `act(obs, agent=name)` gives that agent's action."""
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    teams = stored_teams(checkpoint)
    policies = [Policy(team, args) for team in teams]
    for name, part in networks_of(policies).items():
        load_part(part, checkpoint, name)
    return Lineup(policies, checkpoint, load_part(Pool(teams, args), checkpoint, "pool").earlier)


# Training


def train(args: Args, env: Callable | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes a game, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env) as args, make_games(make_env, args) as games:
        if args.ent_coef is None:  # in self-play, a policy that is sure of itself meets only a few lines of play
            args.ent_coef = 0.1 if args.self_play else 0.05
        learners = [Learner(team, games, args) for team in games.teams]
        policies = [learner.policy for learner in learners]
        pool = Pool(games.teams, args)
        state: dict[str, Any] = networks_of(policies) | {"pool": pool}  # all of these are saved
        state["reward_scaler"] = nn.ModuleList(learner.reward_scaler for learner in learners)
        state["limit_prize"] = nn.ModuleList(learner.without_prize for learner in learners)
        place(state["agent"], args)  # a GPU or several threads, if the work is large enough to gain
        optimizer = state["optimizer"] = torch.optim.Adam(state["agent"].parameters(), eps=1e-5, fused=True)

        with Run(args, __file__, games, state, make_env, load_policy, callback) as run:
            games.reset(run.env_seeds)
            games.say_choices()
            has_noise = any(isinstance(team.action_space, gym.spaces.Box) for team in games.teams)
            run.name_additions(centre_rewards=args.norm_reward, rescale_actions=has_noise, anneal_std=has_noise)
            seating = Seating(pool, games, args)
            for iteration in run.iterations:
                charts = anneal(state["agent"], optimizer, 1 - iteration / args.num_iterations, args)
                rollouts = collect_rollout(learners, seating, games, args)
                if updates := [update(agent, optimizer, rollout, args) for agent, rollout in rollouts]:
                    charts |= mean_metrics(updates)
                pool.offer(policies)
                run.end_iteration(charts | games.take_charts())  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
