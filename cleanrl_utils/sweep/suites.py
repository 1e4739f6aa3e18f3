"""The environments behind --suite."""

# The 48 tasks that have a time limit, the cheaper simulations first.
_DM_CONTROL = {
    "point_mass": "easy hard",
    "pendulum": "swingup",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "acrobot": "swingup swingup_sparse",
    "reacher": "easy hard",
    "ball_in_cup": "catch",
    "cheetah": "run",
    "finger": "spin turn_easy turn_hard",
    "hopper": "stand hop",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
    "fish": "upright swim",
    "quadruped": "walk run escape fetch",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "stacker": "stack_2 stack_4",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand run",
    "dog": "stand walk trot run fetch",
}

SUITES = {
    "classic": ["Pendulum-v1", "MountainCarContinuous-v0", "CartPoleContinuous-v1", "AcrobotContinuous-v1"],
    "mujoco": ["HalfCheetah-v4", "Walker2d-v4", "Hopper-v4", "Humanoid-v4", "InvertedPendulum-v4", "Pusher-v5"],
    "dm_control": [f"dm_control/{domain}-{task}-v0" for domain, tasks in _DM_CONTROL.items() for task in tasks.split()],
    "atari": [f"{game}NoFrameskip-v4" for game in ["Pong", "Breakout", "Qbert", "SpaceInvaders", "Seaquest"]],
}
CLASSIC_DISCRETE = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]  # "classic" for a command that runs ppo.py
