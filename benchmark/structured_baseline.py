"""Baselines for ppo_structured.py: Stable-Baselines3 (MaskablePPO on a task with masks), or a random policy.

python benchmark/structured_baseline.py --env-id Taxi-v4 --method defaults

A run is logged in a form that `compare` reads, and evaluated on the episodes that ours is.
"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from cleanrl import ppo_structured as ours
from cleanrl_utils.base.errors import exit_on_error
from cleanrl_utils.base.files import file_name, write_json
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.envs.making import make_gym_env
from cleanrl_utils.policy.evaluation import DEFAULT_STEP_CAP, episode_seeds
from cleanrl_utils.store.run_folder import git_commit


@dataclass(kw_only=True)
class Args:
    """Train a baseline for ppo_structured.py."""

    env_id: str = "Taxi-v4"  # as for ppo_structured.py
    method: Literal["defaults", "equal", "random"] = "defaults"  # equal has our networks, batches and step sizes
    seed: int = 1  # seed
    total_timesteps: int = 300_000  # environment steps to train for
    eval_episodes: int = 100  # episodes in the last evaluation
    exp_name: str = "structured_baseline"  # name of the experiment
    runs_dir: str = "runs"  # folder that holds the run folders


class MaskFromInfo(gym.Wrapper):
    """MaskablePPO asks a method for the mask."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, self.info = self.env.reset(**options)
        return obs, self.info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        return obs, reward, terminated, truncated, self.info

    def action_masks(self) -> np.ndarray:
        return self.info["action_mask"].astype(bool)


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


class EqualFeatures(BaseFeaturesExtractor):
    """Our layers for each entry. Stable-Baselines3 has moved a camera's channels to the front, but not a grid's."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, 1)
        self.encoders, self._features_dim = nn.ModuleDict(), 0
        entries: Any = space.spaces if isinstance(space, gym.spaces.Dict) else {"obs": space}
        has_images = any(len(entry.shape) == 3 for entry in entries.values())
        for name, entry in entries.items():
            layers: list[nn.Module] = [nn.Flatten()]
            size = get_flattened_obs_dim(entry)
            if len(entry.shape) == 3:
                moves = [] if is_image_space(entry) else [ChannelsFirst()]
                channels, *sides = np.roll(entry.shape, len(moves)).tolist()
                convolutions, features = ours.fitted_convolutions(channels, tuple(sides), ours.Args.image_channels)
                size = ours.Args.image_features
                layers = [*moves, convolutions, nn.Flatten(), nn.Linear(features, size), nn.LayerNorm(size), nn.ReLU()]
            elif has_images and size < ours.Args.image_features:
                layers += [nn.Linear(size, ours.Args.image_features), nn.ReLU()]
                size = ours.Args.image_features
            self.encoders[name] = nn.Sequential(*layers)
            self._features_dim += size

    def forward(self, obs: Any) -> Tensor:
        entries = obs if isinstance(obs, dict) else {"obs": obs}
        return torch.cat([encoder(entries[name]) for name, encoder in self.encoders.items()], 1)


def make_env(env_id: str) -> gym.Env:
    env = make_gym_env(ours.Args(env_id=env_id))
    return MaskFromInfo(env) if "action_mask" in env.reset(seed=0)[1] else env


def make_model(args: Args) -> Any:
    """Either way its rewards are normalised, as ours are."""
    torch.set_num_threads(1)
    env, same = make_env(args.env_id), ours.Args()
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    options: dict[str, Any] = {}
    if args.method == "equal":
        networks = {"net_arch": list(same.hidden_sizes), "activation_fn": nn.SiLU}
        options = {
            "n_steps": same.num_steps,
            "batch_size": same.minibatch_size,
            "n_epochs": same.update_epochs,
            "learning_rate": lambda remaining: remaining * same.learning_rate,
            "ent_coef": same.ent_coef,
            "policy_kwargs": networks | {"features_extractor_class": EqualFeatures},
        }
    envs = make_vec_env(lambda: make_env(args.env_id), same.num_envs if options else 1, args.seed)
    algorithm = MaskablePPO if isinstance(env, MaskFromInfo) else PPO
    return algorithm(policy, VecNormalize(envs, norm_obs=False), seed=args.seed, device="cpu", **options)


def play(model: Any, env: gym.Env, seed: int | None) -> list[float]:
    """One episode's rewards, under the likeliest actions, or with no model under random ones."""
    obs, rewards, ended = env.reset(seed=seed)[0], list[float](), False
    while not ended and len(rewards) < DEFAULT_STEP_CAP:
        masks: Any = {"action_masks": env.action_masks()} if isinstance(env, MaskFromInfo) else {}
        if model is None:
            action = env.action_space.sample(*[mask.astype(np.int8) for mask in masks.values()])
        else:
            action = model.predict(obs, deterministic=True, **masks)[0][()]
        obs, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        ended = terminated or truncated
    return rewards


def train(args: Args) -> None:
    folder = Path(args.runs_dir, file_name(f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}"))
    env, model = make_env(args.env_id), None if args.method == "random" else make_model(args)
    env.action_space.seed(args.seed)
    with SummaryWriter(str(folder)) as writer:
        table = "".join(f"\n|{name}|{value}|" for name, value in (asdict(args) | {"batch_size": 2048}).items())
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|{table}")

        def log_episodes(variables: dict[str, Any], _: Any) -> bool:
            infos = variables["infos"]
            for index, info in enumerate(infos):
                if episode := info.get("episode"):
                    step = variables["self"].num_timesteps - len(infos) + index + 1
                    writer.add_scalar("charts/episodic_return", episode["r"], step)
            return True

        steps = 0
        while model is None and steps < args.total_timesteps:
            rewards = play(None, env, None if steps else args.seed)
            writer.add_scalar("charts/episodic_return", sum(rewards), steps := steps + len(rewards))
        if model is not None:
            model.learn(args.total_timesteps, log_episodes)
    score = fmean(sum(play(model, env, seed)) for seed in episode_seeds(args.seed, args.eval_episodes))
    write_json(folder / "summary.json", {"eval_return": score, "git_commit": git_commit(Path(__file__))})
    print(f"Evaluation return {score:.3g} over {args.eval_episodes} episodes. Run folder: {folder}")


if __name__ == "__main__":
    with exit_on_error():
        train(parse_flags(Args))
