"""What a release promises: it installs, and what earlier releases wrote still opens."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import (
    ALL_SCRIPTS,
    DATA,
    MAIN,
    ROOT,
    assert_one_clean_curve,
    checkpoint_of,
    continuous,
    only_run,
    python,
    refusal,
    summary_of,
    tiny_flags,
)

from cleanrl_utils import evaluate
from cleanrl_utils.results.local_runs import local_runs
from cleanrl_utils.store.checkpoint import stored_args
from cleanrl_utils.store.resolve import parse_args, resolve_args


@pytest.mark.parametrize("archive", sorted(DATA.rglob("*.zip")), ids=lambda path: str(path.relative_to(DATA)))
def test_a_stored_run_opens_evaluates_as_it_did_and_resumes(archive):
    shutil.unpack_archive(archive, "old")
    folder, summary, before = Path("old"), summary_of(Path("old")), checkpoint_of(Path("old"))
    script = ALL_SCRIPTS[before["script"]]
    config = json.loads((folder / "config.json").read_text())
    args = parse_args(script.Args, ["--config", str(folder / "config.json")])
    given = config.keys() - {"automatic", *config.get("automatic", ())}
    assert {key: json.loads(json.dumps(getattr(args, key))) for key in given} == {key: config[key] for key in given}
    task = {"env_id": config["env_id"]}
    result = evaluate.evaluate(evaluate.Args(run_dir="old", episodes=config["eval_episodes"], **task))
    assert result.mean == pytest.approx(summary["eval_return"], rel=1e-4)
    if summary["train_return"] is not None:
        curve = local_runs(folder, [])[0].read_curve("charts/episodic_return")
        assert curve.score == pytest.approx(summary["train_return"])
    assert script.train(script.Args(resume="old", total_timesteps=128, **task))["status"] == "finished"
    assert_one_clean_curve(folder, 32)
    steps = [each["optimizer"]["state"][0]["step"] for each in (before, checkpoint_of(folder))]
    assert steps[1] > steps[0] > 0


def test_a_run_from_before_a_flag_keeps_its_behaviour():
    shutil.unpack_archive(ROOT / "tests/data/format-1/ppo_continuous_action.zip", "old")
    assert "stagger_episodes" not in checkpoint_of(Path("old"))["config"]
    Path("typed.yaml").write_text("seed: 3")

    def settings(*flags):
        args = resolve_args(parse_args(continuous.Args, flags), MAIN)
        return args.stagger_episodes, args.final_std

    assert settings("--resume", "old") == settings("--config", "old/config.json") == (False, 0.05)
    assert settings("--config", "old/config.json", "--stagger-episodes") == (True, 0.05)
    assert settings("--config", "typed.yaml") == settings() == (True, None)
    stored = stored_args(continuous.Args, checkpoint_of(Path("old")))
    assert (stored.stagger_episodes, stored.init_logstd, stored.learning_rate) == (False, -0.5, 7e-4)
    assert stored.novelty_coef == parse_args(continuous.Args, ["--config", "old/config.json"]).novelty_coef == 0
    assert "--stagger-episodes (was False" in refusal(settings, "--resume", "old", "--stagger-episodes")


def test_a_stored_run_keeps_a_default_that_was_tuned_since():
    shutil.unpack_archive(DATA / "e97fd0d/runs/ppo_continuous_action.zip", "old")
    for flags, weight in ((["--resume", "old"], 0.01), (["--config", "old/config.json"], 0.01), ([], 0)):
        assert resolve_args(parse_args(continuous.Args, flags), MAIN).bound_coef == weight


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
