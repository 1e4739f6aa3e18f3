"""Recurrent PPO (Schulman et al. 2017) on quasi-recurrent networks (Bradbury et al. 2017, arXiv 1611.01576).

Repeat:
    1. Act with the policy in several environments, and keep what happens: the rollout.
    2. Estimate each action's advantage A, how much better it did than the critic expected.
    3. For a few epochs, in minibatches of whole sequences, make actions with A > 0 likelier and others less,
       but stop once an action's probability has moved by more than a small factor: the clip.
    4. In the same steps, move the critic towards the returns.

    python cleanrl/ppo_qrnn.py --env-id CartPoleNoVel-v1

Besides a memory, this file adds to the PPO paper, each under a flag:
    - action masks: an illegal choice gets no probability (Huang and Ontanon 2020, arXiv 2006.14171)
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised observations, rewards, advantages and gradients
    - for Box actions: scaling to their bounds, a penalty on means beyond them, and noise held in a falling band
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl import variants  # all are off by default, and then its calls change nothing
from cleanrl_utils.script import Addition, Hardware, Inherited, Network, rules
from cleanrl_utils.script import PixelArgs, UsageError, exit_on_error, parse_args, prepared
from cleanrl_utils.script import Envs, Factory, choices_of, flatten, float32_bounds, load_env, make_batch
from cleanrl_utils.script import AtariEnvs, is_atari, stickiness
from cleanrl_utils.script import CompiledStep, choose_device, has_fast_bfloat16, place, repays_compiling
from cleanrl_utils.script import ActorInputs, Checkpoint, TrainedPolicy
from cleanrl_utils.script import load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics

# The memory check counts a layer as its three gates.
RNNSize = Annotated[rules.PositiveInt | None, rules.Layers(lambda width, args: [3 * width] * args.rnn_layers)]


@dataclass(kw_only=True)
class Args(variants.LossFlags, PixelArgs):
    """Recurrent PPO."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "CartPoleNoVel-v1"  # a Gymnasium id, or your own as module:Name or path/file.py:Name

    # The paper's
    total_timesteps: int = 500_000  # environment steps to train for
    num_envs: int = 16  # environments stepped side by side
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch; each takes whole environments, so it must divide --num-envs
    update_epochs: int = 4  # passes over each rollout
    learning_rate: rules.PositiveFloat | None = None  # Adam's step size; by default 3e-3, or 5e-4 for pixels
    anneal_lr: bool = True  # lower the step size linearly to 0
    gamma: rules.Fraction = 0.99  # discount factor
    gae_lambda: rules.Fraction = 0.95  # 0 trusts the critic, 1 trusts the sampled rewards
    clip_coef: rules.PositiveFloat = 0.2  # how far the probability ratio may move from 1
    anneal_clip: bool = False  # lower --clip-coef linearly to 0
    ent_coef: rules.FiniteFloat = 0.01  # weight of the entropy bonus
    vf_coef: rules.NonNegativeFloat = 0.5  # weight of the value loss
    cnn_kind: Network[Literal["normal", "large", "grouped"]] = "normal"  # the convolutions; normal is the Nature DQN's
    episodic_life: bool = True  # a lost life ends the learner's episode, while the game goes on
    clip_rewards: bool = True  # learn from the sign of each reward

    # The memory
    rnn: Network[Literal["qrnn", "lstm", "gru", "none"]] = "qrnn"  # the core; none is feed-forward
    rnn_size: Network[RNNSize] = None  # width of each layer; by default 64 for vectors and 128 for pixels
    rnn_layers: Network[rules.PositiveInt] = 2  # layers in the core; each reads the input and all the layers before it
    qrnn_window: Network[rules.PositiveInt | None] = None  # steps that the gates see; by default 2, or 1 for pixels

    # Our additions
    mask_actions: Addition[bool] = True  # apply the environment's action mask, if it has one
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool] = True  # estimate the advantages again before every epoch
    norm_adv: Addition[bool] = True  # standardise the advantages
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # standardise vectors, and subtract the mean from images
    norm_reward: Addition[bool] = True  # divide rewards by the usual deviation of the discounted return
    centre_rewards: Addition[bool] = True  # and first lower every value by that of an average state
    rescale_actions: Addition[Inherited[bool]] = True  # map the policy's [-1, 1] onto the action bounds
    bound_coef: Addition[rules.NonNegativeFloat] = 0.01  # weight of the penalty on action means outside the bounds
    init_logstd: Addition[rules.LogStd | None] = -0.5  # log of the first noise; auto goes by the number of actions
    anneal_std: Addition[bool] = True  # keep the learned noise in a band that falls linearly to --final-std
    final_std: Addition[rules.PositiveFloat | None] = 0.05  # that band's last top; auto is 0.12, over 0.025
    compile: Hardware[bool | None] = None  # torch.compile the update; by default for a long run of a QRNN on vectors


