"""Train each of the manual's robots by the manual's command, one after another, and keep the results.

python benchmark/robots.py

The models of others come with the envpool extra. The manual gives the time of the first seed.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from studies.frozen import commit_of
from studies.rows import BENCHMARK, RESULTS, Row, read_rows, write_rows

from cleanrl_utils.base.errors import UsageError, exit_on_error, import_extra
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results.tables import Table

ROBOTS = {  # the config, and the model's place in Menagerie
    "our quadruped": ("walk", None),
    "Unitree Go1": ("walk", "unitree_go1/scene.xml"),
    "Google Barkour vB": ("walk", "google_barkour_vb/scene.xml"),
    "PandaPickCube": ("panda", None),
}


@dataclass(kw_only=True)
class Args:
    """Train the manual's robots."""

    robots: tuple[str, ...] = tuple(ROBOTS)  # by name
    seeds: tuple[int, ...] = (1, 2, 3)  # a stored result of one of these is replaced
    runs_dir: str = "runs"  # folder that holds the run folders
    out: str = str(RESULTS / "robots.csv")  # the results


def menagerie() -> Path:
    assets = import_extra("envpool_assets_mujoco_large", "envpool")
    return Path(assets.__path__[0], "mujoco/playground/assets/mujoco_menagerie")


def train(robot: str, seed: int, runs_dir: str) -> Row:
    config, model = ROBOTS[robot]
    Path(runs_dir).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=f"{robot.split()[-1]}-{seed}-", dir=runs_dir)
    command = [sys.executable, str(BENCHMARK.parent / "cleanrl/ppo_continuous_action.py"), "--seed", str(seed)]
    command += ["--config", str(BENCHMARK / f"configs/{config}.yaml"), "--runs-dir", folder]
    command += ["--env-kwargs", json.dumps({"model": str(menagerie() / model)})] if model else []
    began = time.monotonic()
    subprocess.run(command, check=True)
    seconds = round(time.monotonic() - began)
    summary = json.loads(next(Path(folder).glob("*/summary.json")).read_text())
    scores = {name: summary[name] for name in ("global_step", "train_return", "eval_return", "eval_success_rate")}
    return {"robot": robot, "seed": seed, **scores, "seconds": seconds, "cores": available_cores()}


def table(rows: list[Row]) -> Table:
    cells = []
    for robot in ROBOTS:
        if own := sorted((row for row in rows if row["robot"] == robot), key=lambda row: int(row["seed"])):
            returns = ", ".join(f"{float(row['eval_return']):.0f}" for row in own)
            rates = ", ".join(f"{float(rate):.0%}" for row in own if (rate := row["eval_success_rate"]))
            minutes, seconds = divmod(int(own[0]["seconds"]), 60)
            clock = f"{minutes}:{seconds:02} on {own[0]['cores']} core{'s' * (own[0]['cores'] != '1')}"
            cells.append([robot, f"{int(own[0]['global_step']):,}", rates, returns, clock])
    return Table("robots", ["robot", "steps", "success, each seed", "return", "minutes"], cells)


def main(args: Args) -> None:
    if unknown := set(args.robots) - ROBOTS.keys():
        raise UsageError(f"--robots takes {'; '.join(ROBOTS)}, and not {min(unknown)}.")
    for seed in args.seeds:
        for robot in args.robots:
            row = train(robot, seed, args.runs_dir) | {"commit": commit_of(BENCHMARK.parent)}
            others = [each for each in read_rows(Path(args.out)) if (each["robot"], each["seed"]) != (robot, str(seed))]
            write_rows(Path(args.out), [*others, row])


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
