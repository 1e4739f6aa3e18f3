"""Proximal Policy Optimization for Atari games, from pixels (Schulman et al. 2017, arXiv 1707.06347).

Repeat:
    1. Act with the policy in several environments, and keep what happens: the rollout.
    2. Estimate each action's advantage A, how much better it did than the critic expected.
    3. For a few epochs, in minibatches, make actions with A > 0 likelier and the others less likely,
       but stop once an action's probability has moved by more than a small factor: the clip.
    4. In the same steps, move the critic towards the returns.

    python cleanrl/ppo_atari.py --env-id PongNoFrameskip-v4

This file adds to the paper, each under a flag:
    - a bootstrap at time limits, and advantages estimated again in every epoch
    - normalised advantages and gradients
    - frames less the mean frame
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

from cleanrl import variants  # all are off by default, and then its calls change nothing
from cleanrl_utils.script import Addition, Hardware, Inherited, Network, rules
from cleanrl_utils.script import PixelArgs, exit_on_error, parse_args, prepared
from cleanrl_utils.script import AtariEnvs, Factory, choices_of, stickiness
from cleanrl_utils.script import CompiledStep, choose_device, has_fast_bfloat16, place
from cleanrl_utils.script import Checkpoint, TrainedPolicy, load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.script import Callback, Run, Summary, advantage_metrics, loss_metrics, mean_metrics
from cleanrl_utils.script import ranks  # for torchrun's processes. With one process, its calls change nothing.


@dataclass(kw_only=True)
class Args(variants.LossFlags, PixelArgs):
    """PPO for Atari."""

    exp_name: str = Path(__file__).stem  # name of the experiment
    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari id, such as PongNoFrameskip-v4 or ALE/Pong-v5

    # The paper's
    total_timesteps: int = 10_000_000  # agent steps to train for, of 4 frames each
    num_envs: int = 16  # environments stepped side by side
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 3  # passes over each rollout
    learning_rate: rules.PositiveFloat = 5e-4  # Adam's step size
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

    # Our additions
    bootstrap_truncation: Addition[bool] = True  # at a time limit, go on with the last observation's value
    recompute_gae: Addition[bool] = True  # estimate the advantages again before every epoch
    norm_adv: Addition[rules.MinibatchSwitch] = True  # standardise the advantages of each minibatch
    max_grad_norm: Addition[rules.Limit] = 0.5  # longer gradients are scaled down to this norm
    clip_vloss: Addition[bool] = False  # also clip the change in value to --clip-coef
    target_kl: Addition[rules.PositiveFloat | None] = None  # end an update after an epoch whose KL passes this
    norm_obs: Addition[Inherited[bool]] = True  # subtract the running mean frame; without it, only scale to 0..1
    compile: Hardware[bool | None] = None  # torch.compile the update; by default off, as convolutions take the time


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


def make_env(args: Args) -> gym.Env:
    """One whole game with raw scores, for evaluation and video. It presses FIRE after a lost life."""
    return make_games(args, 1).single()


# Scales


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
    """The actor and the critic share one network, since most of the work is in seeing."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Discrete, args: Args) -> None:
        super().__init__()
        self.use_bfloat16 = bool(args.bfloat16)
        self.distribution = Categorical(action_space)
        self.frame_scaler = FrameScaler(observation_space.shape, args.norm_obs)
        self.convolutions, features = make_convolutions(args.cnn_kind, observation_space.shape)
        self.hidden = layer_init(nn.Linear(features, 512))
        self.actor = layer_init(nn.Linear(512, self.distribution.size), 0.01)  # a small gain starts the policy uniform
        self.critic = layer_init(nn.Linear(512, 1), 1.0)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:  # [batch, 4, 84, 84] -> outputs, values
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            features = self.hidden(self.convolutions(self.frame_scaler(frames, self.use_bfloat16))).relu().float()
        return self.distribution(self.actor(features)), self.critic(features).squeeze(-1)

    def act(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Actions drawn from the policy, with the outputs and the values, which the same pass gives."""
        outputs, values = self(frames)
        return self.distribution.sample(outputs), outputs, values


# Rollout


class Rollout(NamedTuple):
    obs: Tensor  # [steps + 1, envs, 4, 84, 84]  uint8; the last row is where the next rollout starts
    actions: Tensor  # [steps, envs, 1]
    outputs: Tensor  # [steps, envs, choices]
    values: Tensor  # [steps, envs]
    rewards: Tensor  # [steps, envs]
    terminated: Tensor  # [steps, envs]
    truncated: Tensor  # [steps, envs]
    final_obs: Tensor  # [time limits, 4, 84, 84]  the true last observation of each truncated game


@torch.no_grad()
def collect_rollout(agent: Agent, envs: AtariEnvs, start: Tensor, args: Args) -> Rollout:
    """Act for `num_steps` steps."""
    device = start.device
    # Stored with the channels last, as the network reads them.
    obs = start.new_empty(args.num_steps + 1, args.num_envs, *start.shape[2:], start.shape[1]).movedim(-1, 2)
    obs[0] = start
    final_obs = [start[:0]]
    choices = []
    rewards = np.zeros((args.num_steps, args.num_envs))
    terminated, truncated = np.zeros((2, *rewards.shape), bool)
    for t in range(args.num_steps):
        actions, outputs, values = agent.act(obs[t])
        step = envs.step(agent.distribution.to_env(actions).cpu().numpy())
        choices.append((actions, outputs, values))
        obs[t + 1] = torch.from_numpy(step.obs)
        rewards[t] = np.sign(step.reward) if args.clip_rewards else step.reward  # one scale for all games
        terminated[t] = step.terminated | (envs.life_lost & args.episodic_life)
        truncated[t] = step.truncated
        if step.truncated.any():
            final_obs.append(torch.from_numpy(step.final_obs[step.truncated]).to(device))
    if not args.bootstrap_truncation:
        terminated |= truncated
    actions, outputs, values = (torch.stack(column) for column in zip(*choices))
    return Rollout(
        obs=obs,
        actions=actions,
        outputs=outputs,
        values=values,
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        terminated=torch.tensor(terminated, device=device),
        truncated=torch.tensor(truncated, device=device),
        final_obs=torch.cat(final_obs),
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
def estimate_advantages(agent: Agent, rollout: Rollout, args: Args, recompute: bool) -> tuple[Tensor, Tensor]:
    """The advantages and the values that they rest on, both [batch]."""
    values = rollout.values
    if recompute:  # a minibatch at a time, to bound the memory
        pieces = rollout.obs[:-1].flatten(0, 1).tensor_split(args.num_minibatches)
        values = torch.cat([agent(piece)[1] for piece in pieces]).view_as(values)
    next_values = torch.cat([values[1:], agent(rollout.obs[-1])[1][None]])
    # After a time limit the next row holds a new episode, so the old one's future is valued from its last observation.
    if len(rollout.final_obs):
        next_values[rollout.truncated] = agent(rollout.final_obs)[1]
    advantages = compute_gae(
        rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    return advantages.flatten(), values.flatten()


# Loss


class Batch(NamedTuple):
    obs: Tensor  # [batch, 4, 84, 84]
    actions: Tensor  # [batch, 1]
    outputs: Tensor  # [batch, choices]  this and the next two are as they were in the rollout
    log_probs: Tensor  # [batch]
    values: Tensor  # [batch]
    advantages: Tensor  # [batch]
    returns: Tensor  # [batch]  the critic's targets


def ppo_loss(agent: Agent, batch: Batch, clip_coef: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """L = -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_vf (V - R)^2 / 2 - c_ent H, with r = pi(a) / pi_old(a)."""
    distribution = agent.distribution
    outputs, values = agent(batch.obs)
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
    return loss, loss_metrics(terms.policy, terms.value, entropy, log_ratio, clip_coef)


# Update


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, indices: Tensor, clip_coef: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from one minibatch. --compile turns this whole function into one graph."""
    frames = batch.obs.movedim(1, -1).index_select(0, indices).movedim(-1, 1)  # keeps the channels last
    minibatch = Batch(frames, *[column.index_select(0, indices) for column in batch[1:]])
    if args.norm_adv:  # by the minibatch: with only the signs of rewards, no advantage is far out
        joint = ranks.join(minibatch.advantages)
        minibatch = minibatch._replace(advantages=(minibatch.advantages - joint.mean()) / (joint.std() + 1e-8))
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
    advantages, values = estimate_advantages(agent, rollout, args, recompute=False)
    batch = Batch(obs, actions, outputs, log_probs, values, advantages, advantages + values)
    charts = advantage_metrics(advantages, batch.returns)

    for epoch in range(args.update_epochs):
        if epoch > 0 and args.recompute_gae:  # the critic has just improved, so its advantages have too
            advantages, values = estimate_advantages(agent, rollout, args, recompute=True)
            batch = batch._replace(advantages=advantages, returns=advantages + values)
        minibatches = torch.randperm(args.batch_size, device=obs.device).tensor_split(args.num_minibatches)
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
    """A trained agent as users see it: stacked frames of 0..255 in, actions out, in float32 on any machine."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        agent.use_bfloat16 = False

    def outputs(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The raw policy output and the value, from which the pictures are drawn."""
        return self.agent(obs)

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:  # [batch, 4, 84, 84] -> [batch]
        distribution = self.agent.distribution
        outputs, _ = self.outputs(obs)
        return distribution.to_env(distribution.mode(outputs) if deterministic else distribution.sample(outputs))


def load_policy(checkpoint: Checkpoint | str | Path) -> Policy:
    checkpoint = load_checkpoint(checkpoint)
    agent = Agent(*stored_spaces(checkpoint), stored_args(Args, checkpoint))
    return Policy(load_part(agent, checkpoint, "agent")).ready(checkpoint)


# Training


def settle_args(args: Args, device: torch.device) -> None:
    """Fill in the flags that were left on auto."""
    args.repeat_action_probability = stickiness(args)
    args.compile = bool(args.compile)
    if args.bfloat16 is None:
        args.bfloat16 = has_fast_bfloat16(device)


def train(args: Args, env: Factory | None = None, callback: Callback | None = None) -> Summary:
    """`env` makes an environment, in place of --env-id. `callback` gets each update's metrics; True ends the run."""
    with prepared(args, __file__, env, distributed=True) as args, make_games(args, args.num_envs) as envs:
        settle_args(args, choose_device(args))
        agent = Agent(envs.observation_space, envs.action_space, args)
        device = place(agent, args, envs.device)  # a GPU or several threads, if the work is large enough to gain
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        step = CompiledStep(gradient_step) if args.compile else gradient_step
        entropy_reward = variants.EntropyReward(args)
        state = {"agent": agent, "optimizer": optimizer, "entropy_reward": entropy_reward}

        with Run(args, __file__, envs, state, make_env, load_policy, callback) as run:
            obs = torch.from_numpy(envs.reset(run.env_seeds)).to(device)
            run.name_additions()
            for iteration in run.iterations:
                remaining = 1 - iteration / args.num_iterations
                clip_coef = torch.tensor(anneal(optimizer, remaining, args), device=device)  # a float would recompile
                agent.frame_scaler.learn(ranks.join(obs))
                rollout = collect_rollout(agent, envs, obs, args)
                obs = rollout.obs[-1]
                entropy_reward.add_to(rollout, agent.distribution)
                charts = update(agent, optimizer, rollout, step, clip_coef, args)
                run.end_iteration(charts)  # logs, evaluates, saves and stops
    return run.summary


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args(Args))
