"""What a user would write, with a peer or with nothing, in place of each of our commands.

python benchmark/timing/chores.py NAME ARGUMENT...

One that prints a number last has timed itself, and that number stands for its seconds.
"""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

CALLS = 10_000


def _task(env_id: str, **options: Any) -> Any:
    import gymnasium as gym

    if env_id.startswith("ALE/"):
        import ale_py  # noqa: F401
    return gym.make(env_id, **options)


def _loaded(env_id: str, env: Any = None) -> Any:
    from stable_baselines3 import PPO

    return PPO.load(f"{env_id}.zip", env, device="cpu")


def start(env_id: str) -> None:
    from stable_baselines3 import PPO

    policy = "CnnPolicy" if env_id.startswith("ALE/") else "MlpPolicy"
    model = PPO(policy, _task(env_id), n_steps=32, batch_size=16, n_epochs=2, tensorboard_log="logs", device="cpu")
    model.learn(32).save(f"{env_id}.zip")


def start_game(module: str) -> None:
    import importlib

    import supersuit
    from stable_baselines3 import PPO

    game = supersuit.pettingzoo_env_to_vec_env_v1(importlib.import_module(module).parallel_env())
    envs = supersuit.concat_vec_envs_v1(game, 2, num_cpus=0, base_class="stable_baselines3")
    PPO("MlpPolicy", envs, n_steps=16, batch_size=48, n_epochs=2, tensorboard_log="logs").learn(32).save("game.zip")


def resume(env_id: str) -> None:
    _loaded(env_id, _task(env_id)).learn(32, reset_num_timesteps=False).save("resumed.zip")


def evaluate(env_id: str) -> None:
    """Ten episodes at once, which is its fastest way."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    evaluate_policy(_loaded(env_id), make_vec_env(env_id, 10), 10)


def video(env_id: str, steps: str) -> None:
    import gymnasium as gym

    model, env = _loaded(env_id), _task(env_id, render_mode="rgb_array")
    with gym.wrappers.RecordVideo(env, "videos") as env:
        obs, _ = env.reset(seed=0)
        for _ in range(int(steps)):
            obs, *_ = env.step(model.predict(obs, deterministic=True)[0])


def export(env_id: str) -> None:
    """The actor alone, and unchecked."""
    import torch

    policy = _loaded(env_id).policy
    actor = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net).eval()
    torch.onnx.export(actor, (torch.zeros(2, *policy.observation_space.shape),), "peer.onnx", verbose=False)


def _time_calls(act: Callable[[Any], Any], env_id: str) -> None:
    obs, began = _task(env_id).reset(seed=0)[0], time.perf_counter()
    for _ in range(CALLS):
        act(obs)
    print(time.perf_counter() - began)


def act(env_id: str) -> None:
    model = _loaded(env_id)
    _time_calls(lambda obs: model.predict(obs, deterministic=True), env_id)


def our_act(env_id: str, run: str) -> None:
    from cleanrl.ppo_continuous_action import load_policy

    _time_calls(load_policy(run).act, env_id)


def read_curves(folder: str) -> None:
    """With TensorBoard's own reader, and no table or picture."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for run in {path.parent for path in Path(folder).rglob("events.out.*")}:
        EventAccumulator(str(run), {"scalars": 0}).Reload().Scalars("charts/episodic_return")


def read_summaries(folder: str) -> None:
    for path in Path(folder).glob("*/*.json"):
        json.loads(path.read_text())


def repeat(count: str, *command: str) -> None:
    for seed in range(int(count)):
        subprocess.run([*command, "--seed", str(seed)], check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](*sys.argv[2:])
