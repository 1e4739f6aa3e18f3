"""The experiments behind the manual's figures. Results use seeds from 1 up; tuning uses seeds from 101 up."""

from typing import NamedTuple

from cleanrl_utils.sweep.suites import SUITES

MAIN, DISCRETE = "python cleanrl/ppo_continuous_action.py", "python cleanrl/ppo.py"
ATARI, QRNN = "python cleanrl/ppo_atari.py", "python cleanrl/ppo_qrnn.py"
CLEANRL = "--config benchmark/configs/cleanrl_continuous_action.yaml"
MIX = "--config benchmark/configs/original_mix.yaml"
EMPTY_CACHE = """sh -c 'export TMPDIR="$(mktemp -d)"; XDG_CACHE_HOME="$TMPDIR" exec "$@"' sh"""  # as on a new machine
TRIAL = f"{MAIN} --env-backend envpool --eval-episodes 0"
NO_BONUS = f"{TRIAL} --novelty-coef 0"
VARIANTS_BASE = "--learning-rate 7e-4 --critic-lr-scale 2 --init-logstd -0.5 --final-std 0.05 --no-stagger-episodes"
BATCHED_CLEANRL = f"{MAIN} {CLEANRL} --num-envs 16 --num-steps 128 --num-minibatches 8"


class Study(NamedTuple):
    env_ids: list[str]
    seeds: int
    steps: int
    arms: dict[str, str]  # label -> command


# The ablation's choices: a name, the flags that take it, and the flags that leave it.
CHOICES = [
    ("staggered episodes", "--stagger-episodes", "--no-stagger-episodes"),
    ("a critic that starts at zero", "--critic-gain 0", "--critic-gain 1"),
    ("a step size of 1.4e-3, not 7e-4", "--learning-rate 1.4e-3", "--learning-rate 7e-4"),
    ("the falling band of noise", "--anneal-std --final-std 0.05", "--no-anneal-std"),
    ("LayerNorm and SiLU, not tanh", "--layer-norm --activation silu", "--no-layer-norm --activation tanh"),
    ("γ of 0.995, not 0.99", "--gamma 0.995", "--gamma 0.99"),
    ("layers of 128, not 64", "--hidden-sizes 128 128", "--hidden-sizes 64 64"),
    ("a doubled step size for the critic", "--critic-lr-scale 2", "--critic-lr-scale 1"),
    ("the penalty beyond the bounds", "--bound-coef 0.01", "--bound-coef 0"),
    ("λ of 0.92, not 0.95", "--gae-lambda 0.92", "--gae-lambda 0.95"),
]
# Columns of a 16 x 16 Hadamard matrix: any two choices meet in each of their four combinations in four of the 16 arms.
# An arm's label has a 1 for each choice that it takes.
ABLATION = {
    "".join(map(str, taken)): " ".join(
        [f"{NO_BONUS} --init-logstd -0.5", *(c[1] if on else c[2] for c, on in zip(CHOICES, taken))]
    )
    for arm in range(16)
    for taken in [[1 - (arm & column).bit_count() % 2 for column in (1, 2, 4, 8, 7, 11, 13, 14, 15, 3)]]
}
SPARSE = [
    f"dm_control/{task}-v0"
    for task in ("finger-spin", "pendulum-swingup", "cartpole-swingup_sparse", "reacher-hard", "ball_in_cup-catch")
]
TUNING = {"ablation", "noise", "novelty", "one-away", "short-episodes", "lambda", "replay-additions", "replay-critics"}
TUNED_ON = [
    *SPARSE,
    *(f"dm_control/{t}-v0" for t in ("hopper-stand", "cartpole-swingup", "cheetah-run", "walker-walk")),
    *(f"dm_control/{t}-v0" for t in ("quadruped-walk", "swimmer-swimmer15")),
]
# Studies whose results are from without some of today's defaults, and the flags that repeat them.
# To measure one on the defaults, take it out of here and delete its files.
UNCENTRED, PENALISED = "--no-centre-rewards", "--bound-coef 0.01"
UNBRAKED = f"{UNCENTRED} --kl-limit 0 {PENALISED}"
NOT_ON_DEFAULTS = {
    **dict.fromkeys(["one-away", "short-episodes"], PENALISED),
    **dict.fromkeys(["ablation", "noise", "novelty"], f"{UNBRAKED} --no-match-gymnasium"),
    **dict.fromkeys(["unbraked", "variants", "playground"], UNBRAKED),
    **dict.fromkeys(["discrete", "no-velocity", "recall", "pixel-recall", "feed-forward-mix"], UNCENTRED),
}
OWN_STEPS: dict[tuple[str, str, str], int] = {}  # for a study, arm and task, in place of the study's steps


def seeds_of(name: str) -> range:
    first = 101 if name in TUNING else 1
    return range(first, first + STUDIES[name].seeds)


