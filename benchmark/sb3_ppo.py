"""Stable-Baselines3's default PPO with VecNormalize, as a baseline. It logs in a form that `compare` reads."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils.tensorboard import SummaryWriter

from cleanrl_utils.base.errors import exit_on_error
from cleanrl_utils.config.flags import parse_flags


@dataclass(kw_only=True)
class Args:
    env_id: str = "HalfCheetah-v4"  # Gymnasium id
    seed: int = 1  # seed
    total_timesteps: int = 1_000_000  # environment steps to train for
    exp_name: str = "sb3_ppo"  # name of the experiment
    runs_dir: str = "runs"  # folder that holds the run folders


def train(args: Args) -> None:
    writer = SummaryWriter(f"{args.runs_dir}/{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
    table = "".join(f"\n|{name}|{value}|" for name, value in (asdict(args) | {"batch_size": 2048}).items())
    writer.add_text("hyperparameters", f"|param|value|\n|-|-|{table}")
    model = PPO("MlpPolicy", VecNormalize(make_vec_env(args.env_id, seed=args.seed)), seed=args.seed)

    def log_episode(variables: dict[str, Any], _: Any) -> bool:
        if episode := variables["infos"][0].get("episode"):
            writer.add_scalar("charts/episodic_return", episode["r"], model.num_timesteps)
        return True

    model.learn(args.total_timesteps, log_episode)
    writer.close()


if __name__ == "__main__":
    with exit_on_error():
        train(parse_flags(Args))
