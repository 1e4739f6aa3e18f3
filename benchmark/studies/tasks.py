"""The panel's tasks, and all those on which defaults were chosen."""

from typing import NamedTuple

FIRST_TUNING_SEED = 101


class Task(NamedTuple):
    steps: int
    good_score: float  # counts as 1. A return of 0 counts as 0.


def dm_control(tasks: str) -> list[str]:
    return [f"dm_control/{task}-v0" for task in tasks.split()]


# The first three need a million steps before a seed that has stalled stands out.
PANEL = {
    "Humanoid-v4": Task(1_000_000, 5000),
    "Hopper-v4": Task(1_000_000, 3500),
    "dm_control/walker-stand-v0": Task(1_000_000, 1000),
    "dm_control/quadruped-walk-v0": Task(400_000, 1000),
    "Ant-v4": Task(400_000, 3500),
    "Walker2d-v4": Task(400_000, 4500),
    "HalfCheetah-v4": Task(400_000, 6000),
    "dm_control/finger-spin-v0": Task(400_000, 1000),
    "dm_control/reacher-hard-v0": Task(400_000, 1000),
    "dm_control/pendulum-swingup-v0": Task(400_000, 1000),
}
MAIN_TUNED_ON = {
    *PANEL,
    *dm_control("ball_in_cup-catch cartpole-swingup cartpole-swingup_sparse cheetah-run hopper-stand"),
    *dm_control("swimmer-swimmer15 walker-walk"),
}
REPLAY_TUNED_ON = {
    *PANEL,
    *dm_control("acrobot-swingup cartpole-swingup_sparse cheetah-run finger-turn_hard hopper-stand"),
    *dm_control("humanoid-stand walker-run"),
}
