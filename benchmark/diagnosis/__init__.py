"""Does `diagnose` find what was broken on purpose, and nothing in healthy runs?"""

from typing import NamedTuple

MAIN, DISCRETE = "cleanrl/ppo_continuous_action.py", "cleanrl/ppo.py"
RECURRENT = "cleanrl/ppo_qrnn.py"
FAULTY = "benchmark.diagnosis.faulty"


class Case(NamedTuple):
    expected: str  # the finding's id; empty for a healthy run
    script: str
    env_id: str
    steps: int
    flags: str = ""


BROKEN = [
    Case("steps_too_large", MAIN, "Pendulum-v1", 40_000, "--learning-rate 0.05"),
    Case("steps_too_large", DISCRETE, "CartPole-v1", 30_000, "--learning-rate 0.1"),
    Case("steps_too_small", MAIN, "Pendulum-v1", 20_000, "--learning-rate 1e-6"),
    Case("no_reward", MAIN, f"{FAULTY}:Unpaid-v0", 20_000),
    Case("constant_return", DISCRETE, "MountainCar-v0", 30_000, "--max-episode-steps 80"),
    Case("no_episode_ended", MAIN, f"{FAULTY}:Endless-v0", 40_000, "--eval-episodes 0"),
    Case("unscaled_rewards", MAIN, "Pendulum-v1", 20_000, "--no-norm-reward"),
    Case("few_samples_dominate", DISCRETE, f"{FAULTY}:Gamble-v0", 30_000),
    Case("saturated_actions", MAIN, "Pendulum-v1", 30_000, "--init-logstd 6 --no-anneal-std"),
    Case("only_stays_alive", DISCRETE, f"{FAULTY}:Tempted-v0", 60_000),
    Case("critic_explains_nothing", MAIN, "Pendulum-v1", 40_000, "--vf-coef 0"),
    Case("critic_explains_nothing", DISCRETE, f"{FAULTY}:Blind-v0", 30_000),
    Case("entropy_collapsed", DISCRETE, "CartPole-v1", 30_000, "--ent-coef -1"),
    Case("entropy_never_fell", DISCRETE, "CartPole-v1", 30_000, "--ent-coef 5"),
    Case("return_fell", DISCRETE, f"{FAULTY}:WearingOut-v0", 60_000),
    Case("still_rising", MAIN, "InvertedDoublePendulum-v4", 30_000),
    Case("evaluation_below_training", DISCRETE, f"{FAULTY}:Corridor-v0", 20_000),
]
# At the defaults.
HEALTHY = [
    Case("", DISCRETE, "CartPole-v1", 60_000),
    Case("", DISCRETE, "Acrobot-v1", 100_000),
    Case("", DISCRETE, "FrozenLake-v1", 150_000),
    Case("", MAIN, "Pendulum-v1", 100_000),
    Case("", MAIN, "MountainCarContinuous-v0", 100_000),
    Case("", MAIN, "CartPoleContinuous-v1", 60_000),
    Case("", MAIN, "InvertedPendulum-v4", 100_000),
    Case("", MAIN, "InvertedDoublePendulum-v4", 500_000),
    Case("", MAIN, "Reacher-v5", 200_000),
    Case("", MAIN, "AcrobotContinuous-v1", 100_000),
    Case("", MAIN, "dm_control/cartpole-balance-v0", 150_000),
    Case("", RECURRENT, "CueRecall-v0", 40_000),
]
