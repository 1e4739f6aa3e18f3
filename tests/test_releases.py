"""What a release promises: it installs, and what earlier releases wrote still opens."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, assert_one_clean_curve, only_run, python, summary_of, tiny_flags

from cleanrl_utils import evaluate
from cleanrl_utils.resolve import parse_args
from cleanrl_utils.results.local_runs import local_runs


@pytest.mark.parametrize("name", SCRIPTS)
def test_format_1_run_folders_open(name):
    script = SCRIPTS[name]
    shutil.unpack_archive(ROOT / f"tests/data/format-1/{name}.zip", name)
    folder, summary = Path(name), summary_of(Path(name))
    config = json.loads((folder / "config.json").read_text())
    args = parse_args(script.Args, ["--config", str(folder / "config.json")])
    assert {key: json.loads(json.dumps(getattr(args, key))) for key in config} == config
    assert evaluate.evaluate(evaluate.Args(run_dir=name, episodes=1)).mean == pytest.approx(
        summary["eval_return"], rel=1e-4
    )
    assert local_runs(folder, [])[0].read_curve("charts/episodic_return").score == pytest.approx(
        summary["train_return"]
    )
    assert script.train(script.Args(resume=name, total_timesteps=128))["status"] == "finished"
    assert_one_clean_curve(folder, 32)


def test_the_wheel_holds_every_file_and_trains_outside_the_checkout():
    for name in ("cleanrl", "cleanrl_utils"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to("source").as_posix() for path in Path("source").rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall("site")
    variables = os.environ | {"PYTHONPATH": "site"}
    assert Path(python("-c", "import cleanrl; print(cleanrl.__file__)", env=variables).stdout).parts[-3] == "site"
    python("-m", "cleanrl.ppo_continuous_action", *tiny_flags(), env=variables)
    assert summary_of(only_run())["status"] == "finished"
