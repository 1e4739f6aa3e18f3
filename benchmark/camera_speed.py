"""Time ppo_structured.py against Stable-Baselines3's MultiInputPolicy, with equal networks and batches.

python benchmark/camera_speed.py

Each has a process and one thread. They take turns, an update at a time, and the clock is the process's processor time,
so that other work on the machine slows both alike.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from cleanrl_utils.base.errors import exit_on_error
from cleanrl_utils.base.files import write_json
from cleanrl_utils.config.flags import parse_flags


@dataclass(kw_only=True)
class Args:
    """Time ppo_structured.py against Stable-Baselines3."""

    env_id: str = "CameraReach-v0"  # a task with a Dict observation
    updates: int = 10  # timed updates of each, with their rollouts, after one that is not timed
    out: str | None = None  # a JSON file for the figures


def train_ours(args: Args, after_update: Callable[[int], None]) -> None:
    from cleanrl import ppo_structured

    with tempfile.TemporaryDirectory() as folder:
        flags = ppo_structured.Args(env_id=args.env_id, num_threads=1, cuda=False, eval_episodes=0, runs_dir=folder)
        flags.total_timesteps = (args.updates + 1) * flags.batch_size
        ppo_structured.train(flags, callback=lambda _: after_update(flags.batch_size))


def train_theirs(args: Args, after_update: Callable[[int], None]) -> None:
    import structured_baseline

    model = structured_baseline.make_model(structured_baseline.Args(env_id=args.env_id, method="equal"))
    for _ in range(args.updates + 1):
        model.learn(steps := model.n_steps * model.n_envs, reset_num_timesteps=False)
        after_update(steps)


def work(train: Callable[..., None], args: Args, pipe: Any) -> None:
    """After each update, report its steps per second and the peak memory so far, and wait for the next turn."""
    began = time.process_time()

    def after_update(steps: int) -> None:
        nonlocal began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((steps / (time.process_time() - began), peak))
        pipe.recv()
        began = time.process_time()

    train(args, after_update)


def measure(args: Args) -> dict[str, Any]:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, train in {"ours": train_ours, "Stable-Baselines3": train_theirs}.items():
        pipes[name], far_end = context.Pipe()
        processes.append(context.Process(target=work, args=(train, args, far_end), daemon=True))
        processes[-1].start()
        far_end.close()
        pipes[name].recv()
    reports: dict[str, list[tuple[float, int]]] = {name: [] for name in pipes}
    for _ in range(args.updates):
        for name, pipe in pipes.items():
            pipe.send(None)
            reports[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes):
        pipe.send(None)
        process.join()
    ratios = [own / other for (own, _), (other, _) in zip(*reports.values())]
    return {
        "env_id": args.env_id,
        "steps_per_second": {name: round(median(speed for speed, _ in rows)) for name, rows in reports.items()},
        "peak_gigabytes": {name: round(rows[-1][1] / 1e9, 2) for name, rows in reports.items()},
        "ratio": {pick.__name__: round(pick(ratios), 2) for pick in (median, min, max)},
    }


if __name__ == "__main__":
    with exit_on_error():
        flags = parse_flags(Args)
        result = measure(flags)
        print(result)
        if flags.out:
            write_json(Path(flags.out), result)
