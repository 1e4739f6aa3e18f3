"""The training loops that benchmark/speed.py times. Each runs for ever, and reports its steps to a Turns."""

import importlib
import json
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil

NUM_ENVS, NUM_STEPS, MINIBATCH, EPOCHS = 16, 128, 256, 10  # the "equal" settings, with 64 x 64 tanh networks
BATCH = NUM_ENVS * NUM_STEPS
RECURRENT = {"num_envs": 16, "num_steps": 64, "num_minibatches": 4, "update_epochs": 4, "rnn_size": 64, "rnn_layers": 2}
EPISODES = 10  # of an evaluation
WARM_UP_ITERATIONS = 2
PEER_DEVICE = "auto" if os.environ.get("SPEED_ON_GPU") else "cpu"


class Turns:
    """Lets the loop run for as many seconds as the parent asks, to the end of an iteration, then waits."""

    def __init__(self) -> None:
        self.reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # the libraries' own printing is no part of the conversation
        self.phases: dict[str, float] = Counter()  # type: ignore[assignment]
        self.iterations = self.steps = 0
        self.turn_started, self.turn_seconds = time.perf_counter(), 0.0

    def begin(self) -> None:
        """Call before the first rollout."""
        self.start_up = time.time() - float(sys.argv[4])
        self.turn_started = time.perf_counter()

    def tick(self, steps: int) -> None:
        """Call after each iteration."""
        self.iterations, self.steps = self.iterations + 1, self.steps + steps
        seconds = time.perf_counter() - self.turn_started
        if self.iterations < WARM_UP_ITERATIONS or seconds < self.turn_seconds:
            return
        report = {"steps": self.steps, "seconds": seconds, "start_up": self.start_up, "phases": self.phases}
        print(json.dumps(report | {"megabytes": peak_megabytes()}), file=self.reports)
        if not (line := sys.stdin.readline()):
            raise SystemExit
        self.phases.clear()
        self.steps, self.turn_seconds, self.turn_started = 0, float(line), time.perf_counter()

    def time_calls(self, owner: Any, name: str, phase: str) -> None:
        function = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.phases[phase] += time.perf_counter() - started
            return result

        setattr(owner, name, timed)


def peak_megabytes() -> float:
    """This process's peak resident memory, plus what its environment workers do not share with it."""
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    own = psutil.Process()
    return (
        peak + sum(child.memory_full_info().uss for child in own.children() if child.cmdline() == own.cmdline())
    ) / 1e6


def make_env(env_id: str, flatten: bool = True) -> Any:
    import gymnasium as gym

    import cleanrl_utils.envs.tasks  # noqa: F401

    env = gym.make(f"shimmy:{env_id}" if env_id.startswith("dm_control/") else env_id)
    return gym.wrappers.FlattenObservation(env) if flatten and env_id.startswith("dm_control/") else env


def limit(env_id: str, turns: Turns) -> None:
    """The same environments in a bare loop, with actions like those of an untrained policy."""
    import numpy as np

    envs = [make_env(env_id, flatten=False) for _ in range(NUM_ENVS)]
    space, rng = envs[0].action_space, np.random.default_rng(0)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    noise = rng.normal(0, 0.6, (NUM_STEPS, NUM_ENVS, *space.shape)).clip(-1, 1)
    actions = (space.low + (noise + 1) / 2 * (space.high - space.low)).astype(space.dtype)
    turns.begin()
    while True:
        for row in actions:
            for env, action in zip(envs, row):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        turns.tick(BATCH)


def _our_script(script: Any, env_id: str, turns: Turns, flags: dict[str, Any]) -> None:
    """The script as users run it, logging and checkpoints included."""
    from cleanrl_utils.envs.vector import Envs

    class TimedRun(script.Run):
        @property
        def iterations(self) -> range:
            turns.begin()
            return super().iterations

        def end_iteration(self, metrics: Any) -> None:
            super().end_iteration(metrics)
            turns.tick(self.args.batch_size)

    script.Run = TimedRun
    turns.time_calls(Envs, "step", "environments")
    for name in ("collect_rollout", "estimate_advantages", "update"):
        turns.time_calls(script, name, name)
    script.train(script.Args(env_id=env_id, **{"cuda": bool(os.environ.get("SPEED_ON_GPU"))} | flags))


def ours(env_id: str, turns: Turns, **flags: Any) -> None:
    from cleanrl import ppo_continuous_action

    _our_script(ppo_continuous_action, env_id, turns, {"compile": True} | flags)  # older checkouts start late