STUDIES = {
    "ablation": Study(
        ["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4"]
        + [f"dm_control/{task}-v0" for task in ("finger-spin", "reacher-hard", "cartpole-swingup")],
        1,
        300_000,
        ABLATION,
    ),
    "noise": Study(
        [*SPARSE, "Hopper-v4", "Ant-v4"],
        1,
        300_000,
        {
            "fixed": f"{NO_BONUS} --final-std 0.05 --critic-gain 1 --init-logstd -0.5",
            "by size": f"{NO_BONUS} --final-std 0.05 --critic-gain 1",
            "fixed, zero critic": f"{NO_BONUS} --final-std 0.05 --critic-gain 0 --init-logstd -0.5",
            "by size, zero critic": f"{NO_BONUS} --final-std 0.05 --critic-gain 0",
        },
    ),
    "novelty": Study([*SPARSE, "dm_control/hopper-stand-v0"], 3, 300_000, {"no bonus": NO_BONUS, "bonus": TRIAL}),
    "one-away": Study(
        ["HalfCheetah-v4", "Hopper-v4", "Ant-v4"]
        + [f"dm_control/{task}-v0" for task in ("reacher-hard", "cartpole-swingup", "cheetah-run")],
        3,
        300_000,
        {
            "defaults": TRIAL,
            "no band of noise": f"{TRIAL} --no-anneal-std",
            "a first noise of 1": f"{TRIAL} --init-logstd 0",
            "γ of 0.99": f"{TRIAL} --gamma 0.99",
            "no bound penalty": f"{TRIAL} --bound-coef 0",
            "GAE once an update": f"{TRIAL} --no-recompute-gae",
            "λ of 0.8, no bound penalty": f"{TRIAL} --bound-coef 0 --gae-lambda 0.8",
        },
    ),
    "short-episodes": Study(
        ["Pendulum-v1", "Reacher-v5", "Pusher-v5"],
        3,
        200_000,
        {"defaults": TRIAL, "γ of 0.995": f"{TRIAL} --gamma 0.995"},
    ),
    "lambda": Study(
        ["InvertedDoublePendulum-v4", "Swimmer-v4", "dm_control/finger-spin-v0", "Walker2d-v4", "Pusher-v5"]
        + ["dm_control/quadruped-walk-v0", "dm_control/swimmer-swimmer15-v0", "HumanoidStandup-v4"],
        2,
        300_000,
        {f"λ of {value}": f"{TRIAL} --bound-coef 0 --gae-lambda {value}" for value in (0.92, 0.8)},
    ),
    "unbraked": Study(SUITES["mujoco"], 5, 1_000_000, {"defaults": MAIN}),
    "pendulum": Study(["Pendulum-v1"], 3, 1_000_000, {"defaults": MAIN}),
    "inverted-pendulum": Study(["InvertedPendulum-v4"], 3, 100_000, {"defaults": MAIN}),
    "quick": Study(
        ["Pendulum-v1", "InvertedPendulum-v4"], 3, 200_000, {"defaults": MAIN, "CleanRL config": f"{MAIN} {CLEANRL}"}
    ),
    "mujoco": Study(SUITES["mujoco"], 5, 1_000_000, {"defaults": MAIN}),
    "pendulum-ablation": Study(
        ["Pendulum-v1"],
        5,
        200_000,
        {
            "neither": BATCHED_CLEANRL,
            "bootstrap": f"{BATCHED_CLEANRL} --bootstrap-truncation",
            "recompute": f"{BATCHED_CLEANRL} --recompute-gae",
            "both": f"{BATCHED_CLEANRL} --bootstrap-truncation --recompute-gae",
            "RPO": f"{BATCHED_CLEANRL} --rpo-alpha 0.5",
        },
    ),
    "dm-control": Study(SUITES["dm_control"], 1, 1_000_000, {"defaults": f"{MAIN} --env-backend envpool"}),
    "dm-suite": Study(SUITES["dm_control"], 1, 1_000_000, {"defaults": MAIN}),
    "baselines": Study(
        ["HalfCheetah-v4"],
        3,
        1_000_000,
        {
            "defaults": MAIN,
            "defaults, first run, two cores": f"{EMPTY_CACHE} {MAIN} --num-threads 2",
            "CleanRL config": f"{MAIN} {CLEANRL}",
            "paper config": f"{MAIN} --config benchmark/configs/paper_mujoco.yaml",
            "Stable-Baselines3": "python benchmark/sb3_ppo.py",
        },
    ),
    "discrete": Study(["CartPole-v1", "Acrobot-v1"], 3, 500_000, {"defaults": DISCRETE}),
    "pong": Study(["PongNoFrameskip-v4"], 1, 3_000_000, {"defaults": ATARI}),
    "atari": Study(SUITES["atari"][1:], 1, 500_000, {"defaults": ATARI}),
    "variants": Study(
        ["CartPoleContinuous-v2", "AcrobotContinuous-v1", "Pendulum-v1"],
        5,
        200_000,
        {
            label: f"{MAIN} --eval-episodes 0 {VARIANTS_BASE} {flags}"
            for label, flags in {
                "plain": "",
                "Barron": "--barron-alpha-c 1.5 1",
                "scaled clip": "--advantage-scaled-clip",
                "kl": "--constraint kl",
                "opt": "--constraint opt",
                "entropy reward": "--entropy-reward-scale 0.1",
                "mix": MIX,
            }.items()
        },
    ),
    "no-velocity": Study(
        ["CartPoleNoVel-v1", "PendulumNoVel-v1"], 3, 500_000, {"qrnn": QRNN, "none": f"{QRNN} --rnn none"}
    ),
    "recall": Study(["CueRecall-v0"], 3, 100_000, {"qrnn": f"""{QRNN} --env-kwargs '{{"delay": 32}}'"""}),
    "pixel-recall": Study(["PixelCueRecall-v0"], 3, 20_480, {"qrnn": QRNN, "none": f"{QRNN} --rnn none"}),
    "feed-forward-mix": Study(["CartPole-v1"], 3, 200_000, {"none with the mix": f"{QRNN} --rnn none {MIX}"}),
    "qrnn-pong": Study(["PongNoFrameskip-v4"], 1, 200_000, {"qrnn": QRNN}),
    "playground": Study(["CartpoleBalance"], 1, 1_000_000, {"vmap": f"{MAIN} --env-backend playground"}),
}