# Environments


def make_games(args: Args, num_envs: int) -> AtariEnvs:
    """The preprocessing of Mnih et al. 2015. Lost lives and reward clipping are in `collect_rollout`."""
    return AtariEnvs(
        args,
        num_envs,
        noop_max=30,  # idle for a random few frames, so that games start differently
        use_fire_reset=True,  # some games wait for FIRE
        frameskip=4,  # hold each action for 4 frames
        maxpool=True,  # and see the brighter of the last two, because sprites flicker
        grayscale=True,
        img_height=84,
        img_width=84,
        stack_num=args.frame_stack or 4,  # one frame does not show motion
    )


def is_pixels(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3


def make_env(args: Args) -> gym.Env:
    """One environment, whose observation is a flat vector or an image of [channels, height, width]."""
    if is_atari(args.env_id):
        return make_games(args, 1).single()
    actions = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary, gym.spaces.Box)
    env = load_env(args, actions=actions)
    # Add your own wrappers here.
    return flatten(env, args, keep_images=True, mask_actions=args.mask_actions)


def make_envs(args: Args) -> Envs:
    return make_games(args, args.num_envs) if is_atari(args.env_id) else make_batch(make_env, args)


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


class FrameScaler(nn.Module):
    """From 0..255 to the network's input: 0..1, or with `centre` the difference from the mean frame so far.

    A bright, still background drowns a ball of four pixels and drives ReLUs dead. Centring leaves only what moves.
    """

    def __init__(self, frame_shape: tuple[int, ...], centre: bool) -> None:
        super().__init__()
        self.centre = centre
        self.unit = 64 if centre else 255
        self.mean = nn.Buffer(torch.zeros(1, *frame_shape).to(memory_format=torch.channels_last))
        self.count = nn.Buffer(torch.zeros(()))

    def learn(self, frames: Tensor) -> None:
        """Called between rollouts only, so that an update sees the same input as the rollout did."""
        if self.centre:
            self.mean.lerp_(frames.float().mean(0, keepdim=True), 1 / self.count.add_(1))

    def forward(self, frames: Tensor, bfloat16: bool) -> Tensor:  # [batch, channels, height, width]
        dtype = torch.bfloat16 if bfloat16 else torch.float32  # both hold whole grey levels exactly
        frames = frames.to(dtype, memory_format=torch.channels_last, copy=True)  # the fastest layout for convolutions
        return frames.sub_(self.mean.round().to(dtype)).div_(self.unit)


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


# Recurrent layers. Each maps (x [steps, envs, inputs], starts [steps, envs], state [envs, state_size]) to its outputs
# [steps, envs, width] and its next state. `starts` is true where an observation is the first of an episode.


