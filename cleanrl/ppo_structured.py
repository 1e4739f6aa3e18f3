"""Proximal Policy Optimization for images, nested spaces and action masks (Schulman et al. 2017, arXiv 1707.06347).

Repeat:
    1. Act with the policy in several environments, and keep what happens: the rollout.
    2. Estimate each action's advantage A, how much better it did than the critic expected.
    3. For a few epochs, in minibatches, make actions with A > 0 likelier and the others less likely,
       but stop once an action's probability has moved by more than a small factor: the clip.
    4. In the same steps, move the critic towards the returns.

    python cleanrl/ppo_structured.py --env-id Taxi-v4

Each entry of the observation has an encoder, and each entry of the action a head. This file also adds to the paper,
each under a flag:
    - action masks: an illegal choice gets no probability (Huang and Ontanon 2020, arXiv 2006.14171)
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised observations, rewards, advantages, gradients and hidden layers
    - for Box actions: scaling to their bounds, a penalty on means beyond them, and noise held in a falling band
"""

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

from cleanrl_utils.script import Addition, Inherited, Network, rules
from cleanrl_utils.script import ScriptArgs, check_fits, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, float32_bounds, load_env, make_batch, without_idle
from cleanrl_utils.script import MASK, Field, Packed, action_entries, choices_of, is_named, join, pack
from cleanrl_utils.script import place
from cleanrl_utils.script import Checkpoint, StructuredPolicy, load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics
from cleanrl_utils.script import ranks  # for torchrun's processes. With one process, its calls change nothing.

Entries = dict[str, Tensor]  # an observation or an action, by the dotted names of its entries
Keys = Annotated[tuple[str, ...], rules.TASK, rules.INHERITED]


