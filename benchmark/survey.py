"""Time all that a user calls, each beside a peer or a bare loop. Needs a quiet Linux machine and every extra.

python benchmark/survey.py

`python benchmark/report.py` then rewrites docs/speed.md's tables.
"""

import tempfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import speed
from studies.rows import RESULTS, write_rows
from timing import commands

from cleanrl_utils.base.errors import UsageError, did_you_mean, exit_on_error
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.config.rules import PositiveInt
from cleanrl_utils.results.tables import print_table

TRAINING: dict[speed.LineUp, tuple[str, ...]] = {  # each line-up's tasks
    "peers": ("HalfCheetah-v4",),
    "cores": ("Humanoid-v4", "dm_control/walker-walk-v0"),
    "discrete": ("CartPole-v1",),
    "structured": ("CameraReach-v0",),
    "recurrent": ("CartPoleNoVel-v1", "PendulumNoVel-v1"),
    "replay": ("HalfCheetah-v4",),
    "evaluation": ("Pendulum-v1",),
    "robots": ("Walk-v0",),
}


@dataclass(kw_only=True)
class Args:
    """Time every script and command."""

    parts: tuple[str, ...] = ("commands", *TRAINING)  # the commands, and the line-ups of speed.py
    rounds: PositiveInt = 3  # turns for each contender of a line-up
    results_dir: str = str(RESULTS)  # folder of commands.csv and speed.json


def main(args: Args) -> None:
    results = Path(args.results_dir).absolute()
    for part in set(args.parts) - set(Args.parts):
        raise UsageError(f"there is no part {part}.{did_you_mean(part, Args.parts)} --help lists them.")
    if "commands" in args.parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            rows = list(commands.rows())
        write_rows(results / "commands.csv", rows)
        print_table(commands.table(rows))
    for line_up, env_ids in TRAINING.items():
        if line_up in args.parts:
            speed.main(
                speed.Args(line_up=line_up, env_ids=env_ids, rounds=args.rounds, out=str(results / "speed.json"))
            )


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
