"""Kill runs of each script at random moments, resume them, and check what is left.

python tests/trials/kills.py --kills 50

The runs save after every update, so that some kills land in a write. A run is killed up to four times. Each moment is
drawn evenly over the work that remains, from the first file that the process writes to the end of its evaluation.
"""

import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl_utils.base.errors import RunError, exit_on_error
from cleanrl_utils.base.files import read_json
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.store.checkpoint import load_checkpoint

SCRIPTS = {  # each with its task, and any flags of its own
    "ppo": "CartPole-v1",
    "ppo_continuous_action": "Pendulum-v1",
    "ppo_atari": "ALE/Pong-v5",
    "ppo_qrnn": "PendulumNoVel-v1",
    "ppo_structured": "Taxi-v4",
    "ppo_replay": "Pendulum-v1 --learning-starts 32 --critic-sizes 16",
}
BATCH, STEPS, EPISODES = 32, 640, 2
FLAGS = (
    f"--num-envs 2 --num-steps {BATCH // 2} --num-minibatches 2 --update-epochs 1 --total-timesteps {STEPS} "
    f"--max-episode-steps 10 --checkpoint-interval {BATCH} --eval-interval {5 * BATCH} --eval-episodes {EPISODES} "
    "--num-threads 2"
).split()


@dataclass(kw_only=True)
class Args:
    """Kill runs at random moments, resume them, and check what is left."""

    kills: int = 50  # SIGKILLs in all, shared evenly among the scripts
    seed: int = 1  # seed of the moments


def attempt(script: str, flags: list[str], runs: Path, delay: float | None) -> tuple[bool, float]:
    """Start a run and kill it `delay` seconds after its first write. Say if it was killed, and how long it wrote."""

    def stamps() -> list[int]:
        return [folder.stat().st_mtime_ns for folder in runs.glob("*__*")]

    before, command = stamps(), [sys.executable, "-m", f"cleanrl.{script}", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while stamps() == before and process.poll() is None:
            time.sleep(0.002)
        began = time.time()
        with suppress(subprocess.TimeoutExpired):
            process.wait(600 if delay is None else delay)
        process.kill()
        errors = process.communicate(timeout=60)[1]  # returns only when its workers have ended too
    killed = process.returncode == -signal.SIGKILL and delay is not None
    if process.returncode and not killed:
        raise RunError(f"{' '.join(command)} ended with status {process.returncode}:\n{errors}")
    return killed, max(stamps()) / 1e9 - began


def check_curve(folder: Path) -> None:
    """By TensorBoard's own reader, which is told not to hide doubled steps."""
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    steps = {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    checks = {
        "it is marked finished": read_json(folder / "summary.json").get("status") == "finished",
        "each update is logged": steps["losses/value_loss"] == list(range(BATCH, STEPS + 1, BATCH)),
        "each evaluation is logged": steps["eval/mean_return"] == list(range(5 * BATCH, STEPS + 1, 5 * BATCH)),
        "the final evaluation is whole": len(steps["eval/episodic_return"]) == EPISODES,
        "no step is doubled or out of order": all(each == sorted(set(each)) for each in steps.values()),
        "best.pt opens": bool(load_checkpoint(folder / "best.pt")),
        "no partial file is left": not list(folder.glob(".partial*")),
    }
    if failed := [claim for claim, holds in checks.items() if not holds]:
        raise RunError(f"in {folder.name} it is not true that {', or that '.join(failed)}.")


def one_run(script: str, moments: list[float], seconds: float, counts: Counter[str]) -> float:
    """Train to the end through kills at these shares of the remaining `seconds`. Return the last attempt's time."""
    with tempfile.TemporaryDirectory() as name:
        runs, done = Path(name), 0.0
        flags = [*FLAGS, "--env-id", *SCRIPTS[script].split(), "--runs-dir", name]
        for moment in [*moments, None]:
            killed, took = attempt(script, flags, runs, None if moment is None else moment * (1 - done) * seconds)
            (folder,) = runs.glob("*__*")
            if not killed:
                break
            counts["kills"] += 1
            counts["of them in a write"] += bool(list(folder.glob(".partial*")))
            if not (folder / "checkpoint.pt").exists():
                counts["before the first checkpoint"] += 1
                return took
            counts["resumed"] += 1
            flags, done = ["--resume", str(folder)], load_checkpoint(folder)["global_step"] / (STEPS + 3 * BATCH)
        check_curve(folder)
        counts["runs that ended with one clean curve"] += bool(done)
    return took


def main(args: Args) -> None:
    draw, total = random.Random(args.seed), Counter[str]()
    for script, share in Counter(itertools.islice(itertools.cycle(SCRIPTS), args.kills)).items():
        counts = Counter[str]()
        seconds = one_run(script, [], 0, counts)
        while left := share - counts["kills"]:
            one_run(script, [draw.random() for _ in range(min(4, left))], seconds, counts)
        print(f"{script}.py: {dict(counts)}", flush=True)
        total.update(counts)
    print(f"in all: {dict(total)}")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
