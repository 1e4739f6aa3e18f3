import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import toy_envs  # noqa: F401
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl import ppo, ppo_atari, ppo_qrnn, ppo_replay, ppo_structured
from cleanrl import ppo_continuous_action as continuous
from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.hardware.opengl import _works

ROOT = Path(__file__).resolve().parent.parent
MAIN = ROOT / "cleanrl" / "ppo_continuous_action.py"
DATA = ROOT / "tests" / "data"
SCRIPTS = {module.__name__.split(".")[1]: module for module in (ppo, continuous, ppo_atari, ppo_qrnn)}
ALL_SCRIPTS = SCRIPTS | {"ppo_structured": ppo_structured, "ppo_replay": ppo_replay}
ENV_IDS = {ppo: "CartPole-v1", continuous: "Pendulum-v1", ppo_atari: "ALE/Pong-v5", ppo_qrnn: "PendulumNoVel-v1"}
TINY = {"num_envs": 2, "num_steps": 16, "num_minibatches": 2, "update_epochs": 2, "total_timesteps": 96}
TINY |= {"eval_episodes": 1, "eval_max_steps": 10, "num_threads": 1, "cuda": False}


def tiny_args(script=continuous, **changes):
    return script.Args(**TINY | {"env_id": ENV_IDS.get(script)} | changes)


def tiny_run(script=continuous, **changes):
    """Train for three small updates, and return the run folder."""
    return Path(script.train(tiny_args(script, **changes))["run_dir"]).absolute()


def tiny_flags(**changes):
    values = TINY | {"env_id": "Pendulum-v1"} | changes
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in values.items()]


def refusal(function, *args, **kwargs):
    with pytest.raises(UsageError) as error:
        function(*args, **kwargs)
    return str(error.value)


def environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | variables


def python(*words, env=None, status=0, **options):
    command = [sys.executable, *map(str, words)]
    options |= {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
    result = subprocess.run(command, env=env or environment(), **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def start(*words, **variables):
    command, pipes = [sys.executable, *map(str, words)], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment(**variables), text=True, start_new_session=True, **pipes)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def only_run():
    (folder,) = Path("runs").glob("*__*")
    return folder


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def checkpoint_of(folder, name="checkpoint.pt"):
    return torch.load(folder / name, weights_only=True)


def events_of(folder):
    """Read by TensorBoard's own reader, which is told not to hide doubled steps."""
    return EventAccumulator(str(folder), {"scalars": 0, "images": 0}, purge_orphaned_data=False).Reload()


def scalars(folder, tag):
    return [(event.step, event.value) for event in events_of(folder).Scalars(tag)]


def same_weights(first, second):
    one, other = checkpoint_of(first)["agent"], checkpoint_of(second)["agent"]
    return all(torch.equal(one[name], other[name]) for name in one)


def assert_one_clean_curve(folder, batch_size):
    final = summary_of(folder)["global_step"]
    assert [step for step, _ in scalars(folder, "charts/SPS")] == list(range(batch_size, final + 1, batch_size))
    events = events_of(folder)
    for tag in events.Tags()["scalars"]:
        steps = [event.step for event in events.Scalars(tag)]
        assert steps == sorted(set(steps)), tag


def need_opengl():
    if sys.platform == "linux" and not (_works("egl") or _works("osmesa")):
        pytest.skip("needs an OpenGL library: libegl1 or libosmesa6")
