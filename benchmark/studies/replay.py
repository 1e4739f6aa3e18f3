"""The experiments of docs/replay.md. Importing this file adds them to STUDIES."""

from studies import MAIN, NOT_ON_DEFAULTS, OWN_STEPS, STUDIES, Study

REPLAY, SAC = "python cleanrl/ppo_replay.py", "python benchmark/sac.py"
GYMNASIUM = ["HalfCheetah-v4", "Walker2d-v4", "Hopper-v4", "Ant-v4", "Humanoid-v4"]
TEN_MINUTES, DRIFTING = "--max-seconds 600", "--noise-memory 0.9"


def dm_control(tasks: str) -> list[str]:
    return [f"dm_control/{task}-v0" for task in tasks.split()]


# Together these are the 27 tasks for which denisyarats/pytorch_sac publishes scores. Tune only on the first eight.
FOR_TUNING = dm_control(
    "walker-run quadruped-walk cheetah-run finger-turn_hard hopper-stand cartpole-swingup_sparse acrobot-swingup "
    "humanoid-stand"
)
HELD_OUT = dm_control(
    "ball_in_cup-catch cartpole-balance cartpole-balance_sparse cartpole-swingup finger-spin finger-turn_easy "
    "fish-swim fish-upright hopper-hop humanoid-run humanoid-walk pendulum-swingup quadruped-run reacher-easy "
    "reacher-hard swimmer-swimmer15 swimmer-swimmer6 walker-stand walker-walk"
)
# Studies that are set beside SAC's published scores, each with the main script's study of the same tasks.
BESIDE_SAC = {"replay-mujoco": "mujoco", "replay-dm-tuning": "dm-suite", "replay-dm-held-out": "dm-suite"}
BY_THE_CLOCK = {"replay-race"}  # drawn against seconds
NOISES = {"drifting noise": f"{REPLAY} {DRIFTING}", "fresh noise": REPLAY}
ADDITIONS = NOISES | {"drifting noise, plain Adam": f"{REPLAY} {DRIFTING} --no-principal-axes"}
CRITICS = {"defaults": REPLAY, "one critic": f"{REPLAY} --num-critics 1"}
NOT_ON_DEFAULTS["replay-critics"] = DRIFTING

STUDIES |= {
    "replay-pendulum": Study(["Pendulum-v1"], 3, 30_000, {"defaults": REPLAY}),
    "replay-additions": Study(
        [
            "MountainCarContinuous-v0",
            "InvertedDoublePendulum-v4",
            "Pusher-v5",
            *dm_control("point_mass-easy hopper-stand cartpole-swingup_sparse"),
        ],
        3,
        50_000,
        ADDITIONS,
    ),
    "replay-additions-held-out": Study(
        dm_control("walker-walk quadruped-run finger-spin reacher-hard pendulum-swingup"), 3, 150_000, ADDITIONS
    ),
    "replay-noise": Study(
        dm_control(
            "swimmer-swimmer6 swimmer-swimmer15 quadruped-run hopper-hop finger-turn_easy fish-swim pendulum-swingup "
            "humanoid-run"
        ),
        2,
        1_000_000,
        NOISES,
    ),
    "replay-critics": Study(["InvertedDoublePendulum-v4", "InvertedPendulum-v4", "Humanoid-v4"], 3, 50_000, CRITICS),
    "replay-critics-held-out": Study(["BipedalWalker-v3", "LunarLanderContinuous-v3"], 3, 200_000, CRITICS),
    "replay-mujoco": Study(GYMNASIUM, 3, 1_000_000, {"defaults": REPLAY}),
    "replay-dm-tuning": Study(FOR_TUNING, 1, 1_000_000, {"defaults": REPLAY}),
    "replay-dm-held-out": Study(HELD_OUT, 1, 1_000_000, {"defaults": REPLAY}),
    "replay-gradient": Study(
        ["HalfCheetah-v4", *dm_control("walker-run")],
        3,
        200_000,
        {"PPO's update": REPLAY, "SAC's gradient": f"{REPLAY} --actor-gradient sac"},
    ),
    "replay-race": Study(
        ["HalfCheetah-v4", *dm_control("walker-walk")],
        3,
        1_000_000,
        {
            "ppo_replay.py": f"{REPLAY} {TEN_MINUTES}",
            "main script": f"{MAIN} {TEN_MINUTES}",
            "Stable-Baselines3 SAC": f"{SAC} {TEN_MINUTES}",
            "SBX SAC": f"{SAC} --library sbx {TEN_MINUTES}",
        },
    ),
}
OWN_STEPS |= {
    ("replay-additions", label, env_id): 200_000
    for label in ADDITIONS
    for env_id in dm_control("hopper-stand cartpole-swingup_sparse")
}
OWN_STEPS |= {("replay-critics", label, "Humanoid-v4"): 250_000 for label in CRITICS}
# Our scripts lower their step sizes and noise over the steps that they are given, so each gets ten minutes' worth.
OWN_STEPS |= {
    ("replay-race", "ppo_replay.py", "HalfCheetah-v4"): 1_150_000,
    ("replay-race", "ppo_replay.py", "dm_control/walker-walk-v0"): 820_000,
    ("replay-race", "main script", "HalfCheetah-v4"): 5_400_000,
    ("replay-race", "main script", "dm_control/walker-walk-v0"): 1_950_000,
}
