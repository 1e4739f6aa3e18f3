"""The panel, on a stand-in script whose scores are known."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, python

# It scores a share of the good score on each task: its checkout's, plus --gain for each seed past 100.
STAND_IN = """
import argparse, json, struct
from pathlib import Path
from cleanrl_utils import SHARE

parser = argparse.ArgumentParser()
for name in ("env-id", "seed", "runs-dir", "total-timesteps", "eval-episodes", "gain"):
    parser.add_argument(f"--{name}", default="0")
args = parser.parse_args()
with open("calls", "a") as calls:
    calls.write(".")
good = {"Hopper-v4": 3500, "dm_control/walker-stand-v0": 1000}[args.env_id]
score = good * (SHARE + float(args.gain) * (int(args.seed) - 100))
folder = Path(args.runs_dir, f"{args.env_id}__{args.seed}")
folder.mkdir(parents=True)
field = lambda number, data: bytes([number << 3 | 2, len(data)]) + data
event = b"\\x10\\x01" + field(5, field(1, field(1, b"charts/episodic_return") + b"\\x15" + struct.pack("<f", score)))
(folder / "events.out.tfevents.1").write_bytes(struct.pack("<QI", len(event), 0) + event + bytes(4))
(folder / "config.json").write_text(json.dumps(vars(args) | {"exp_name": "stand_in"}))
(folder / "summary.json").write_text(json.dumps({"status": "finished", "wall_seconds": 120 * SHARE}))
"""
TASKS = ("Hopper-v4", "dm_control/walker-stand-v0")


@pytest.fixture
def panel(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    return importlib.import_module("panel")


def checkout(name, share):
    Path(name, "cleanrl_utils").mkdir(parents=True, exist_ok=True)
    Path(name, "cleanrl_utils/__init__.py").write_text(f"SHARE = {share}")
    Path(name, "ppo.py").write_text(STAND_IN)
    return f"{name}/ppo.py"


def cells(output, name):
    return re.split(r"\s{2,}", re.search(rf"^\s*{name}\s{{2,}}(.*?)\s*$", output, re.MULTILINE)[1])


def test_a_candidate_is_scored_on_its_own_code_and_finished_runs_are_used_again(panel, capsys):
    baseline, candidate = checkout("old", 0.5), checkout("new", 0.25) + " --gain 0.2"
    flags = ["--baseline", baseline, "--candidates", candidate, "--env-ids", *TASKS, "--runs-dir", "out"]
    output = python(ROOT / "benchmark/panel.py", *flags, "--workers", 6).stdout
    assert cells(output, "Hopper-v4") == ["1,000,000", "1750, 1750, 1750", "1575, 2275, 2975"]
    assert [cell[:5] for cell in cells(output, "mean")] == ["0.500", "0.650"]
    assert cells(output, "difference")[0].startswith("+0.150 (")
    assert re.fullmatch(r"0\.450 \(.*, seed 101\)", cells(output, "worst run")[1])
    assert cells(output, "core-minutes of training") == ["6.0", "3.0"]

    args = panel.Args(baseline=baseline, candidates=(candidate,), env_ids=TASKS[:1], num_seeds=1, runs_dir="out")
    assert panel.main(args) and len(Path("calls").read_text()) == 12
    checkout("new", 0.75)
    capsys.readouterr()
    assert panel.main(args) and len(Path("calls").read_text()) == 13
    assert cells(capsys.readouterr().out, "Hopper-v4")[1:] == ["1750", "3325"]


def test_a_failed_run_leaves_no_verdict(panel, capsys):
    script = checkout("old", 0.5)
    args = panel.Args(baseline=script, candidates=(f"{script} --gain x",), env_ids=TASKS[:1], num_seeds=1, runs_dir="o")
    assert not panel.main(args)
    output = capsys.readouterr().out
    assert cells(output, "Hopper-v4")[1:] == ["1750", "missing"] and "no verdict" in output


def test_flags_alone_go_to_the_main_script_and_an_edited_config_is_another_arm(panel, tmp_path):
    args = panel.parse_args(["--candidates", "--config own.yaml", "--anneal-std false", "--workers", "2"])
    assert len(args.candidates) == args.workers == 2
    arms = []
    for gamma in (0.9, 0.99, 0.9):
        Path("own.yaml").write_text(f"gamma: {gamma}")
        arms.append(panel.make_arm("", args.candidates[0], tmp_path))
    assert arms[0] == arms[2] != arms[1]
    assert Path(arms[0].command[-3]).read_bytes() == panel.MAIN_SCRIPT.read_bytes()
    with pytest.raises(panel.UsageError, match="python is no script"):
        panel.make_arm("", "python ppo.py", tmp_path)


def test_the_interval_is_as_wide_as_the_seeds_deviation_says(panel):
    differences = np.tile([-0.1, 0.0, 0.1], (10, 1))  # a deviation of 0.1 on each task
    half_width = 1.96 * 0.1 / np.sqrt(30)
    assert panel.mean_of(differences).interval == pytest.approx((-half_width, half_width), rel=0.1)
    verdicts = [panel.verdict_on(panel.mean_of(differences + shift)) for shift in (-0.05, 0.03, 0.05)]
    assert verdicts == ["worse", "not shown to differ", "better"]