def ours_equal(env_id: str, turns: Turns, script: str = "ppo_continuous_action") -> None:
    """The peers compute GAE once for each rollout, so here we do too."""
    sizes = {"num_envs": NUM_ENVS, "num_steps": NUM_STEPS, "num_minibatches": BATCH // MINIBATCH}
    network = {"hidden_sizes": (64, 64), "activation": "tanh", "layer_norm": False}
    flags = {"compile": True, "update_epochs": EPOCHS, "recompute_gae": False, **sizes, **network}
    _our_script(importlib.import_module(f"cleanrl.{script}"), env_id, turns, flags)


def ours_discrete(env_id: str, turns: Turns) -> None:
    from cleanrl import ppo

    _our_script(ppo, env_id, turns, {})


def ours_structured(env_id: str, turns: Turns) -> None:
    from cleanrl import ppo_structured

    _our_script(ppo_structured, env_id, turns, {})


def sb3_structured(env_id: str, turns: Turns) -> None:
    """Its MultiInputPolicy, with our networks and batches."""
    import torch

    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    import structured_baseline

    model = structured_baseline.make_model(structured_baseline.Args(env_id=env_id, method="equal"))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    turns.begin()
    while True:
        model.learn(steps := model.n_steps * model.n_envs, reset_num_timesteps=False)
        turns.tick(steps)


def our_evaluation(env_id: str, turns: Turns) -> None:
    """All that `evaluate` does after its imports, for a task whose episodes last until its time limit."""
    from cleanrl import ppo_continuous_action as script
    from cleanrl_utils import evaluate

    run = script.train(script.Args(env_id=env_id, total_timesteps=BATCH, eval_episodes=0))["run_dir"]
    steps = EPISODES * make_env(env_id).spec.max_episode_steps
    turns.begin()
    while True:
        evaluate.evaluate(evaluate.Args(run_dir=run, episodes=EPISODES))
        turns.tick(steps)


def sb3_evaluation(env_id: str, turns: Turns) -> None:
    """All episodes at once, which is its fastest way. It too loads the policy and makes the environments."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    PPO("MlpPolicy", env := make_env(env_id)).save("evaluated")
    turns.begin()
    while True:
        envs = VecNormalize(make_vec_env(lambda: make_env(env_id), EPISODES), training=False)
        evaluate_policy(PPO.load("evaluated", device="cpu"), envs, EPISODES)
        turns.tick(EPISODES * env.spec.max_episode_steps)


def robot(env_id: str, turns: Turns, count: int, is_bare: bool) -> None:
    """Steps of a robot's task, or of its model without sensors in a bare `mujoco.batch` loop, under small actions."""
    import gymnasium as gym
    import mujoco.batch
    import numpy as np

    import cleanrl_utils.envs.tasks  # noqa: F401

    env: Any = gym.make_vec(env_id, count)
    env.reset(seed=0)
    actions = env.home_positions + np.random.default_rng(0).normal(0, 0.15, (32, *env.action.shape))
    model, substeps = env.simulation(0)[0], round(env.dt / env.sim.model.opt.timestep)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
    batch = mujoco.batch.Batch(model, count)
    batch.qpos[:] = env.home
    turns.begin()
    while True:
        for row in actions:
            if is_bare:
                batch.ctrl[:] = row
                batch.step(nstep=substeps)
            else:
                env.step(row)
        turns.tick(len(actions) * count)


def ours_recurrent(env_id: str, turns: Turns, **flags: Any) -> None:
    from cleanrl import ppo_qrnn

    _our_script(ppo_qrnn, env_id, turns, RECURRENT | {"total_timesteps": 10**7} | flags)


def ours_atari(env_id: str, turns: Turns, **flags: Any) -> None:
    from cleanrl import ppo_atari

    _our_script(ppo_atari, env_id, turns, flags)


def ours_replay(env_id: str, turns: Turns, **flags: Any) -> None:
    """It learns from the first rollout on, so that the warm-up covers the compiling."""
    from cleanrl import ppo_replay

    turns.time_calls(ppo_replay, "update_critic", "update")
    turns.time_calls(ppo_replay, "find_axes", "update")
    _our_script(ppo_replay, env_id, turns, {"learning_starts": 0} | flags)


def sac(env_id: str, turns: Turns, library: str) -> None:
    """A peer's SAC on its defaults, which make a gradient step for each step of one environment."""

    def after_step(*_: Any) -> bool:
        if model.num_timesteps % NUM_STEPS == 0:
            turns.tick(NUM_STEPS)
        return True

    model = importlib.import_module(library).SAC("MlpPolicy", make_env(env_id), seed=1, device=PEER_DEVICE)
    turns.begin()
    model.learn(10**9, after_step)


def _baselines(
    algorithm: Any, policy: str, env_id: str, turns: Turns, num_envs: int, envs: Any = None, **options: Any
) -> None:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class Tick(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            if self.num_timesteps:
                turns.tick(model.n_steps * num_envs)
            else:
                turns.begin()

    envs = envs or VecNormalize(make_vec_env(lambda: make_env(env_id), num_envs, seed=1))
    model = algorithm(policy, envs, seed=1, device=PEER_DEVICE, **options)
    model.learn(10**9, Tick())


def sb3(env_id: str, turns: Turns) -> None:
    from stable_baselines3 import PPO

    _baselines(PPO, "MlpPolicy", env_id, turns, 1)


def sb3_equal(env_id: str, turns: Turns, in_processes: bool = False) -> None:
    """On one thread, where its small networks are fastest."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    torch.set_num_threads(1)
    forks: Any = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if in_processes else {}
    envs = VecNormalize(make_vec_env(lambda: make_env(env_id), NUM_ENVS, seed=1, **forks))
    sizes = {"n_steps": NUM_STEPS, "batch_size": MINIBATCH, "n_epochs": EPOCHS}
    _baselines(PPO, "MlpPolicy", env_id, turns, NUM_ENVS, envs, **sizes)


def sb3_atari(env_id: str, turns: Turns) -> None:
    """With ppo_atari.py's sizes. Its CnnPolicy is the same network."""
    import ale_py  # noqa: F401
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = VecFrameStack(make_atari_env(env_id, NUM_ENVS, seed=1), 4)
    _baselines(PPO, "CnnPolicy", env_id, turns, NUM_ENVS, envs, n_steps=64, batch_size=256, n_epochs=3)


def sbx_equal(env_id: str, turns: Turns) -> None:
    from sbx import PPO

    _baselines(PPO, "MlpPolicy", env_id, turns, NUM_ENVS, n_steps=NUM_STEPS, batch_size=MINIBATCH, n_epochs=EPOCHS)


def recurrent_ppo(env_id: str, turns: Turns) -> None:
    """One LSTM stack with linear heads, as ours has. Its default, a second stack for the critic, is slower."""
    from sb3_contrib import RecurrentPPO

    network = {"lstm_hidden_size": RECURRENT["rnn_size"], "n_lstm_layers": RECURRENT["rnn_layers"], "net_arch": []}
    network |= {"shared_lstm": True, "enable_critic_lstm": False}
    envs, steps, epochs = RECURRENT["num_envs"], RECURRENT["num_steps"], RECURRENT["update_epochs"]
    sizes = {"n_steps": steps, "batch_size": envs * steps // RECURRENT["num_minibatches"], "n_epochs": epochs}
    _baselines(RecurrentPPO, "MlpLstmPolicy", env_id, turns, envs, policy_kwargs=network, **sizes)


def torchrl_equal(env_id: str, turns: Turns) -> None:
    """Over Gymnasium's vector environment, which TorchRL steps faster than a SerialEnv of its own."""
    import gymnasium as gym
    import torch
    from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import Compose, DoubleToFloat, GymWrapper, TransformedEnv, VecNormV2
    from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    class NoResetInfo(gym.Wrapper):
        def reset(self, **options: Any) -> Any:
            return self.env.reset(**options)[0], {}  # dm_control's holds a None, which TorchRL cannot read

    vector = gym.vector.SyncVectorEnv([lambda: NoResetInfo(make_env(env_id))] * NUM_ENVS, autoreset_mode="SameStep")
    normalise = VecNormV2(["observation"], reduce_batch_dims=True)
    env = TransformedEnv(GymWrapper(vector), Compose(DoubleToFloat(), normalise))
    inputs, outputs = vector.observation_space.shape[1], vector.action_space.shape[1]  # type: ignore[index]
    network = torch.nn.Sequential(MLP(inputs, outputs, num_cells=[64, 64]), AddStateIndependentNormalScale(outputs))
    head = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True)
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]), ["observation"])
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True, loss_critic_type="l2")
    gae, optimizer = GAE(gamma=0.99, lmbda=0.95, value_network=critic), torch.optim.Adam(loss.parameters(), 3e-4)
    collector = Collector(env, actor, frames_per_batch=BATCH)
    turns.begin()
    for rollout in collector:
        with torch.no_grad():
            batch = gae(rollout).reshape(-1).exclude("next", "collector")
        for _ in range(EPOCHS):
            for indices in torch.randperm(BATCH).split(MINIBATCH):
                terms = loss(batch[indices])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        turns.tick(BATCH)


def scan(_env_id: str, turns: Turns, kind: str, width: int) -> None:
    """One of the QRNN's two scans alone, over 64 steps of `width` cells. A default minibatch has 256."""
    import torch

    from cleanrl import ppo_qrnn
    from cleanrl_utils.hardware.torch_settings import keep_freed_memory

    keep_freed_memory()  # as in training
    device = "cuda" if os.environ.get("SPEED_ON_GPU") else "cpu"
    a, b = torch.rand(2, RECURRENT["num_steps"], 4, width // 4, device=device)
    turns.begin()
    while True:
        getattr(ppo_qrnn, f"scan_{kind}")(a, b, b[0])[0, 0, 0].item()
        turns.tick(a[..., 0].numel())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    contender: Callable[..., None] = globals()[sys.argv[1]]
    contender(sys.argv[2], Turns(), **json.loads(sys.argv[3]))
