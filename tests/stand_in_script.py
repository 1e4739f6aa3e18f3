"""Stands in for a training script, with a score that is known from its flags. It starts in a few milliseconds.

Its episode k of 20 returns k / 20 * (10 - (x - 1)^2) + seed / 1000, times 100 on the environment Big.
"""

import argparse
import json
import os
import struct
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for name, default in {"x": 0.0, "learning-rate": 0.0, "seed": 1, "total-timesteps": 200, "eval-episodes": 2}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
for name, default in {"env-id": "", "exp-name": "stand_in", "runs-dir": "runs", "widths": "", "note": ""}.items():
    parser.add_argument(f"--{name}", default=default, nargs="+" if name == "widths" else None)
parser.add_argument("--fancy", action=argparse.BooleanOptionalAction, default=True)
args = parser.parse_args()
if args.env_id == "Unknown":
    parser.error("there is no environment Unknown")


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def log(tag, value, step):
    """An Event message in a record whose checksums are left at 0. The step is a varint of two bytes."""
    scalar = field(1, tag.encode()) + b"\x15" + struct.pack("<f", value)
    event = b"\x10" + bytes([step & 127 | 128, step >> 7]) + field(5, field(1, scalar))
    with open(folder / "events.out.tfevents.1", "ab") as file:
        file.write(struct.pack("<QI", len(event), 0) + event + bytes(4))


with open("calls.jsonl", "a") as calls:
    calls.write(json.dumps(vars(args) | {"pid": os.getpid()}) + "\n")
folder = Path(args.runs_dir, f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
folder.mkdir(parents=True)
(folder / "config.json").write_text(json.dumps(vars(args)))
Path(os.environ["CLEANRL_JOB_FOLDER_FILE"]).write_text(str(folder.absolute()))
started = time.monotonic()
best = (10 - (args.x - 1) ** 2) * (100 if args.env_id == "Big" else 1)
for episode in range(1, 21):
    log("charts/episodic_return", episode / 20 * best + args.seed / 1000, episode * args.total_timesteps // 20)
    if episode == 15 and args.x == 13:
        sys.exit("error: the loss became NaN")
    while episode == 15 and Path(f"hold-{args.x:g}").exists():
        time.sleep(0.02)
        if time.monotonic() - started > 90:
            sys.exit("error: nothing let this run go on, or stopped it")
for episode in range(args.eval_episodes):
    log("eval/episodic_return", float("nan") if args.x == 14 else best + args.seed / 1000, episode)
(folder / "summary.json").write_text(json.dumps({"status": "finished", "global_step": args.total_timesteps}))
