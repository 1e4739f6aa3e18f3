"""Time us against Stable-Baselines3, SBX, TorchRL and the bare simulator. Needs Linux and the `peers` extra.

python benchmark/speed.py --env-ids HalfCheetah-v4

Each contender is started alone and warmed up. Then they take turns on the same cores, round after round, so that a
change in the machine's speed falls on all alike. Ratios are taken within a round, and the median round is shown.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple, get_args

from studies.frozen import commit_of
from timing import median_and_range, processor

from cleanrl_utils.base.errors import RunError, UsageError, exit_on_error, import_extra
from cleanrl_utils.base.files import read_json, write_json
from cleanrl_utils.base.jobs import available_cores
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results.tables import Table, markdown_table, print_table
from cleanrl_utils.sweep.job import THREAD_VARIABLES

HERE = Path(__file__).resolve().parent
WithPeers = Literal["peers", "cores", "discrete", "structured", "recurrent", "replay", "atari", "evaluation"]
LineUp = Literal[WithPeers, "robots", "alone", "scaling", "envpool", "scans", "widths", "devices"]
Result = dict[str, Any]  # contender -> its warm-up report, then one report for each round


class Contender(NamedTuple):
    function: str  # in timing/contenders.py
    cores: int = 1
    flags: dict[str, Any] = {}
    env_id: str | None = None  # in place of --env-ids
    variables: dict[str, str] = {}  # of its process's environment


PONG = "PongNoFrameskip-v4"
CORES = min(4, available_cores())
WORKLOADS = {
    "defaults": Contender("ours", CORES),
    "not compiled": Contender("ours", CORES, {"compile": False}),
    "512 x 512, not compiled": Contender("ours", CORES, {"compile": False, "hidden_sizes": (512, 512)}),
    "Pong": Contender("ours_atari", CORES, env_id=PONG),
}

LINE_UPS = {
    "peers": {
        "limit": Contender("limit"),
        "ours": Contender("ours"),
        "ours, two cores": Contender("ours", 2),
        "ours, not compiled": Contender("ours", flags={"compile": False}),
        "SB3": Contender("sb3"),
        "ours, equal": Contender("ours_equal"),
        "SB3, equal": Contender("sb3_equal"),
        "SBX, equal": Contender("sbx_equal"),
        "TorchRL, equal": Contender("torchrl_equal"),
    },
    "cores": {
        "ours, equal": Contender("ours_equal", 2),
        "SB3, equal": Contender("sb3_equal", 2),
        "SB3 in processes, equal": Contender("sb3_equal", 2, {"in_processes": True}),
    },
    "discrete": {
        "ours": Contender("ours_discrete"),
        "SB3": Contender("sb3"),
        "ours, equal": Contender("ours_equal", flags={"script": "ppo"}),
        "SB3, equal": Contender("sb3_equal"),
        "SBX, equal": Contender("sbx_equal"),
    },
    "structured": {
        "ours, equal": Contender("ours_structured"),
        "SB3, equal": Contender("sb3_structured"),
        "ours, equal, two cores": Contender("ours_structured", 2),
        "SB3, equal, two cores": Contender("sb3_structured", 2),
    },
    "evaluation": {"ours": Contender("our_evaluation"), "SB3": Contender("sb3_evaluation")},
    "robots": {
        f"{name}, {count} robots": Contender("robot", 2, {"count": count, "is_bare": name == "limit"})
        for count in (64, 1024)
        for name in ("ours", "limit")
    },
    "alone": {"ours": Contender("ours")},
    "scaling": {
        f"{count} environments": Contender("ours", flags={"num_envs": count, "num_steps": 2048 // count})
        for count in (16, 32, 64, 128, 256)
    },
    "envpool": {
        f"{backend}, {cores} core{'s' * (cores > 1)}": Contender("ours", cores, {"env_backend": backend})
        for backend in ("gymnasium", "envpool")
        for cores in (1, 2)
    },
    "replay": {
        "replay": Contender("ours_replay"),
        "SB3 SAC": Contender("sac", flags={"library": "stable_baselines3"}),
        "SBX SAC": Contender("sac", flags={"library": "sbx"}),
    },
    "recurrent": {
        "qrnn": Contender("ours_recurrent"),
        "qrnn, not compiled": Contender("ours_recurrent", flags={"compile": False}),
        "lstm": Contender("ours_recurrent", flags={"rnn": "lstm"}),
        "RecurrentPPO": Contender("recurrent_ppo"),
    },
    "atari": {
        "ours, equal": Contender("ours_atari", 2, {"recompute_gae": False}, PONG),
        "SB3, equal": Contender("sb3_atari", 2, env_id=PONG),
    },
    "widths": {
        f"{width} wide, {cores} core{'s' * (cores > 1)}": Contender(
            "ours", cores, {"hidden_sizes": (width, width), "compile": False}
        )
        for width in (256, 512)
        for cores in (1, 2)
    },
    "devices": {
        f"{name}, {'GPU' if cuda else 'CPU'}": each._replace(flags=each.flags | {"cuda": cuda})
        for name, each in WORKLOADS.items()
        for cuda in (True, False)
    },
    "scans": {
        f"{kind}, {width} cells": Contender("scan", flags={"kind": kind, "width": width})
        for width in (256, 2048)
        for kind in ("loop", "parallel")
    },
}
RATIOS = [
    ("ours", "SB3"),
    ("ours, two cores", "SB3"),
    ("ours, not compiled", "SB3"),
    ("ours, equal", "SB3, equal"),
    ("ours, equal", "SB3 in processes, equal"),
    ("ours, equal, two cores", "SB3, equal, two cores"),
    ("ours, equal", "SBX, equal"),
    ("ours, equal", "TorchRL, equal"),
    ("ours", "limit"),
    *((f"ours, {count} robots", f"limit, {count} robots") for count in (64, 1024)),
    ("ours", "other checkout"),
    ("replay", "SB3 SAC"),
    ("replay", "SBX SAC"),
    ("qrnn", "RecurrentPPO"),
    ("qrnn, not compiled", "RecurrentPPO"),
    ("parallel, 256 cells", "loop, 256 cells"),
    ("parallel, 2048 cells", "loop, 2048 cells"),
    *((f"{width} wide, 2 cores", f"{width} wide, 1 core") for width in (256, 512)),
    *((f"{name}, GPU", f"{name}, CPU") for name in WORKLOADS),
]


@dataclass(kw_only=True)
class Args:
    """Time training loops against each other."""

    env_ids: tuple[str, ...] = ("HalfCheetah-v4",)  # environments to time
    line_up: LineUp = "peers"  # who is timed
    only: tuple[str, ...] = ()  # just these contenders, by name
    against: str | None = None  # another checkout of this project, which joins the line-up as ours does
    rounds: int = 5  # turns for each contender
    seconds: float = 2.0  # least length of a turn
    cuda: bool = False  # let our scripts and Stable-Baselines3 use a GPU
    markdown: bool = False  # print the tables as they stand in the manual
    out: str | None = None  # JSON file to add the measurements to


def measure(line_up: dict[str, Contender], env_id: str, args: Args) -> Result:
    cores, result = sorted(os.sched_getaffinity(0)), {}
    processes: dict[str, subprocess.Popen[str]] = {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def hear(name: str) -> Any:
            if not (line := processes[name].stdout.readline()):  # type: ignore[union-attr]
                raise RunError(f"{name} stopped:\n{Path(folder, name).read_text()[-3000:]}")
            return json.loads(line)

        for name, contender in line_up.items():
            if contender.cores > len(cores):
                continue
            pin = ["taskset", "--cpu-list", ",".join(map(str, cores[: contender.cores]))]
            command = [
                *pin,
                sys.executable,
                str(HERE / "timing/contenders.py"),
                contender.function,
                contender.env_id or env_id,
            ]
            variables = dict.fromkeys(THREAD_VARIABLES, str(contender.cores)) | {"SPEED_ON_GPU": "1" * args.cuda}
            processes[name] = stack.enter_context(
                subprocess.Popen(
                    [*command, json.dumps(contender.flags), str(time.time())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context(Path(folder, name).open("w")),
                    cwd=folder,
                    env=os.environ | variables | contender.variables,
                    text=True,
                )
            )
            result[name] = [hear(name)]
        for _ in range(args.rounds):
            for name, process in processes.items():
                print(args.seconds, file=process.stdin, flush=True)
                result[name].append(hear(name))
    return result


def speeds(reports: list[Any]) -> list[float]:
    return [report["steps"] / report["seconds"] for report in reports[1:]]


def speed_table(result: Result) -> Table:
    rows = []
    for name, reports in result.items():
        first, speed = reports[0], median(speeds(reports))
        warm_up = max(0, first["seconds"] - first["steps"] / speed)
        rows.append(
            [name, f"{speed:,.0f}", f"{first['start_up']:.1f}", f"{warm_up:.1f}", f"{reports[-1]['megabytes']:.0f}"]
        )
    return Table("Speed", ["contender", "steps/s", "start-up (s)", "compiling (s)", "peak memory (MB)"], rows)


def phase_times(report: Any) -> dict[str, float]:
    """Microseconds for each environment step. The timed calls nest, so the inner ones are subtracted."""
    phases = report["phases"]
    seconds = {
        "environments": phases["environments"],
        "acting": phases["collect_rollout"] - phases["environments"],
        "advantages": phases["estimate_advantages"],
        "gradient steps": phases["update"] - phases["estimate_advantages"],
        "logging": report["seconds"] - phases["collect_rollout"] - phases["update"],
    }
    return {name: 1e6 * value / report["steps"] for name, value in seconds.items()}


def phase_table(result: Result) -> Table:
    timed = {name: [phase_times(r) for r in reports[1:]] for name, reports in result.items() if reports[-1]["phases"]}
    phases = next((list(rounds[0]) for rounds in timed.values()), [])
    rows = [
        [name, *(f"{median(times[phase] for times in rounds):.1f}" for phase in phases)]
        for name, rounds in timed.items()
    ]
    return Table("Where our time goes, in microseconds a step", ["contender", *phases], rows)


def ratios(result: Result) -> dict[str, list[float]]:
    """Each ratio of speeds, round by round."""
    pairs = {f"{a} / {b}": (speeds(result[a]), speeds(result[b])) for a, b in RATIOS if {a, b} <= result.keys()}
    if {"qrnn", "lstm"} <= result.keys():
        qrnn, lstm = ([r["steps"] / r["phases"]["update"] for r in result[name][1:]] for name in ("qrnn", "lstm"))
        pairs["qrnn / lstm, the update alone"] = qrnn, lstm
    return {name: [a / b for a, b in zip(*pair)] for name, pair in pairs.items()}


def ratio_table(result: Result) -> Table:
    rows = [[name, median_and_range(rounds)] for name, rounds in ratios(result).items()]
    return Table("Ratios", ["ratio", "median, and range over rounds"], rows)


def gpu_name() -> str:
    """A figure is never to be taken for a GPU's when a contender has fallen back to the CPU."""
    import torch

    from cleanrl_utils.config.run_args import ScriptArgs
    from cleanrl_utils.hardware.devices import choose_device

    if choose_device(ScriptArgs()).type != "cuda":
        raise UsageError(f"torch {torch.__version__} finds no CUDA GPU that it can use. Install a CUDA build of it.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {available_cores()} CPU cores"


def main(args: Args) -> None:
    line_up = LINE_UPS[args.line_up]
    if args.against:
        if not Path(args.against, "cleanrl/ppo_continuous_action.py").is_file():
            raise UsageError(f"--against {args.against} is no checkout of this project. Make one with git worktree.")
        variables = {"PYTHONPATH": str(Path(args.against).absolute())}
        other = line_up.get("ours", Contender("ours"))._replace(variables=variables)
        line_up = line_up | {"other checkout": other}
    if args.rounds < 1 or set(args.only) - set(line_up):
        raise UsageError(f"--rounds must be 1 or more, and --only takes names from: {'; '.join(line_up)}.")
    if args.out and any(entry.get("processor") != processor() for entry in read_json(Path(args.out)).values()):
        raise UsageError(f"{args.out} holds timings from another processor. Delete it, or give another --out.")
    if args.line_up in get_args(WithPeers):
        import_extra("stable_baselines3", "peers")
    if args.line_up == "atari" and not importlib.util.find_spec("cv2"):
        raise UsageError("Stable-Baselines3's Atari wrappers need OpenCV: pip install opencv-python-headless")
    if args.cuda or args.line_up == "devices":
        print(f"On {gpu_name()}.")
    for env_id in [PONG] if args.line_up == "atari" else args.env_ids:
        result = measure({name: line_up[name] for name in args.only or line_up}, env_id, args)
        print(f"\n{env_id}")
        for table in (speed_table(result), ratio_table(result), phase_table(result)):
            if table.rows:
                print(markdown_table(table)) if args.markdown else print_table(table)
        if args.out:
            entry = {"commit": commit_of(HERE.parent), "processor": processor(), "contenders": result}
            rounded = json.loads(json.dumps(entry), parse_float=lambda text: round(float(text), 4))
            write_json(Path(args.out), read_json(Path(args.out)) | {f"{args.line_up} {env_id}": rounded})


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
