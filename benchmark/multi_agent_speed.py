"""Time ppo_multi_agent.py beside Stable-Baselines3 with SuperSuit on spread, on one core.

python benchmark/multi_agent_speed.py

A step is one of a game, in which all three agents move. The contenders take turns, and a first update is not timed.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import torch

from cleanrl import ppo_multi_agent
from cleanrl_utils.base.errors import exit_on_error, import_extra
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.config.rules import PositiveInt

DEFAULTS = ppo_multi_agent.Args(env_id="mpe/simple_spread-v4")
# What Stable-Baselines3 cannot do is turned off. It gets our sizes, and its own normalisers.
EQUAL = {"critic": "own", "agent_ids": False, "layer_norm": False, "recompute_gae": False}
PEER = "Stable-Baselines3 with SuperSuit"


@dataclass(kw_only=True)
class Args:
    """Time ppo_multi_agent.py beside Stable-Baselines3 with SuperSuit."""

    rounds: PositiveInt = 5  # turns that each contender gets
    updates: PositiveInt = 4  # timed in a turn
    num_steps: PositiveInt = DEFAULTS.num_steps  # of each game in a rollout


def ours(changes: dict[str, Any], args: Args) -> float:
    times: list[float] = []
    steps = (1 + args.updates) * DEFAULTS.num_envs * args.num_steps
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        flags: dict[str, Any] = {"total_timesteps": steps, "num_steps": args.num_steps, "runs_dir": folder}
        flags |= {"env_id": DEFAULTS.env_id, "num_threads": 1, "cuda": False, "eval_episodes": 0}
        ppo_multi_agent.train(
            ppo_multi_agent.Args(**flags | changes), callback=lambda _: times.append(time.perf_counter())
        )
    return times[-1] - times[0]


def peer(args: Args) -> float:
    """As PettingZoo's tutorial joins the two: each agent of each game is one environment of a VecEnv."""
    supersuit, sb3 = import_extra("supersuit", "peers"), import_extra("stable_baselines3", "peers")
    game = import_extra("mpe2.simple_spread_v4", "multi-agent").parallel_env()
    one = supersuit.pettingzoo_env_to_vec_env_v1(game)
    envs = supersuit.concat_vec_envs_v1(one, DEFAULTS.num_envs, num_cpus=0, base_class="stable_baselines3")
    samples = envs.num_envs * args.num_steps
    model = sb3.PPO(
        "MlpPolicy",
        sb3.common.vec_env.VecNormalize(envs),
        n_steps=args.num_steps,
        batch_size=samples // DEFAULTS.num_minibatches,
        n_epochs=DEFAULTS.update_epochs,
        policy_kwargs={"net_arch": list(DEFAULTS.hidden_sizes), "activation_fn": torch.nn.SiLU},
        device="cpu",
    )
    model.learn(samples)
    began = time.perf_counter()
    model.learn(samples * args.updates, reset_num_timesteps=False)
    seconds = time.perf_counter() - began
    assert model.num_timesteps == samples * (1 + args.updates)
    envs.close()
    return seconds


def main(args: Args) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    contenders: dict[str, Callable[[Args], float]] = {PEER: peer}
    contenders |= {"ours, at equal settings": partial(ours, EQUAL), "ours, on its defaults": partial(ours, {})}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, seconds in contenders.items():
            speeds[name].append(args.updates * DEFAULTS.num_envs * args.num_steps / seconds(args))
    print("| Spread, one core | Steps a second | Times the first row |\n|---|---|---|")
    for name, own in speeds.items():
        ratios = [mine / theirs for mine, theirs in zip(own, speeds[PEER])]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" * (name != PEER)
        print(f"| {name} | {statistics.median(own):,.0f} | {ratio} |")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
