"""The experiments of docs/structured.md. Importing this file adds them to STUDIES."""

from studies import STUDIES, Study

SCRIPT, BASELINE = "python cleanrl/ppo_structured.py", "python benchmark/structured_baseline.py"
OURS = f"{SCRIPT} --eval-episodes 100"  # as many as a baseline plays
EQUAL, RANDOM = f"{BASELINE} --method equal", f"{BASELINE} --method random"
BREAKOUT = ["benchmark/minatar_games.py:MinAtar/Breakout-v1"]
ON_BREAKOUT = {"defaults": OURS, "Stable-Baselines3, our settings": EQUAL, "random policy": RANDOM}

STUDIES |= {
    "structured-taxi": Study(
        ["Taxi-v4"],
        3,
        300_000,
        {"defaults": OURS, "MaskablePPO, our settings": EQUAL},
    ),
    "structured-minigrid": Study(
        ["minigrid:MiniGrid-DoorKey-5x5-v0"], 3, 100_000, {"defaults": f"{OURS} --ignore-keys mission"}
    ),
    "structured-minatar": Study(BREAKOUT, 3, 1_000_000, ON_BREAKOUT),
    "structured-racing": Study(["CarRacing-v3"], 1, 100_000, {"defaults": SCRIPT}),
    "structured-camera": Study(
        ["CameraReach-v0"],
        3,
        60_000,
        {
            "defaults": OURS,
            "camera only": f"{OURS} --ignore-keys hand",
            "vector only": f"{OURS} --ignore-keys camera",
        },
    ),
}