def layer_init(layer: Any, gain: float = math.sqrt(2)) -> Any:
    """Orthogonal weights keep the size of a signal steady from layer to layer (Saxe et al. 2014)."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def scan_loop(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """c_t = a_t c_t-1 + b_t, one step after another."""
    cells = []
    for a_t, b_t in zip(a.unbind(), b.unbind()):
        cells.append(c := b_t.addcmul(a_t, c))
    return torch.stack(cells)


def scan_parallel(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The same in log2(steps) rounds. Each round joins every step's span with the span of equal length before it."""
    b = torch.cat([b[:1] + a[:1] * c, b[1:]])
    span = 1
    while span < len(a):
        b = torch.cat([b[:span], b[span:].addcmul(a[span:], b[:-span])])
        a = torch.cat([a[:span], a[span:] * a[:-span]])
        span *= 2
    return b


class Recurrence(torch.autograd.Function):
    """c_t = a_t c_t-1 + b_t. Its gradient is the same recurrence run backwards, so autograd need not record a loop."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        # The parallel scan makes fewer calls and more sums. On a CPU, the sums cost more once the steps are wide.
        ctx.scan = scan_loop if a.is_cpu and c.numel() > 512 else scan_parallel
        cells = ctx.scan(a, b, c)
        ctx.save_for_backward(a, c, cells)
        return cells

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, c, cells = ctx.saved_tensors
        total = ctx.scan(a.roll(-1, 0).flip(0), grad.flip(0), torch.zeros_like(c)).flip(0)  # e_t = g_t + a_t+1 e_t+1
        return total * torch.cat([c[None], cells[:-1]]), total, total[0] * a[0]


class QRNNLayer(nn.Module):
    """c_t = f_t c_t-1 + (1 - f_t) z_t and h_t = o_t c_t.

    The gates z, f and o read only the input, never h, so one matrix product serves the whole sequence. The state is c
    and the last `window - 1` inputs, newest first.
    """

    def __init__(self, inputs: int, width: int, window: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.width = width
        self.window = window
        self.state_size = width + (window - 1) * inputs
        self.gates = layer_init(nn.Linear(window * inputs, 3 * width), 1.0)
        with torch.no_grad():  # some cells start out following the input, and some holding it for 50 steps
            self.gates.bias[width : 2 * width] = torch.linspace(-4, 4, width)

    def forward(self, x: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        keep = (~starts).to(x.dtype).unsqueeze(-1)
        lags = [x]  # lags[j][t] is x[t - j], or zero if that was in an earlier episode
        for offset in range(self.width, self.state_size, self.inputs):
            lags.append(keep * torch.cat([state[None, :, offset : offset + self.inputs], lags[-1][:-1]]))
        z, f, o = self.gates(torch.cat(lags, -1) if self.window > 1 else x).chunk(3, -1)
        f = f.sigmoid()
        a = keep * f
        b = (1 - f) * z.contiguous().tanh()
        c = state[:, : self.width]
        cells = a * c + b if len(x) == 1 else Recurrence.apply(a, b, c)
        return o.sigmoid() * cells, torch.cat([cells[-1], *(lag[-1] for lag in lags[:-1])], -1)


def make_layer(inputs: int, width: int, args: Args) -> Any:
    assert args.qrnn_window is not None
    if args.rnn == "none":
        return variants.FeedForwardLayer(layer_init(nn.Linear(inputs, width), 1.0))
    if args.rnn in ("lstm", "gru"):
        return variants.TorchRNNLayer(inputs, width, args.rnn)
    return QRNNLayer(inputs, width, args.qrnn_window)


# Agent


def make_convolutions(kind: str, frame_shape: tuple[int, ...]) -> tuple[nn.Sequential, int]:
    """The convolutions for frames of [channels, height, width], and the number of features that they give."""
    nature_dqn = [(32, 8, 4, 0, 1), (64, 4, 2, 0, 1), (64, 3, 1, 0, 1)]  # channels, kernel, stride, padding, groups
    layers = nn.Sequential()
    inputs = frame_shape[0]
    for outputs, kernel, stride, padding, groups in variants.CONVOLUTIONS.get(kind, nature_dqn):
        if groups > 1:
            layers.append(variants.ShuffleChannels(inputs))
        layers.append(layer_init(nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups)))
        layers.append(nn.ReLU(inplace=True))
        inputs = outputs
    layers.append(nn.Flatten())
    features = layers(torch.zeros(1, *frame_shape)).shape[1]
    return layers.to(memory_format=torch.channels_last), features  # type: ignore[call-overload]


class Agent(nn.Module):
    """Convolutions if the observation is an image, then the recurrent layers, then the actor and the critic."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: Any, args: Args) -> None:
        super().__init__()
        assert args.rnn_size, "settle_args fills this in"
        width = args.rnn_size
        self.pixels = is_pixels(observation_space)
        self.use_bfloat16 = bool(args.bfloat16)
        self.seen = ActorInputs(observation_space, args.critic_only_keys)  # by default, all of the observation
        inputs = self.seen.size
        if self.pixels:
            self.frame_scaler = FrameScaler(observation_space.shape, args.norm_obs)
            self.convolutions, inputs = make_convolutions(args.cnn_kind, observation_space.shape)
        layers = [make_layer(inputs + depth * width, width, args) for depth in range(args.rnn_layers)]
        self.layers = nn.ModuleList(layers)
        self.state_sizes = [layer.state_size for layer in layers]
        self.is_box = isinstance(action_space, gym.spaces.Box)
        self.distribution: Any = Gaussian(action_space, args) if self.is_box else Categorical(action_space)
        self.actor = layer_init(nn.Linear(width, self.distribution.size), 0.01)
        self.critic = layer_init(nn.Linear(width, 1), 1.0)
        if self.seen.hides_some:  # what only the critic may see must not enter the memory, which the actor reads
            hidden = layer_init(nn.Linear(width + observation_space.shape[0], width))
            self.critic = nn.Sequential(hidden, nn.Tanh(), self.critic)

    def forward(
        self, obs: Tensor, starts: Tensor, state: Tensor, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From obs [steps, envs, ...] to the distribution's outputs, the values [steps, envs] and the next state."""
        x = self.seen(obs)
        if self.pixels:
            with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.use_bfloat16):
                x = self.convolutions(self.frame_scaler(obs.flatten(0, 1), self.use_bfloat16))
            x = x.float().unflatten(0, starts.shape)
        features: Any = None
        next_states = []
        for layer, layer_state in zip(self.layers, state.split(self.state_sizes, -1)):
            x = x if features is None else torch.cat([x, features], -1)
            features, layer_state = layer(x, starts, layer_state)
            next_states.append(layer_state)
        given = self.actor(features)
        outputs = self.distribution(given) if legal is None else self.distribution(given, legal)
        values = self.critic(torch.cat([features, obs], -1) if self.seen.hides_some else features).squeeze(-1)
        return outputs, values, torch.cat(next_states, -1)

    def act(self, obs: Tensor, starts: Tensor, state: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """For one step, obs [envs, ...]: actions drawn from the policy, its outputs and the next state."""
        outputs, _, state = self(obs[None], starts[None], state, legal)
        return self.distribution.sample(outputs[0]), outputs[0], state


# Rollout


class Position(NamedTuple):
    """Where the environments stand between two steps."""

    obs: Tensor  # [envs, ...]
    starts: Tensor  # [envs]
    state: Tensor  # [envs, state_size]  from before `obs`, and not yet cleared where an episode starts


class Rollout(NamedTuple):
    state: Tensor  # [envs, state_size]  from before the first step: every replay begins here
    obs: Tensor  # [steps + 1, envs, ...]  the last row is where the next rollout starts
    starts: Tensor  # [steps + 1, envs]
    legal: Tensor | None  # [steps, envs, choices]  if the environment has a mask
    actions: Tensor  # [steps, envs, ...]  as sampled: the ratio needs them before clipping
    outputs: Tensor  # [steps, envs, outputs]
    rewards: Tensor  # [steps, envs]  scaled
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    final_obs: dict[int, Tensor]  # step -> the true last observations of the episodes that it truncated
    idle: Tensor  # [steps, envs]  where a user's VectorEnv only reset, which is nothing to learn from


def make_normalizer(observation_space: gym.spaces.Box, args: Args) -> ObsNormalizer:
    return ObsNormalizer(observation_space.shape[:1], args.norm_obs and not is_pixels(observation_space))


def observe(obs: np.ndarray, normalizer: ObsNormalizer) -> Tensor:
    """Images stay uint8 until they reach the network."""
    return torch.from_numpy(obs) if obs.ndim == 4 else normalizer(torch.from_numpy(obs))


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: Envs, start: Position, normalizer: ObsNormalizer, reward_scaler: RewardScaler, args: Args
) -> tuple[Rollout, Position]:
    """Act for `num_steps` steps."""
    device = start.obs.device
    state = start.state
    obs = [start.obs]
    starts = [start.starts]
    final_obs = {}
    choices = []
    masks = []
    rewards = np.zeros((args.num_steps, args.num_envs))
    terminated, truncated, idle = np.zeros((3, *rewards.shape), bool)
    for t in range(args.num_steps):
        if envs.legal is not None:
            masks.append(torch.from_numpy(envs.legal).to(device))
        actions, outputs, state = agent.act(obs[t], starts[t], state, masks[t] if masks else None)
        step = envs.step(agent.distribution.to_env(actions).cpu().numpy())
        choices.append((actions, outputs))
        rewards[t] = step.reward
        terminated[t] = step.terminated
        truncated[t] = step.truncated
        idle[t] = envs.idle
        normalizer.learn(step.obs)
        obs.append(observe(step.obs, normalizer).to(device))
        starts.append(torch.from_numpy(step.terminated | step.truncated | envs.idle).to(device))
        if isinstance(envs, AtariEnvs):  # a lost life stops the return but not the memory, as in evaluation
            terminated[t] |= envs.life_lost & args.episodic_life
        if step.truncated.any():
            final_obs[t] = observe(step.final_obs[step.truncated], normalizer).to(device)
    if not args.bootstrap_truncation:
        terminated |= truncated
    if isinstance(envs, AtariEnvs) and args.clip_rewards:
        rewards = np.sign(rewards)
    elif args.norm_reward:
        rewards = reward_scaler.learn(rewards, terminated, terminated | truncated, idle)
    actions, outputs = (torch.stack(column) for column in zip(*choices))
    rollout = Rollout(
        state=start.state,
        obs=torch.stack(obs),
        starts=torch.stack(starts),
        legal=torch.stack(masks) if masks else None,
        actions=actions,
        outputs=outputs,
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        final_obs=final_obs,
        idle=torch.tensor(idle, device=device),
    )
    return rollout, Position(obs[-1], starts[-1], state)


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
def replay_values(agent: Agent, rollout: Rollout) -> tuple[Tensor, Tensor]:
    """V(s_t) and V(s_t+1), both [steps, envs], by the network as it is now."""
    state = rollout.state
    pieces = []
    final_values = {}
    # Stop after each time limit: the last observation's value needs the state from before the reset.
    for first, last in pairwise([0, *(t + 1 for t in rollout.final_obs), len(rollout.obs)]):
        _, piece, state = agent(rollout.obs[first:last], rollout.starts[first:last], state)
        pieces.append(piece)
        if (t := last - 1) in rollout.final_obs:
            cut = rollout.truncated[t]
            final_values[t] = agent(rollout.final_obs[t][None], ~cut[None, cut], state[cut])[1][0]
    values = torch.cat(pieces)
    next_values = values[1:].clone()
    for t, final in final_values.items():
        next_values[t, rollout.truncated[t]] = final
    return values[:-1], next_values


