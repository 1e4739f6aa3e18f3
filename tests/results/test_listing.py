"""Listing runs."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DATA, checkpoint_of, continuous, python, refusal, summary_of, tiny_run
from test_compare import write_run
from test_honest_comparison import add_to_summary

from cleanrl_utils import runs
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.store.resolve import parse_args
from cleanrl_utils.store.run_folder import lock_folder


def listed(line=""):
    return runs.list_runs(parse_flags(runs.Args, shlex.split(line)), [])


@pytest.fixture
def four_runs():
    common = {"gamma": 0.9, "tags": [], "track": False}
    add_to_summary(write_run("a", "One", 1, 0, stamp=1, rate=0.01, **common), train_return=5, eval_return=9)
    add_to_summary(write_run("a", "One", 2, 0, stamp=2, rate=2e-3, **common | {"track": True}), train_return=10)
    add_to_summary(write_run("b", "Two", 3, 0, "failed", 300, 3, rate=0.1, **common), train_return=-1)
    write_run("b", "Two", 4, 0, "running", 0, 4, rate=0.01, **common | {"tags": ["new"]})


def test_the_command_shows_what_differs_and_loads_nothing_heavy(four_runs):
    result = python("-X", "importtime", "-m", "cleanrl_utils.runs")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[1] == ["runs/One__a__1__1", "finished", "1,500", "5.0", "9.0", "rate=0.01"]
    assert rows[4] == ["runs/Two__b__4__4", "killed", "0", "-", "-", "rate=0.01"]
    assert "# no checkpoint in runs/Two__b__4__4" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and imported.isdisjoint(["torch", "gymnasium", "matplotlib", "wandb", "scipy"])


@pytest.mark.parametrize(
    ("line", "seeds"),
    [
        ("runs", [1, 2, 3, 4]),
        ("--runs-dir runs runs --reverse", [4, 3, 2, 1]),
        ("runs/Two__b__3__3 runs/One__a__2__2", [2, 3]),
        ("--sort score", [2, 1, 3, 4]),
        ("--sort score --reverse", [3, 1, 2, 4]),
        ("--sort rate", [2, 1, 4, 3]),
        ("--status unfinished", [3, 4]),
        ("--status killed finished --env-ids Two", [4]),
        ("--filters ?rate=1e-2", [1, 4]),
        ("--filters a b?tag=new", [1, 2, 4]),
        ("--status running", []),
    ],
)
def test_sorting_and_filtering(four_runs, line, seeds):
    assert [row["seed"] for row in listed(line)] == seeds


@pytest.mark.parametrize(
    ("line", "cause"),
    [("nowhere", "no folder"), ("--sort scor", "Did you mean score"), ("--env-ids X", "are: One, Two")],
)
def test_bad_input(four_runs, line, cause):
    assert cause in refusal(listed, line)


def test_json_and_text_of_awkward_values(capsys):
    for seed, note in enumerate(["\x1b[2J", "plain", "plain"]):
        many = dict.fromkeys("abcdefg", seed == 2)
        add_to_summary(write_run("a", "One", seed, 0, stamp=seed, note=note, **many), train_return=float("nan"))
    runs.main(runs.Args(json=True))
    first = json.loads(capsys.readouterr().out)["runs"][0]
    assert first["flags"] == {"note": "\x1b[2J", **dict.fromkeys("abcdefg", False)} and first["score"] is None
    runs.main(runs.Args())
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].endswith("  note=?[2J") and lines[-1].startswith("Where not shown: a=false")


def test_a_run_is_running_only_while_it_holds_its_lock_and_resumes_after_a_move():
    folder = tiny_run().rename("my run")
    add_to_summary(folder, status="running")
    with lock_folder(folder) as lock:
        assert [(row["status"], row["resume_command"]) for row in listed(".")] == [("running", None)]
    lock.release()
    (row,) = listed(".")
    words = shlex.split(row["resume_command"])
    assert row["status"] == "killed" and words[:3] == ["python", "-m", "cleanrl.ppo_continuous_action"]
    continuous.train(parse_args(continuous.Args, [*words[3:], "--total-timesteps", "128"]))
    assert summary_of(folder)["global_step"] == 128 and listed(".")[0]["status"] == "finished"


@pytest.mark.parametrize("release", ["e97fd0d", "97e4669"])
def test_the_runs_of_earlier_releases_get_their_commands(release):
    for name in ("ours", "copy"):
        shutil.unpack_archive(DATA / release / "runs/ppo.zip", Path("runs", name))
        add_to_summary(Path("runs", name), status="interrupted")
    torch.save(checkpoint_of(Path("runs/copy")) | {"script_is_builtin": False}, "runs/copy/checkpoint.pt")
    assert [(row["steps"], row["score"], row["resume_command"]) for row in listed("--sort run_dir")] == [
        (96, 8, "python runs/copy/ppo.py --resume runs/copy"),
        (96, 8, "python -m cleanrl.ppo --resume runs/ours"),
    ]


def test_a_run_is_shown_without_the_flags_that_its_script_lacks():
    write_run("box", "One", 1, 0, stamp=1, runs_dir="runs", kl_limit=0.025)
    write_run("discrete", "Two", 1, 0, stamp=2, runs_dir="runs")
    assert [row["flags"] for row in listed()] == [{"kl_limit": 0.025}, {}]


@pytest.mark.parametrize("path", ["./mine.py", "../{here}/mine.py", ".secret/mine.py"])
def test_a_path_with_a_dot_in_front_does_not_hide_the_run(path):
    path = path.format(here=Path.cwd().name)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("from gymnasium.envs.classic_control import PendulumEnv")
    folder = Path(tiny_run(env_id=f"{path}:PendulumEnv"))
    assert not folder.name.startswith(".") and len(listed()) == 1


def test_a_run_whose_own_folder_is_hidden_is_listed_but_none_inside_a_hidden_folder(four_runs):
    Path("runs/One__a__1__1").rename("runs/._mine.py_One__a__1__1")
    Path("runs/.trash").mkdir()
    Path("runs/One__a__2__2").rename("runs/.trash/One__a__2__2")
    assert sorted(row["seed"] for row in listed()) == [1, 3, 4]
