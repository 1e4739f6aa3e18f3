"""Time each command from its launch to its exit, and after it what a user would run in its place."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from studies.rows import BENCHMARK, Row

from cleanrl_utils.base.errors import RunError
from cleanrl_utils.results.tables import Table

SMALL, LARGE = "MountainCarContinuous-v0", "HumanoidStandup-v5"  # an untrained policy plays whole episodes of both
TINY = "--num-envs 2 --num-steps 16 --num-minibatches 2 --update-epochs 2 --total-timesteps 32"
SB3, BARE, TENSORBOARD = "Stable-Baselines3", "a bare loop", "TensorBoard's reader"
VIDEO_STEPS = 40
SCRIPTS = {
    "ppo_minimal": "Acrobot-v1",
    "ppo": "Acrobot-v1",
    "ppo_qrnn": "Acrobot-v1",
    "ppo_structured": "Acrobot-v1",
    "ppo_replay": SMALL,
    "ppo_atari": "ALE/Seaquest-v5",
}


class Pair(NamedTuple):
    what: str
    given: str
    ours: list[str]
    peer: str
    theirs: list[str]


def _script(name: str, flags: str) -> list[str]:
    return [sys.executable, str(BENCHMARK.parent / f"cleanrl/{name}.py"), *flags.split()]


def _command(name: str, *words: object) -> list[str]:
    return [sys.executable, "-m", f"cleanrl_utils.{name}", *map(str, words)]


def _chore(*words: object) -> list[str]:
    return [sys.executable, str(BENCHMARK / "timing/chores.py"), *map(str, words)]


def _on_a_policy(env_id: str) -> Iterator[Pair]:
    first = _script("ppo_continuous_action", f"--env-id {env_id} {TINY} --eval-episodes 0 --runs-dir {env_id}")
    yield Pair("start and one update", env_id, first, SB3, _chore("start", env_id))
    (run,) = Path(env_id).glob("*__*")
    again = _script("ppo_continuous_action", f"--resume {run} --total-timesteps 64")
    yield Pair("resume", env_id, again, SB3, _chore("resume", env_id))
    yield Pair("evaluate", env_id, _command("evaluate", run), SB3, _chore("evaluate", env_id))
    film = _command("render", run, "--max-steps", VIDEO_STEPS, "--overwrite")
    yield Pair(f"video of {VIDEO_STEPS} steps", env_id, film, SB3, _chore("video", env_id, VIDEO_STEPS))
    yield Pair("export", env_id, _command("export", run, "--overwrite"), SB3, _chore("export", env_id))
    yield Pair("10,000 calls of act", env_id, _chore("our_act", env_id, run), SB3, _chore("act", env_id))


def _on_runs() -> Iterator[Pair]:
    flags = "--env-id Acrobot-v1 --max-episode-steps 20 --total-timesteps 20480 --eval-episodes 1 --runs-dir one"
    measure(_script("ppo", flags))
    (run,) = Path("one").glob("*__*")
    yield Pair("diagnose", "one run", _command("diagnose", run), TENSORBOARD, _chore("read_curves", run))
    for count in (3, 100):
        folder, given = Path(f"runs-{count}"), f"{count} runs"
        for seed in range(1, 1 + count):
            config = Path(shutil.copytree(run, folder / f"Acrobot-v1__ppo__{seed}__0"), "config.json")
            config.write_text(config.read_text().replace('"seed": 1,', f'"seed": {seed},'))
        yield Pair(
            "compare", given, _command("compare", "--runs-dir", folder), TENSORBOARD, _chore("read_curves", folder)
        )
        yield Pair("runs", given, _command("runs", folder), BARE, _chore("read_summaries", folder))


def _on_jobs(count: int) -> Iterator[Pair]:
    flags = f"{TINY} --eval-episodes 1 --eval-max-steps 5"
    job, given = _script("ppo", flags), f"{count} tiny run{'s' * (count > 1)}"
    loop, task = _chore("repeat", count, *job, "--env-id", "Acrobot-v1"), ["--env-ids", "Acrobot-v1"]
    command = shlex.join([*job, "--runs-dir", f"jobs-{count}"])
    launch = _command("benchmark", *task, "--num-seeds", count, "--workers", 1, "--command", command)
    yield Pair("launcher", given, launch, BARE, loop)
    study = ["--num-trials", count, "--num-seeds", 1, "--final-seeds", 0, "--space", "gamma=0.9:0.99"]
    study += ["--study-name", f"study-{count}", "--", *flags.split()]
    yield Pair("tuner", given, _command("tuner", "--script", job[1], *task, *study), BARE, loop)


def pairs() -> Iterator[Pair]:
    """Each must be run before the next is asked for, in a folder that it may fill."""
    for env_id in (SMALL, LARGE):
        yield from _on_a_policy(env_id)
    for name, env_id in SCRIPTS.items():
        flags = f"--env-id {env_id} {TINY}" + " --eval-episodes 0" * (name != "ppo_minimal")
        yield Pair(f"start of {name}.py", env_id, _script(name, flags), SB3, _chore("start", env_id))
    game = _script("ppo_multi_agent", f"{TINY} --eval-episodes 0")
    yield Pair("start of ppo_multi_agent.py", "spread", game, SB3, _chore("start_game", "mpe2.simple_spread_v4"))
    yield from _on_runs()
    for count in (1, 4):
        yield from _on_jobs(count)


def measure(command: list[str]) -> tuple[float, float]:
    """Its seconds, and the peak megabytes of its largest process."""
    with Path("output").open("w+") as output:
        began, variables = time.perf_counter(), os.environ | {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "offscreen"}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode, text = time.perf_counter() - began, status, Path("output").read_text()
    if status:
        raise RunError(f"{shlex.join(command)} failed:\n{text[-3000:]}")
    return float(text.split()[-1]) if {"act", "our_act"} & set(command) else seconds, usage.ru_maxrss * 1024 / 1e6


def rows() -> Iterator[Row]:
    known: dict[tuple[str, ...], tuple[float, float]] = {}
    for pair in pairs():
        seconds, megabytes = measure(pair.ours)
        if (key := tuple(pair.theirs)) not in known:
            known[key] = measure(pair.theirs)
        yield {
            "what": pair.what,
            "input": pair.given,
            "seconds": f"{seconds:.2f}",
            "megabytes": f"{megabytes:.0f}",
            "peer": pair.peer,
            "peer_seconds": f"{known[key][0]:.2f}",
            "peer_megabytes": f"{known[key][1]:.0f}",
        }


def table(measured: list[Row]) -> Table:
    cells = [
        [
            row["what"],
            row["input"],
            row["peer"],
            f"{float(row['seconds']):.1f} / {float(row['peer_seconds']):.1f}",
            f"{row['megabytes']} / {row['peer_megabytes']}",
        ]
        for row in measured
    ]
    return Table("commands", ["what", "input", "beside", "seconds, ours / theirs", "peak MB, ours / theirs"], cells)