def estimate_advantages(agent: Agent, rollout: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """The advantages and the values that they rest on, both [steps, envs]."""
    values, next_values = replay_values(agent, rollout)
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages, values


def standardised(advantages: Tensor, whole_batch: Tensor) -> Tensor:
    """Not by each minibatch, where a rare large advantage would set the scale, and so shrink itself."""
    return (advantages - whole_batch.mean()) / (whole_batch.std(correction=0) + 1e-8)


# Loss


class Batch(NamedTuple):
    state: Tensor  # [1, envs, state_size]
    obs: Tensor  # [steps, envs, ...]
    starts: Tensor  # [steps, envs]
    legal: Tensor | None  # [steps, envs, choices]  so that the loss sees the distribution that acted
    real: Tensor | None  # [steps, envs]  all but the idle steps, if there are any
    actions: Tensor  # [steps, envs, ...]
    outputs: Tensor  # [steps, envs, outputs]  this and the next two are as they were in the rollout
    log_probs: Tensor  # [steps, envs]
    values: Tensor  # [steps, envs]
    advantages: Tensor  # [steps, envs]
    returns: Tensor  # [steps, envs]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    distribution = agent.distribution
    outputs, values, _ = agent(batch.obs, batch.starts, batch.state[0], batch.legal)
    if batch.real is not None:  # the memory has passed through the idle steps, but the loss leaves them out
        outputs, values = outputs[batch.real], values[batch.real]
        batch = Batch._make([*batch[:5], *[column[batch.real] for column in batch[5:]]])
    outputs = variants.held_near(outputs, batch.outputs, args)
    entropy = distribution.entropy(outputs)
    log_ratio = distribution.log_prob(batch.actions, outputs) - batch.log_probs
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
    if agent.is_box:
        loss = loss + args.bound_coef * distribution.penalty(outputs).mean()
    return loss, loss_metrics(terms.policy, terms.value, entropy, log_ratio, clip_coef)


# Update


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from the sequences of some environments. --compile turns this whole function into one graph."""
    minibatch = Batch(*[None if column is None else column.index_select(1, indices) for column in batch])  # type: ignore[arg-type]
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
    real = ~rollout.idle
    if rollout.idle.any():  # a compiled graph has fixed sizes, and cannot leave steps out
        step = gradient_step
    sequences = rollout.state[None], rollout.obs[:-1], rollout.starts[:-1], rollout.legal, None if real.all() else real
    log_probs = agent.distribution.log_prob(rollout.actions, rollout.outputs)
    advantages, first_values = estimate_advantages(agent, rollout, args)
    returns = advantages + first_values
    charts = advantage_metrics(advantages, returns)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent, rollout, args)
            returns = advantages + values
        weights = standardised(advantages, advantages[real]) if args.norm_adv else advantages
        batch = Batch(*sequences, rollout.actions, rollout.outputs, log_probs, first_values, weights, returns)
        # Shuffle the environments and never the steps, so that each sequence is replayed whole.
        minibatches = torch.randperm(args.num_envs, device=real.device).chunk(args.num_minibatches)
        history = [step(agent, optimizer, batch, indices, clip_coef, args) for indices in minibatches]
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return charts | mean_metrics(history)


def anneal(optimizer: torch.optim.Optimizer, remaining: float, args: Args) -> float:
    """Set the step size and return the clip range, for the share of the run that remains."""
    assert args.learning_rate is not None
    optimizer.param_groups[0]["lr"] = args.learning_rate * (remaining if args.anneal_lr else 1.0)
    return args.clip_coef * (remaining if args.anneal_clip else 1.0)


# Evaluation


class Policy(TrainedPolicy):
    """A trained agent as users see it: `actions, state = policy(obs, state)`, from `initial_state` in each episode."""

    def __init__(self, agent: Agent, normalizer: ObsNormalizer) -> None:
        super().__init__()
        agent.use_bfloat16 = False
        self.agent = agent
        self.normalizer = normalizer

    def initial_state(self, batch_size: int) -> Tensor:
        return torch.zeros(batch_size, sum(self.agent.state_sizes), device=self.normalizer.mean.device)

    def outputs(self, obs: Tensor, state: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The raw policy output, the value and the next state."""
        starts = torch.zeros(1, obs.shape[0], dtype=torch.bool, device=obs.device)
        outputs, values, state = self.agent(self.normalizer(obs)[None], starts, state, legal)
        return outputs[0], values[0], state

    def forward(
        self, obs: Tensor, state: Tensor, deterministic: bool = True, legal: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        distribution = self.agent.distribution
        outputs, _, state = self.outputs(obs, state, legal)
        return distribution.to_env(distribution.mode(outputs) if deterministic else distribution.sample(outputs)), state


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    args = stored_args(Args, checkpoint)
    observation_space, action_space = stored_spaces(checkpoint)
    agent = load_part(Agent(observation_space, action_space, args), checkpoint, "agent")
    normalizer = load_part(make_normalizer(observation_space, args), checkpoint, "obs_normalizer")
    return Policy(agent, normalizer).ready(checkpoint)


# Training


def settle_args(args: Args, observation_space: gym.spaces.Box, device: torch.device) -> None:
    """Fill in the flags that were left on auto, and refuse those that cannot work."""
    if args.num_envs % args.num_minibatches:
        raise UsageError(
            f"--num-minibatches {args.num_minibatches} must divide --num-envs {args.num_envs}, "
            "because a minibatch holds whole sequences. Change one of them."
        )
    pixels = is_pixels(observation_space)
    if pixels and min(observation_space.shape[1:]) < 36:
        raise UsageError(
            f"images of {observation_space.shape} are too small. Make them 36 x 36, or use ppo_structured.py."
        )
    if args.picture_interval and not pixels:
        raise UsageError(f"--picture-interval needs images, and {args.env_id} gives vectors. Leave the flag out.")
    args.learning_rate = args.learning_rate or (5e-4 if pixels else 3e-3)
    args.rnn_size = args.rnn_size or (128 if pixels else 64)
    args.qrnn_window = args.qrnn_window or (1 if pixels else 2)
    if args.bfloat16 is None:
        args.bfloat16 = pixels and has_fast_bfloat16(device)
    if args.compile is None:
        args.compile = args.rnn == "qrnn" and not pixels and repays_compiling(args)
    if is_atari(args.env_id):
        args.repeat_action_probability = stickiness(args)


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env) as args, make_envs(args) as envs:
        settle_args(args, envs.observation_space, choose_device(args))
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        step = CompiledStep(gradient_step) if args.compile else gradient_step
        normalizer = make_normalizer(envs.observation_space, args)
        offset = needless_offset if args.centre_rewards else None
        reward_scaler = RewardScaler(args.gamma, offset, envs.max_episode_steps)
        entropy_reward = variants.EntropyReward(args)
        state = {"agent": agent, "optimizer": optimizer, "obs_normalizer": normalizer, "reward_scaler": reward_scaler}
        state |= {"entropy_reward": entropy_reward}  # all of these are saved

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            first_obs = envs.reset(run.env_seeds)
            normalizer.learn(first_obs)
            position = Position(
                obs=observe(first_obs, normalizer).to(device),
                starts=torch.ones(args.num_envs, dtype=torch.bool, device=device),
                state=torch.zeros(args.num_envs, sum(agent.state_sizes), device=device),
            )
            scales_rewards = args.norm_reward and not (isinstance(envs, AtariEnvs) and args.clip_rewards)
            run.name_additions(
                mask_actions=envs.legal is not None,
                final_std=agent.is_box and args.anneal_std,
                **dict.fromkeys(["norm_reward", "centre_rewards"], scales_rewards),
                **dict.fromkeys(["rescale_actions", "bound_coef", "init_logstd", "anneal_std"], agent.is_box),
            )
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = torch.tensor(anneal(optimizer, remaining, args), device=device)  # a float would recompile
                charts = agent.distribution.narrow(remaining, args) if agent.is_box else {}
                if agent.pixels:
                    agent.frame_scaler.learn(position.obs)
                rollout, position = collect_rollout(agent, envs, position, normalizer, reward_scaler, args)
                entropy_reward.add_to(rollout, agent.distribution)
                charts |= update(agent, optimizer, rollout, step, clip_coef, args)
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
