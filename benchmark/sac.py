"""Stable-Baselines3's or SBX's default SAC, as a baseline. It leaves a run folder that `compare` reads."""

import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from timing.contenders import make_env
from torch.utils.tensorboard import SummaryWriter

from cleanrl_utils.base.errors import exit_on_error, import_extra
from cleanrl_utils.base.files import write_json
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.config.rules import PositiveInt
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.policy.evaluation import evaluate_policy
from cleanrl_utils.store.run_folder import create_folder


@dataclass(kw_only=True)
class Args:
    """Train a peer's SAC with its defaults."""

    library: Literal["stable_baselines3", "sbx"] = "stable_baselines3"  # whose SAC
    env_id: str = "HalfCheetah-v4"  # Gymnasium id
    seed: int = 1  # seed
    total_timesteps: int = 1_000_000  # environment steps to train for
    max_seconds: float | None = None  # finish after this much training time
    eval_episodes: PositiveInt = 10  # episodes in the final evaluation, from the same starts as our scripts'
    exp_name: str = "sac"  # name of the experiment
    runs_dir: str = "runs"  # folder that holds the run folders


def train(args: Args) -> None:
    model = import_extra(args.library, "peers").SAC("MlpPolicy", make_env(args.env_id), seed=args.seed, device="cpu")
    folder = create_folder(
        ScriptArgs(env_id=args.env_id, exp_name=args.exp_name, seed=args.seed, runs_dir=args.runs_dir)
    )
    write_json(folder / "config.json", asdict(args))
    began = time.monotonic()

    def after_step(variables: dict[str, Any], _: Any) -> bool:
        if episode := variables["infos"][0].get("episode"):
            writer.add_scalar("charts/episodic_return", episode["r"], model.num_timesteps)
        return time.monotonic() - began < (args.max_seconds or math.inf)

    def policy(obs: torch.Tensor, deterministic: bool) -> torch.Tensor:
        return torch.tensor(model.predict(obs.numpy(), deterministic=deterministic)[0])

    with closing(SummaryWriter(folder)) as writer:
        model.learn(args.total_timesteps, after_step)
    steps, seconds = model.num_timesteps, time.monotonic() - began
    summary = {"status": "finished", "global_step": steps, "wall_seconds": seconds, "sps": steps / seconds}
    summary["stop_reason"] = "total_timesteps" if steps >= args.total_timesteps else "max_seconds"
    evaluation = evaluate_policy(policy, make_env(args.env_id), args.eval_episodes, args.seed)
    write_json(folder / "summary.json", summary | {"eval_return": evaluation.mean})
    print(f"Finished {steps:,} steps at {steps / seconds:,.0f} steps/s, in {folder}\nEvaluation return {evaluation}")


if __name__ == "__main__":
    with exit_on_error():
        train(parse_flags(Args))
