"""The README and the manual: their commands run, shortened, and their tables match the committed results."""

import ast
import glob
import importlib.util
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, need_opengl, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ["", *["with the export extra"] * bool(importlib.util.find_spec("onnxruntime"))]
SHORTER = [f"--{name}={value}" for name, value in TINY.items() if name != "total_timesteps"]


def run_line(words, monkeypatch):
    """In this process, which spares each command the import of torch."""
    words = [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else [word])]
    if "cleanrl_utils.benchmark" in words:
        words += ["--workers", "0"]
    elif words[1] == "cleanrl/ppo_minimal.py":
        words += ["--total-timesteps=4096"]
    elif not any(word.startswith("cleanrl_utils.") for word in words):
        steps = 64 if "--resume" in words else 32
        words += [*SHORTER, "--max-episode-steps=8", f"--total-timesteps={steps}"]
    monkeypatch.setattr(sys, "argv", words[2:] if words[1] == "-m" else words[1:])
    try:
        if words[1] == "-m":
            monkeypatch.delitem(sys.modules, words[2], raising=False)
            runpy.run_module(words[2], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[1], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, words


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```sh\npython" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_the_commands_run(page, monkeypatch):
    for folder in ("cleanrl", "cleanrl_utils", "benchmark"):
        Path(folder).symlink_to(ROOT / folder)
    monkeypatch.syspath_prepend(Path.cwd())
    if "mujoco.Renderer(" in page.read_text("utf-8"):
        need_opengl()
    ran = 0
    for language, title, text in re.findall(
        r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page.read_text("utf-8"), re.S | re.M
    ):
        if title.endswith((".py", ".yaml")):
            Path(title).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh" and title in RUNNABLE:  # a title names what else a command needs
            for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()):
                if words[0] == "cp":
                    shutil.copy(*words[1:])
                elif words[0] == "python" and "venv" not in words:
                    run_line(words, monkeypatch)
                    ran += 1
    assert ran


def test_code_in_the_manual_keeps_its_decorators_and_every_flag_has_a_meaning():
    hooks = runpy.run_path(str(ROOT / "docs/hooks.py"))
    assert "@torch.no_grad()\ndef collect_rollout" in hooks["code"]("cleanrl/ppo_minimal.py", "collect_rollout")
    rows = [row for page in PAGES for row in hooks["on_page_markdown"](page.read_text("utf-8")).splitlines()]
    flags = [row for row in rows if row.startswith("| <nobr>`--")]
    assert len(flags) > 200 and not [row for row in flags if row.endswith("|  |")]


def test_the_tables_match_the_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    import report

    for page in PAGES:
        assert report.filled(page.read_text("utf-8")) == page.read_text("utf-8"), "run python benchmark/report.py"


def test_every_study_has_valid_flags_and_a_place_in_the_manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    import study

    from cleanrl_utils.store.resolve import parse_args, resolve_args

    monkeypatch.chdir(ROOT)
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    for name, definition in study.STUDIES.items():
        assert f"<!-- scores {name} -->" in manual
        for _, file, *flags in (study.command_of(name, label, "") for label in definition.arms):
            if file.startswith("cleanrl/"):
                script = importlib.import_module(f"cleanrl.{Path(file).stem}")
                assert resolve_args(parse_args(script.Args, flags), file).total_timesteps == definition.steps


def test_a_study_run_afresh_replaces_our_rows_and_keeps_the_peers(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    import study

    arms = {"A b": "python cleanrl/ppo.py --eval-episodes 1", "peer": "false"}
    monkeypatch.setitem(study.STUDIES, "tiny", study.STUDIES["discrete"]._make([["CartPole-v1"], 1, 1024, arms, {}, 0]))
    Path("tiny.csv").write_text(
        "label,env_id,seed,status,steps\nA b,CartPole-v1,1,finished,7\nA b,Gone,1,finished,7\n"
        "peer,CartPole-v1,1,finished,7\n"
    )
    for runs, afresh in (("first", False), ("second", True), ("second", True)):
        assert study.main(study.Args(names=("tiny",), afresh=afresh, runs_dir=runs, results_dir="."))
    ours, peer = study.read_rows(tmp_path / "tiny.csv")
    assert (ours["label"], ours["steps"], peer["steps"]) == ("A b", "1024", "7")
    assert ours["command"].startswith("python cleanrl/ppo.py") and float(ours["launch_seconds"]) > 0
    assert study.read_rows(tmp_path / "tiny-curves.csv")
    assert [path.parts[0] for path in Path().glob("*/*/CartPole-v1__*")] == ["second"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_speed_benchmark_and_the_baseline_run():
    pytest.importorskip("torchrl", reason="needs the peers extra")
    names = ["limit", "ours, not compiled", "SB3", "SBX, equal", "TorchRL, equal"]
    flags = ["--env-ids", "Pendulum-v1", "--rounds", 1, "--seconds", 0, "--only", *names]
    output = python(ROOT / "benchmark/speed.py", *flags).stdout
    assert all(name in output for name in [*names, "ours, not compiled / SB3", "gradient steps"])
    python(ROOT / "benchmark/sb3_ppo.py", "--env-id", "Pendulum-v1", "--total-timesteps", 2048)
    assert "(n=1)" in python("-m", "cleanrl_utils.compare").stdout


@pytest.mark.parametrize("library", ["stable_baselines3", "sbx"])
def test_the_sac_baseline_stops_by_the_clock_and_is_evaluated(library):
    pytest.importorskip(library, reason="needs the peers extra")
    flags = ["--library", library, "--env-id", "Pendulum-v1", "--max-seconds", 1e-9, "--eval-episodes", 1]
    python(ROOT / "benchmark/sac.py", *flags)
    (path,) = Path("runs").glob("*/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["global_step"], summary["stop_reason"]) == (1, "max_seconds")
    assert -200 * 16.3 < summary["eval_return"] < 0  # 200 steps, none of which costs more


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_speed_benchmark_takes_its_script_from_the_other_checkout(tmp_path):
    flags = [ROOT / "benchmark/speed.py", "--against", tmp_path, "--only", "other checkout"]
    assert "no checkout" in python(*flags, status=2).stderr
    (tmp_path / "cleanrl").mkdir()
    (tmp_path / "cleanrl/__init__.py").touch()
    (tmp_path / "cleanrl/ppo_continuous_action.py").write_text("raise SystemExit('the other script')")
    assert "the other script" in python(*flags, "--line-up", "alone", status=1).stderr


def test_every_mutation_still_applies(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/trials")
    import mutations

    for mutation in mutations.MUTATIONS:
        assert ast.parse(mutations.mutated(mutation)).body and mutation.wrong != mutation.right
    with pytest.raises(ValueError, match="Update this mutation"):
        mutations.mutated(mutation._replace(right="no script holds this"))
