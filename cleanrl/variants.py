"""What the scripts can do besides their defaults, with its flags. All of it is off until a flag turns it on.

A variant replaces one term of a script's own, and leaves the others as the script worked them out.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.script import Variant, ranks, rules

# Flags. A script's `Args` inherits those that it has.


@dataclass(kw_only=True)
class LossFlags:
    barron_alpha_c: Variant[rules.BarronShape] = (2.0, 1.0)  # Barron's loss for values and advantages
    advantage_scaled_clip: Variant[bool] = False  # widen each sample's clip range by its |advantage|
    constraint: Variant[rules.Constraints] = ("clip",)  # what holds the policy back
    kl_target: Variant[rules.PositiveFloat] = 0.01  # where the penalty of --constraint kl starts
    kl_scale: Variant[rules.NonNegativeFloat] = 1.0  # the weight of that penalty
    opt_clip: Variant[rules.PositiveFloat] = 0.1  # how far --constraint opt lets a raw output move
    entropy_reward_scale: Variant[rules.NonNegativeFloat] = 0.0  # add the policy's entropy to the reward


@dataclass(kw_only=True)
class ContinuousFlags(LossFlags):
    critic_lr_scale: Variant[rules.PositiveFloat] = 1.0  # the critic's step size, as a multiple of --learning-rate
    critic_gain: Variant[rules.NonNegativeFloat] = 1.0  # size of the critic's last weights at the start
    bound_coef: Variant[rules.NonNegativeFloat] = 0.0  # weight of a penalty on action means outside the bounds
    rpo_alpha: Variant[rules.NonNegativeFloat] = 0.0  # half-width of uniform noise on the action mean in updates (RPO)


@dataclass(kw_only=True)
class ReplayFlags:
    actor_gradient: Variant[Literal["ppo", "sac"]] = "ppo"  # sac follows the critic's slope in the action, unclipped
    noise_memory: Variant[rules.Fraction] = 0.0  # let the noise drift, with this correlation between steps at most


# What the loss sees


def with_rpo_noise(actions: Tensor, args: ContinuousFlags) -> Tensor:
    """RPO (arXiv 2212.07536). To the log-probability, noise taken from the action is noise added to the mean."""
    return actions - args.rpo_alpha * (2 * torch.rand_like(actions) - 1) if args.rpo_alpha else actions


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


def held_near(outputs: Tensor, old_outputs: Tensor, args: LossFlags) -> Tensor:
    return KeepNear.apply(outputs, old_outputs, args.opt_clip) if "opt" in args.constraint else outputs


# The terms of the loss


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


def exact_kl(distribution: Any, old_outputs: Tensor, outputs: Tensor) -> Tensor:  # [..., outputs] -> [...]
    """KL(old || new), for the scripts' Categorical and Gaussian. A distribution of your own brings a method `kl`."""
    if hasattr(distribution, "log_softmax"):
        old_log_probs = distribution.log_softmax(old_outputs)
        return (old_log_probs.exp() * (old_log_probs - distribution.log_softmax(outputs))).sum(-1)
    if hasattr(distribution, "logstd"):
        (old_mean, old_logstd), (mean, logstd) = old_outputs.chunk(2, -1), outputs.chunk(2, -1)
        spread = (2 * old_logstd).exp() + (mean - old_mean).square()
        return (logstd - old_logstd + spread / (2 * (2 * logstd).exp()) - 0.5).sum(-1)
    return distribution.kl(old_outputs, outputs)


class Terms(NamedTuple):
    """Each sample's share of the loss."""

    policy: Tensor
    value: Tensor
    entropy: Tensor

    def replaced(
        self,
        distribution: Any,
        outputs: Tensor,
        ratio: Tensor,
        values: Tensor,
        batch: Any,
        clip_coef: Tensor,
        args: Any,
    ) -> "Terms":
        """The terms, with another in place of each that a variant changes."""
        policy, value, entropy = self
        alpha, c = args.barron_alpha_c
        is_robust = (alpha, c) != (2, 1)
        advantages = barron_slope(batch.advantages, alpha, c) if is_robust else batch.advantages
        radius = clip_coef * advantages.abs() if args.advantage_scaled_clip else clip_coef
        if "clip" not in args.constraint:
            policy = -ratio * advantages
        elif is_robust or args.advantage_scaled_clip:
            policy = -torch.min(ratio * advantages, ratio.clamp(1 - radius, 1 + radius) * advantages)
        if is_robust or (args.advantage_scaled_clip and args.clip_vloss):
            value = barron_loss(values - batch.returns, alpha, c)
            if args.clip_vloss:
                clipped_values = batch.values + (values - batch.values).clamp(-radius, radius)
                value = torch.max(value, barron_loss(clipped_values - batch.returns, alpha, c))
        if "kl" in args.constraint:  # past the target, a sample keeps only a penalty that pulls it back
            kl = exact_kl(distribution, batch.outputs, outputs)
            within = kl <= args.kl_target
            policy = torch.where(within, policy, args.kl_scale * (kl - args.kl_target).square() / args.kl_target)
            entropy = entropy * within
        return Terms(policy, value, entropy)


