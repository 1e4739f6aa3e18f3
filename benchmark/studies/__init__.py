"""The experiments behind the manual's figures, on seeds from 1."""

from typing import NamedTuple

from studies.rows import BENCHMARK, read_rows
from studies.tasks import dm_control

from cleanrl_utils.sweep.suites import SUITES

MAIN = "python cleanrl/ppo_continuous_action.py"
DISCRETE = "python cleanrl/ppo.py"
ATARI = "python cleanrl/ppo_atari.py"
QRNN = "python cleanrl/ppo_qrnn.py"
REPLAY = "python cleanrl/ppo_replay.py"
STRUCTURED = "python cleanrl/ppo_structured.py --eval-episodes 100"  # as many as its baselines play
STRUCTURED_BASELINE = "python benchmark/structured_baseline.py"
CLEANRL = f"{MAIN} --config benchmark/configs/cleanrl_continuous_action.yaml"
BATCHED_CLEANRL = f"{CLEANRL} --num-envs 16 --num-steps 128 --num-minibatches 8"
TEN_MINUTES = "--max-seconds 600"

MUJOCO = ["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4", "Humanoid-v4"]
SAC_SCORES = {row["env_id"]: float(row["score"]) for row in read_rows(BENCHMARK / "sac_scores.csv")}  # at 1M steps


class Study(NamedTuple):
    env_ids: list[str]
    seeds: int
    steps: int
    arms: dict[str, str]  # label -> command. The first is one of our scripts.
    own_steps: dict[tuple[str, str], int] = {}  # for an arm and a task, in place of `steps`
    timed: bool = False  # its times are published, so all of its rows must come from one quiet machine


STUDIES = {
    "pendulum": Study(["Pendulum-v1"], 3, 200_000, {"defaults": MAIN}),
    "pendulum-ablation": Study(
        ["Pendulum-v1"],
        3,
        200_000,
        {"no bootstrap": BATCHED_CLEANRL, "bootstrap": f"{BATCHED_CLEANRL} --bootstrap-truncation"},
    ),
    "mujoco": Study(MUJOCO, 5, 1_000_000, {"defaults": MAIN}),
    "dm-suite": Study(SUITES["dm_control"], 1, 1_000_000, {"defaults": MAIN}),
    "baselines": Study(
        ["HalfCheetah-v4"],
        3,
        1_000_000,
        {
            "defaults": MAIN,
            "CleanRL config": CLEANRL,
            "paper config": f"{MAIN} --config benchmark/configs/paper_mujoco.yaml",
            "Stable-Baselines3": "python benchmark/sb3_ppo.py",
        },
        timed=True,
    ),
    "discrete": Study(["CartPole-v1", "Acrobot-v1"], 3, 500_000, {"defaults": DISCRETE}),
    "pong": Study(["PongNoFrameskip-v4"], 1, 3_000_000, {"defaults": ATARI}),
    "atari": Study(SUITES["atari"][1:], 1, 500_000, {"defaults": ATARI}),
    "recall": Study(["CueRecall-v0"], 3, 100_000, {"defaults": f"""{QRNN} --env-kwargs '{{"delay": 32}}'"""}),
    "no-velocity": Study(["CartPoleNoVel-v1", "PendulumNoVel-v1"], 3, 500_000, {"defaults": QRNN}),
    "structured-taxi": Study(
        ["Taxi-v4"],
        3,
        300_000,
        {"defaults": STRUCTURED, "MaskablePPO, our settings": f"{STRUCTURED_BASELINE} --method equal"},
    ),
    "structured-camera": Study(["CameraReach-v0"], 3, 60_000, {"defaults": STRUCTURED}),
    "structured-minatar": Study(
        ["benchmark/minatar_games.py:MinAtar/Breakout-v1"],
        3,
        1_000_000,
        {
            "defaults": STRUCTURED,
            "Stable-Baselines3, our settings": f"{STRUCTURED_BASELINE} --method equal",
            "random policy": f"{STRUCTURED_BASELINE} --method random",
        },
    ),
    "replay-pendulum": Study(["Pendulum-v1"], 3, 30_000, {"defaults": REPLAY}),
    "replay-mujoco": Study(MUJOCO, 3, 1_000_000, {"defaults": REPLAY}),
    "replay-dm": Study([env_id for env_id in SAC_SCORES if env_id not in MUJOCO], 1, 1_000_000, {"defaults": REPLAY}),
    "replay-race": Study(
        ["HalfCheetah-v4", *dm_control("walker-walk")],
        3,
        1_000_000,
        {
            "ppo_replay.py": f"{REPLAY} {TEN_MINUTES}",
            "main script": f"{MAIN} {TEN_MINUTES}",
            "Stable-Baselines3 SAC": f"python benchmark/sac.py {TEN_MINUTES}",
            "SBX SAC": f"python benchmark/sac.py --library sbx {TEN_MINUTES}",
        },
        # Our scripts lower their step sizes and noise over the steps that they are given: here, ten minutes' worth.
        own_steps={
            ("ppo_replay.py", "HalfCheetah-v4"): 1_150_000,
            ("ppo_replay.py", "dm_control/walker-walk-v0"): 820_000,
            ("main script", "HalfCheetah-v4"): 5_400_000,
            ("main script", "dm_control/walker-walk-v0"): 1_950_000,
        },
        timed=True,
    ),
}
BESIDE_SAC = {"replay-mujoco": "mujoco", "replay-dm": "dm-suite"}  # each with the main script's study of its tasks
BY_THE_CLOCK = {"replay-race"}  # drawn against seconds
