"""On a real disk that is too small, a run keeps its weights and says what it could not keep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_one_clean_curve, checkpoint_of, continuous, environment, summary_of

from cleanrl import ppo_replay

TWO_RUNS = """
import json, shutil
from contextlib import suppress
from pathlib import Path
from helpers import continuous, tiny_args
from cleanrl import ppo_replay
from cleanrl_utils.base.errors import RunError

def fill_the_disk(metrics):
    if metrics["global_step"] == 64:
        with suppress(OSError):
            Path("disk/filler").write_bytes(bytes(2 << 20))

wide = {"env_id": "own_task.py:Wide", "num_steps": 256, "total_timesteps": 1536, "learning_starts": 1024}
small = {"hidden_sizes": (4,), "critic_sizes": (4,), "critic_interval": 256, "principal_axes": False}
ppo_replay.train(tiny_args(ppo_replay, **wide, **small, checkpoint_interval=512, runs_dir="disk/replay"))
shutil.move("disk/replay", "replay")
try:
    continuous.train(tiny_args(total_timesteps=3200, runs_dir="disk/main"), callback=fill_the_disk)
except RunError as error:
    print(json.dumps(str(error)))
shutil.move("disk/main", "main")
"""
WIDE = """
import gymnasium as gym, numpy as np

class Wide(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (400,)), gym.spaces.Box(-1, 1, (1,))
    def reset(self, *, seed=None, options=None):
        return np.zeros(400, np.float32), {}
    def step(self, action):
        return np.zeros(400, np.float32), 1.0, False, False, {}
"""


def test_a_full_disk_keeps_the_weights(capsys):
    Path("disk").mkdir()
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs root to mount a small disk")
    Path("own_task.py").write_text(WIDE)
    result = subprocess.run([*mount, sys.executable, "-c", TWO_RUNS], env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    (folder,) = Path("replay").iterdir()
    assert result.stderr.count("The replay buffer is not saved any more (No space left") == 1
    assert (summary_of(folder)["status"], checkpoint_of(folder)["global_step"]) == ("finished", 1536)
    ppo_replay.train(ppo_replay.Args(resume=str(folder), env_id="own_task.py:Wide", total_timesteps=2048))
    assert "with an empty replay buffer" in capsys.readouterr().err

    (folder,) = Path("main").iterdir()
    step = checkpoint_of(folder)["global_step"]
    assert (summary_of(folder)["status"], summary_of(folder)["global_step"]) == ("failed", step) and step >= 64
    assert "Free some space" in json.loads(result.stdout.splitlines()[-1]) and f"at step {step}" in result.stderr
    assert continuous.train(continuous.Args(resume=str(folder), total_timesteps=step + 32))["status"] == "finished"
    assert_one_clean_curve(folder, 32)