# Rewards


class EntropyReward(nn.Module):
    """The policy's entropy in the units of the reward: times the root mean square of all rewards so far."""

    def __init__(self, args: LossFlags) -> None:
        super().__init__()
        self.scale = args.entropy_reward_scale
        self.sum_of_squares = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.count = nn.Buffer(torch.tensor(0))

    def add_to(self, rollout: Any, distribution: Any) -> None:
        if self.scale:
            rewards = ranks.join(rollout.rewards, axis=1).cpu().double()
            self.sum_of_squares.add_(rewards.square().sum())
            self.count.add_(rewards.numel())
            unit = math.sqrt(self.sum_of_squares / self.count)
            rollout.rewards.add_(self.scale * unit * distribution.entropy(rollout.outputs))


# Other convolutions, for --cnn-kind

CONVOLUTIONS = {  # channels, kernel, stride, padding, groups
    "large": [(32, 4, 2, 0, 1), (64, 4, 2, 0, 1), (128, 4, 2, 1, 1), (256, 4, 2, 1, 1)],
    "grouped": [(128, 4, 2, 0, 1), (256, 4, 2, 0, 8), (512, 4, 2, 1, 16), (1024, 4, 2, 1, 32), (256, 3, 1, 1, 8)],
}


class ShuffleChannels(nn.Module):
    """A fixed random order of channels, saved with the weights, which lets grouped convolutions mix."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.order = nn.Buffer(torch.randperm(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.order]


# Other cores, for --rnn. They are called as ppo_qrnn.py's QRNNLayer is.


class TorchRNNLayer(nn.Module):
    """An LSTM or a GRU. Their gates read h, so they go step by step, and have to stop wherever an episode starts."""

    def __init__(self, inputs: int, width: int, kind: str) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, width) if kind == "lstm" else nn.GRU(inputs, width)
        self.state_size = 2 * width if kind == "lstm" else width

    def forward(self, x: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        cuts = [] if len(x) == 1 else (starts[1:].any(1).nonzero().flatten() + 1).tolist()
        firsts = [0, *cuts]
        pieces = x.split([last - first for first, last in zip(firsts, [*cuts, len(x)])])  # one backward step for all
        outputs = []
        for first, piece in zip(firsts, pieces):
            state = state.masked_fill(starts[first, :, None], 0.0)
            if isinstance(self.rnn, nn.LSTM):
                output, pair = self.rnn(piece, [half.contiguous() for half in state[None].chunk(2, -1)])
                state = torch.cat(pair, -1)[0]
            else:
                output, _ = self.rnn(piece, state[None])
                state = output[-1]
            outputs.append(output)
        return torch.cat(outputs), state


class FeedForwardLayer(nn.Module):
    """No memory, for comparison."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self.state_size = 0

    def forward(self, x: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear(x).tanh(), state


# For ppo_replay.py


class DriftingNoise:
    """With --noise-memory, lets a rollout's standard normal noise drift from step to step.

    Fresh noise cancels out before a slow body has moved. A quick one answers to each step's own.
    """

    def __init__(self, args: ReplayFlags) -> None:
        self.limit = args.noise_memory
        self.memory = 0.0

    def __call__(self, noise: Tensor) -> Tensor:  # [steps, envs, action_size]
        """x_t = rho x_t-1 + sqrt(1 - rho^2) xi_t, which at any one step is the standard normal that is expected."""
        steps, envs, _ = noise.shape
        rho = self.memory * (torch.arange(envs)[:, None] + 0.5) / envs  # each environment has its own
        for t in range(1, steps if self.memory else 0):
            noise[t] = rho * noise[t - 1] + (1 - rho**2).sqrt() * noise[t]
        return noise

    def learn(self, rollout: Any, remaining: float) -> dict[str, float]:
        """c^4, so that noise lasts a quarter as long as a state. c is the median entry's correlation with its next."""
        if not self.limit:
            return {}
        now = rollout.obs[~rollout.idle].astype(np.float64)
        then = rollout.next_obs[~rollout.idle].astype(np.float64)
        change = np.square(then - now).mean(0)
        spread = now.var(0) + then.var(0)
        moves = (change > 0) & (spread > 0)
        correlation = np.median(1 - change[moves] / spread[moves]) if moves.any() else 0.0
        self.memory = remaining * min(max(0.0, float(correlation)) ** 4, self.limit)
        return {"charts/noise_memory": self.memory}


def sac_loss(critic: nn.Module, batch: Any, actions: Tensor) -> Tensor:
    """L = -Q(s, a), differentiated through the action (Haarnoja et al. 2018).

    It takes one action in each state, as SAC does, and is in the advantages' unit, so that only the gradient differs.
    """
    frozen = {name: weights.detach() for name, weights in critic.named_parameters()}
    values = torch.func.functional_call(critic, frozen, (batch.obs, actions), {"exact": True})
    return -(values / batch.unit).mean()