@dataclass(kw_only=True)
class Args(ScriptArgs):
    """PPO for images, Dict and Tuple spaces, and action masks."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "Taxi-v4"  # a Gymnasium id, or your own as module:Name or path/file.py:Name
    ignore_keys: Keys = ()  # entries of the observation to leave out, such as text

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
    activation: Network[Literal["silu", "tanh", "relu", "elu"]] = "silu"  # the non-linearity of those layers

    # The encoders
    image_channels: Network[rules.PositiveInt] = 16  # of the first convolution; the later ones have twice as many
    image_features: Network[rules.PositiveInt] = 128  # numbers that an image is reduced to, and others widened to
    embedding_size: Network[rules.PositiveInt] = 64  # a Discrete entry with more values is embedded in this many

    # Our additions
    mask_actions: Addition[Inherited[bool]] = True  # apply the environment's action mask, if it has one
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool | None] = None  # estimate advantages again in every epoch; by default if no images
    norm_adv: Addition[bool] = True  # standardise the advantages
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # standardise vectors; centre images, and scale each channel
    norm_reward: Addition[bool] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    layer_norm: Addition[Inherited[bool]] = True  # normalise each hidden layer
    rescale_actions: Addition[Inherited[bool]] = True  # map the policy's [-1, 1] onto the action bounds
    bound_coef: Addition[rules.NonNegativeFloat] = 0.01  # weight of the penalty on action means outside the bounds
    init_logstd: Addition[rules.LogStd | None] = None  # log of the first noise; by default by the number of actions
    anneal_std: Addition[bool] = True  # keep the learned noise in a band that falls linearly to --final-std
    final_std: Addition[rules.PositiveFloat | None] = None  # that band's last top; by default 0.12, over 0.025


# Environments


def make_env(args: Args) -> gym.Env:
    """One environment. Its observation and mask travel as one array of bytes, and `Packed.unpack` gives them back."""
    env = load_env(args, actions=(gym.Space,), flattens=False)
    # Add your own wrappers here.
    return pack(env, args, args.ignore_keys, args.mask_actions)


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


class EntryNormalizer(nn.Module):
    """Standardises each entry that is a vector. Images stay as they are until they reach their encoder."""

    def __init__(self, space: Packed, enabled: bool) -> None:
        super().__init__()
        self.space = space
        self.names = [name for name, field in space.fields.items() if field.kind == "vector"]
        self.vectors: Any = nn.ModuleList(ObsNormalizer(space.fields[name].shape, enabled) for name in self.names)

    def forward(self, obs: Entries) -> Entries:
        """A trained policy is given only the entries that its actor sees."""
        return obs | {name: normalizer(obs[name]) for name, normalizer in zip(self.names, self.vectors) if name in obs}

    def observe(self, packed: np.ndarray, device: torch.device, learn: bool = False) -> Entries:  # [envs, bytes]
        """From what the environments give to what the agent takes."""
        arrays = self.space.unpack(packed)
        if learn:
            for name, normalizer in zip(self.names, self.vectors):
                normalizer.learn(arrays[name])
        obs = self({name: torch.from_numpy(array) for name, array in arrays.items()})
        return {name: entry.to(device) for name, entry in obs.items()}


class PixelScaler(nn.Module):
    """x / (the declared range), or with `adapts`, (x - the mean image) / (a quarter of the channel's range so far).

    A still background drowns what moves, a grid that declares 0..255 may hold only 0..10, and depth is not in colour's
    unit.
    """

    def __init__(self, field: Field, adapts: bool) -> None:
        super().__init__()
        self.adapts = adapts
        self.axes = (1 + field.rows_axis, 2 + field.rows_axis)  # of the rows and columns, in a batch
        channels = [1 if axis in self.axes else size for axis, size in enumerate(field.shape, 1)]
        is_box = isinstance(field.space, gym.spaces.Box)
        declared = float(field.space.high.max()) - float(field.space.low.min()) if is_box else 1.0
        self.unit = nn.Buffer(torch.full(channels, declared if 0 < declared < 1e6 else 1.0))
        self.mean = nn.Buffer(torch.zeros(field.shape))
        self.lowest = nn.Buffer(torch.full(channels, math.inf))
        self.highest = nn.Buffer(torch.full(channels, -math.inf))
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        factor = torch.ones_like(self.mean) / self.unit  # a whole image of it, since a few channels broadcast slowly
        return images.to(torch.float32, copy=True).sub_(self.mean).mul_(factor)

    def learn(self, images: Tensor) -> None:
        """Called between rollouts only, so that an update sees the same input as the rollout did."""
        if not self.adapts:
            return
        rows, columns = self.axes
        lows = ranks.join(images.amin(rows, keepdim=True).amin(columns, keepdim=True)).float().sort(0).values
        highs = ranks.join(images.amax(rows, keepdim=True).amax(columns, keepdim=True)).float().sort(0).values
        self.lowest.clamp_(max=lows[:2][-1])  # the second lowest and highest, so that no one image owns the range
        self.highest.clamp_(min=highs[-2:][0])
        self.unit.copy_(torch.where(self.highest > self.lowest, (self.highest - self.lowest) / 4, self.unit))
        sample = ranks.join(images[:: len(images) // 64 | 1])  # an odd step, which passes through the environments
        self.mean.lerp_(sample.float().clamp(self.lowest, self.highest).mean(0), 1 / self.count.add_(1))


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


# The action distributions. Each entry of the action has its own.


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


# Encoders. Each maps one entry of the observation, [batch, *shape], to [batch, size] features.


def layer_init(layer: Any, gain: float = math.sqrt(2)) -> Any:
    """Orthogonal weights keep the size of a signal steady from layer to layer (Saxe et al. 2014)."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def fitted_convolutions(channels: int, sides: tuple[int, ...], width: int) -> tuple[nn.Sequential, int]:
    """Convolutions for an image of any height and width, and the number of features that they give.

    Halve each side until it is 10 or less, then apply a 3 x 3. A large image starts with a quarter in one step, so that
    84 x 84 gets the three layers of Mnih et al. 2015, at a `width` of 32, and a grid of 7 x 7 only the last.
    """
    layers = nn.Sequential()
    is_last = False
    while not is_last:
        is_last = max(sides) <= 10
        if is_last:
            windows = [(min(3, side), 1) for side in sides]  # kernel, stride
        elif not layers and min(sides) >= 36:
            windows = [(8, 4), (8, 4)]
        else:
            windows = [(4, 2) if side > 10 else (1, 1) for side in sides]
        kernel, stride = zip(*windows)
        # Where the steps do not come out even, pad, or the last rows and columns would never be seen.
        padding: Any = tuple(math.ceil((k - side) % s / 2) for side, k, s in zip(sides, kernel, stride))
        sides = tuple((side + 2 * p - k) // s + 1 for side, k, s, p in zip(sides, kernel, stride, padding))
        outputs = 2 * width if layers else width
        check_fits(16 * channels * outputs * math.prod(kernel), "A convolution", "Lower --image-channels.")
        layers.extend([layer_init(nn.Conv2d(channels, outputs, kernel, stride, padding)), nn.ReLU(inplace=True)])
        channels = outputs
    return layers, channels * math.prod(sides)


class ImageEncoder(nn.Module):
    """Every axis but the rows and columns counts as channels: colours, stacked frames or the layers of a grid."""

    def __init__(self, field: Field, args: Args) -> None:
        super().__init__()
        self.size = args.image_features
        self.axes = (1 + field.rows_axis, 2 + field.rows_axis)
        sides = field.shape[field.rows_axis :][:2]
        self.scaler = PixelScaler(field, args.norm_obs)
        channels = math.prod(field.shape) // math.prod(sides)
        self.convolutions, features = fitted_convolutions(channels, sides, args.image_channels)
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # the fastest layout
        check_fits(16 * features * self.size, "The image encoder", "Lower --image-channels or --image-features.")
        self.linear = layer_init(nn.Linear(features, self.size))
        self.norm = nn.LayerNorm(self.size) if args.layer_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        x = self.scaler(images).movedim(self.axes, (1, 2)).unsqueeze(-1).flatten(3)  # [batch, rows, columns, channels]
        x = self.convolutions(x.contiguous().permute(0, 3, 1, 2))
        return self.norm(self.linear(x.permute(0, 2, 3, 1).flatten(1))).relu()


class ChoiceEncoder(nn.Module):
    """For Discrete and MultiDiscrete entries. Each part is one-hot, or if it has many values, a row of a table."""

    def __init__(self, field: Field, args: Args) -> None:
        super().__init__()
        first, counts = (torch.from_numpy(column) for column in choices_of(field.space))
        self.width = min(int(counts.max()), args.embedding_size)
        self.size = math.prod(field.shape) * self.width
        self.table = None
        if counts.max() > args.embedding_size:
            check_fits(16 * int(counts.sum()) * self.width, f"The table for {field.space}", "Lower --embedding-size.")
            self.table = nn.Embedding(int(counts.sum()), self.width)
            nn.init.normal_(self.table.weight, std=self.width**-0.5)  # as long as a one-hot vector
            first = first - (counts.cumsum(0) - counts)  # each part has rows of its own
        self.first = nn.Buffer(first.view(field.space.shape))

    def forward(self, values: Tensor) -> Tensor:
        indices = values - self.first
        if self.table is None:
            return (indices.unsqueeze(-1) == torch.arange(self.width, device=values.device)).flatten(1).float()
        return self.table(indices).flatten(1)


class VectorEncoder(nn.Module):
    """For any other Box, which comes standardised, and for MultiBinary. The numbers are the features."""

    def __init__(self, field: Field, args: Args) -> None:
        super().__init__()
        self.size = math.prod(field.shape)

    def forward(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-1).flatten(1).float()


class Widened(nn.Module):
    """Beside an image's many features a few numbers would be drowned. This layer gives them as many, and as large."""

    def __init__(self, encoder: Any, size: int) -> None:
        super().__init__()
        self.size = size
        self.encoder = encoder
        self.linear = layer_init(nn.Linear(encoder.size, size), math.sqrt(size / encoder.size))

    def forward(self, values: Tensor) -> Tensor:
        return self.linear(self.encoder(values)).relu()


def make_encoder(field: Field, args: Args, has_images: bool) -> nn.Module:
    kinds = {"image": ImageEncoder, "choice": ChoiceEncoder, "vector": VectorEncoder, "bits": VectorEncoder}
    encoder: Any = kinds[field.kind](field, args)
    if has_images and encoder.size < args.image_features:
        return Widened(encoder, args.image_features)
    return encoder


# Agent


def make_mlp(inputs: int, outputs: int, output_gain: float, args: Args) -> nn.Sequential:
    activation = {"silu": nn.SiLU, "tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}[args.activation]
    layers = []
    for width in args.hidden_sizes:
        layers.append(layer_init(nn.Linear(inputs, width)))
        layers += [nn.LayerNorm(width), activation()] if args.layer_norm else [activation()]
        inputs = width
    return nn.Sequential(*layers, layer_init(nn.Linear(inputs, outputs), output_gain))


class Agent(nn.Module):
    """The encoders feed both the actor and the critic. Those of --critic-only-keys feed the critic alone."""

    def __init__(self, observation_space: Packed, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.encoders: dict[str, Any] = {}
        for name, field in observation_space.fields.items():
            self.encoders[name] = make_encoder(field, args, observation_space.has_images)
        self.heads: dict[str, Any] = {}  # the distribution of each entry of the action
        for name, space in action_entries(action_space).items():
            self.heads[name] = Gaussian(space, args) if isinstance(space, gym.spaces.Box) else Categorical(space)
        self.parts = nn.ModuleList([*self.encoders.values(), *self.heads.values()])  # a ModuleDict refuses dots
        self.gaussians = {name: head for name, head in self.heads.items() if not isinstance(head, Categorical)}
        self.seen = [name for name in self.encoders if not is_named(name, args.critic_only_keys)]
        self.has_mask = observation_space.mask_size > 0
        actor_inputs = sum(self.encoders[name].size for name in self.seen)
        self.actor = make_mlp(actor_inputs, sum(head.size for head in self.heads.values()), 0.01, args)
        self.critic = make_mlp(sum(encoder.size for encoder in self.encoders.values()), 1, 1.0, args)

    def encode(self, obs: Entries) -> Entries:
        return {name: encoder(obs[name]) for name, encoder in self.encoders.items() if name in obs}

    def get_outputs(self, features: Entries, obs: Entries) -> Entries:
        """Each entry of the action gets its share of what the actor gives, and of the mask."""
        given = self.actor(torch.cat([features[name] for name in self.seen], 1))
        shares = given.split([head.size for head in self.heads.values()], 1)
        outputs = {}
        start = 0  # in the mask, which leaves Box entries out
        for (name, head), share in zip(self.heads.items(), shares):
            if self.has_mask and isinstance(head, Categorical):
                outputs[name] = head(share, obs[MASK][:, start : start + head.size])
                start += head.size
            else:
                outputs[name] = head(share)
        return outputs

    def get_value(self, features: Entries) -> Tensor:  # -> [batch]
        return self.critic(torch.cat(list(features.values()), 1)).squeeze(1)

    def choose(self, outputs: Entries, deterministic: bool = False) -> Entries:
        return {name: (head.mode if deterministic else head.sample)(outputs[name]) for name, head in self.heads.items()}

    def log_prob(self, actions: Entries, outputs: Entries) -> Tensor:  # -> [batch]
        """The entries are drawn independently, so their log-probabilities add, and so do their entropies."""
        return torch.stack([head.log_prob(actions[name], outputs[name]) for name, head in self.heads.items()]).sum(0)

    def entropy(self, outputs: Entries) -> Tensor:  # -> [batch]
        return torch.stack([head.entropy(outputs[name]) for name, head in self.heads.items()]).sum(0)

    def to_env(self, actions: Entries) -> Entries:
        return {name: head.to_env(actions[name]) for name, head in self.heads.items()}

    def act(self, obs: Entries) -> tuple[Entries, Tensor, Tensor]:
        """Actions drawn from the policy, their log-probabilities and the values, from one pass of the encoders."""
        features = self.encode(obs)
        outputs = self.get_outputs(features, obs)
        actions = self.choose(outputs)
        return actions, self.log_prob(actions, outputs), self.get_value(features)


# Rollout


def concatenate(batches: list[Entries]) -> Entries:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def take(column: Any, rows: Tensor | slice) -> Any:
    """Some rows of a tensor, or of each entry."""
    if isinstance(column, dict):
        return {name: take(entry, rows) for name, entry in column.items()}
    return column[rows] if isinstance(rows, slice) else column.index_select(0, rows)


class Rollout(NamedTuple):
    obs: Entries  # each [steps * envs, ...]  images are still bytes
    actions: Entries  # each [steps * envs, ...]  as sampled: the ratio needs them before clipping
    log_probs: Tensor  # [steps * envs]
    values: Tensor  # [steps * envs]
    rewards: Tensor  # [steps, envs]  scaled
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    next_obs: Entries  # each [envs, ...]  where the next rollout starts
    final_obs: Entries  # each [time limits, ...]  the true last observation of each truncated episode
    idle: Tensor  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, start: Entries, normalizer: EntryNormalizer, reward_scaler: RewardScaler, args: Args
) -> Rollout:
    """Act for `num_steps` steps."""
    device = next(agent.parameters()).device
    obs = [start]
    final_obs = [take(start, slice(0))]
    actions = []
    rewards = np.zeros((args.num_steps, args.num_envs))
    terminated, truncated, idle = np.zeros((3, *rewards.shape), bool)
    log_probs, values = torch.zeros(2, *rewards.shape, device=device)
    for t in range(args.num_steps):
        action, log_probs[t], values[t] = agent.act(obs[t])
        step = envs.step(join(agent.to_env(action)).cpu().numpy())
        actions.append(action)
        rewards[t] = step.reward
        terminated[t] = step.terminated
        truncated[t] = step.truncated
        idle[t] = envs.idle
        obs.append(normalizer.observe(step.obs, device, learn=True))
        if step.truncated.any():
            final_obs.append(normalizer.observe(step.final_obs[step.truncated], device))
    if not args.bootstrap_truncation:
        terminated |= truncated
    if args.norm_reward:
        rewards = ranks.jointly(reward_scaler.learn, rewards, terminated, terminated | truncated, idle)
    return Rollout(
        obs=concatenate(obs[:-1]),
        actions=concatenate(actions),
        log_probs=log_probs.flatten(),
        values=values.flatten(),
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        next_obs=obs[-1],
        final_obs=concatenate(final_obs),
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
def estimate_values(agent: Agent, obs: Entries, args: Args) -> Tensor:
    """A minibatch at a time, because all of a rollout's images as floats would take much memory."""
    starts = range(0, len(next(iter(obs.values()))), args.minibatch_size)
    pieces = [take(obs, slice(start, start + args.minibatch_size)) for start in starts]
    return torch.cat([agent.get_value(agent.encode(piece)) for piece in pieces])


def estimate_advantages(agent: Agent, rollout: Rollout, values: Tensor, args: Args) -> Tensor:
    """The advantages, from the values of the rollout's observations. Both are [steps * envs]."""
    values = values.view_as(rollout.rewards)
    next_values = torch.cat([values[1:], estimate_values(agent, rollout.next_obs, args)[None]])
    # After a time limit the next row holds a new episode, so the old one's future is valued from its last observation.
    if rollout.truncated.any():
        next_values[rollout.truncated] = estimate_values(agent, rollout.final_obs, args)
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages.flatten()


def standardised(advantages: Tensor, whole_batch: Tensor) -> Tensor:
    """Not by each minibatch, where a rare large advantage would set the scale, and so shrink itself."""
    return (advantages - whole_batch.mean()) / (whole_batch.std(correction=0) + 1e-8)


# Loss


class Batch(NamedTuple):
    obs: Entries  # each [batch, ...]  the mask is among them, so the loss sees the distribution that acted
    actions: Entries  # each [batch, ...]
    log_probs: Tensor  # [batch]  this and the next are as they were in the rollout
    values: Tensor  # [batch]
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: float, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    features = agent.encode(batch.obs)
    outputs = agent.get_outputs(features, batch.obs)
    values = agent.get_value(features)
    entropy = agent.entropy(outputs)
    log_ratio = agent.log_prob(batch.actions, outputs) - batch.log_probs
    ratio = log_ratio.exp()

    # The pessimistic minimum: a sample stops pulling once its ratio has moved far enough in the helpful direction.
    policy_loss = -torch.min(ratio * batch.advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * batch.advantages)
    value_loss = 0.5 * (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_values - batch.returns).square())
    loss = (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).mean()
    for name, gaussian in agent.gaussians.items():
        loss = loss + args.bound_coef * gaussian.penalty(outputs[name]).mean()
    return loss, loss_metrics(policy_loss, value_loss, entropy, log_ratio, clip_coef)


# Update


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, clip_coef: float, args: Args
) -> dict[str, Tensor]:
    """Make `update_epochs` passes over a rollout, and return the last pass's metrics."""
    real = ~rollout.idle.flatten()
    values = rollout.values
    advantages = estimate_advantages(agent, rollout, values, args)
    charts = advantage_metrics(advantages, advantages + values)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            values = estimate_values(agent, rollout.obs, args)
            advantages = estimate_advantages(agent, rollout, values, args)
        weights = standardised(advantages, ranks.join(advantages[real])) if args.norm_adv else advantages
        batch = Batch(rollout.obs, rollout.actions, rollout.log_probs, rollout.values, weights, advantages + values)
        order = without_idle(torch.randperm(args.batch_size, device=values.device), rollout.idle)
        history = []
        for indices in order.tensor_split(args.num_minibatches):
            loss, metrics = ppo_loss(agent, Batch(*[take(column, indices) for column in batch]), clip_coef, args)
            optimizer.zero_grad()
            loss.backward()
            ranks.average_gradients(agent, metrics)
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
            history.append(metrics)
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return charts | mean_metrics(history)


def anneal(optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> float:
    """Set the step size and return the clip range, for the share of the run that remains."""
    optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    return args.clip_coef * (remaining if args.anneal_clip else 1.0)


# Evaluation


class Policy(StructuredPolicy):
    """A trained agent as users see it: raw observations in, the environment's actions out, nothing learning."""

    def __init__(self, agent: Agent, normalizer: EntryNormalizer) -> None:
        super().__init__()
        self.agent = agent
        self.normalizer = normalizer

    def choose(self, obs: Entries, deterministic: bool = True) -> Entries:  # each [batch, ...]
        outputs = self.agent.get_outputs(self.agent.encode(self.normalizer(obs)), obs)
        return self.agent.to_env(self.agent.choose(outputs, deterministic))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    observation_space, action_space = stored_spaces(checkpoint)
    agent = load_part(Agent(observation_space, action_space, args), checkpoint, "agent")
    normalizer = load_part(EntryNormalizer(observation_space, args.norm_obs), checkpoint, "obs_normalizer")
    return Policy(agent, normalizer).ready(checkpoint)


# Training


def settle_args(args: Args, envs: Envs) -> None:
    """Fill in the flags that were left on auto."""
    if args.recompute_gae is None:  # with images, the extra passes of the encoders are dear
        args.recompute_gae = not envs.observation_space.has_images
    boxes = [space for space in action_entries(envs.action_space).values() if isinstance(space, gym.spaces.Box)]
    if boxes:
        args.init_logstd = first_logstd(sum(math.prod(space.shape) for space in boxes), args)


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env, distributed=True) as args, make_batch(make_env, args) as envs:
        settle_args(args, envs)
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        normalizer = EntryNormalizer(envs.observation_space, args.norm_obs)
        offset = needless_offset if args.centre_rewards else None
        reward_scaler = RewardScaler(args.gamma, offset, envs.max_episode_steps)
        state = {"agent": agent, "optimizer": optimizer, "obs_normalizer": normalizer, "reward_scaler": reward_scaler}

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            obs = normalizer.observe(envs.reset(run.env_seeds), device, learn=True)
            latest_obs = obs
            run.name_additions(
                mask_actions=agent.has_mask,
                centre_rewards=args.norm_reward,
                final_std=agent.gaussians and args.anneal_std,
                **dict.fromkeys(["rescale_actions", "bound_coef", "init_logstd", "anneal_std"], agent.gaussians),
            )
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = anneal(optimizer, remaining, args)
                for name, encoder in agent.encoders.items():
                    if isinstance(encoder, ImageEncoder):
                        encoder.scaler.learn(latest_obs[name])
                noises = [gaussian.narrow(remaining, args) for gaussian in agent.gaussians.values()]
                rollout = collect_rollout(agent, envs, obs, normalizer, reward_scaler, args)
                obs = rollout.next_obs
                latest_obs = rollout.obs
                charts = update(agent, optimizer, rollout, clip_coef, args)
                if noises:
                    charts |= mean_metrics(noises)
                if agent.has_mask:
                    charts["charts/legal_actions"] = rollout.obs[MASK].float().mean()
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
