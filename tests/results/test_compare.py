"""Comparing runs."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import continuous, environment, python, refusal, summary_of, tiny_run
from scipy import stats
from stand_ins import Wandb, serving, wandb_variables
from torch.utils.tensorboard import SummaryWriter

from cleanrl_utils import compare as command
from cleanrl_utils.config.flags import parse_flags
from cleanrl_utils.results import aggregates
from cleanrl_utils.results.records import make_curve
from cleanrl_utils.results.reference import Reference, read_references
from cleanrl_utils.store.events import EventWriter

RETURN = "charts/episodic_return"


def write_run(name, env_id, seed, score, status="finished", steps=1500, stamp=1, **config):
    """150 episodes, of which the last 100 have the given mean."""
    folder = Path("runs", f"{env_id}__{name}__{seed}__{stamp}")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"env_id": env_id, "exp_name": name, "seed": seed} | config))
    (folder / "summary.json").write_text(json.dumps({"status": status, "global_step": steps}))
    writer = EventWriter(folder, 0)
    for episode in range(150):
        writer.scalar(RETURN, -50 if episode < 50 else score + (-1) ** episode, (episode + 1) * steps // 150)
    writer.scalar("losses/entropy", 0.5, steps)
    writer.close()
    return folder


def compare(line=""):
    return command.compare(parse_flags(command.Args, shlex.split(line)))


def table():
    with open("compare.csv", encoding="utf-8") as file:
        return {(row["env_id"], row["label"]): (row["mean"], row["std"], row["n"]) for row in csv.DictReader(file)}


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("plot", "plot_intervals", "plot_profiles"):
        monkeypatch.setattr(command, name, lambda *_: None)


def test_the_table_and_the_files():
    for seed, score in enumerate([10, 20, 30]):
        write_run("a", "One", seed, score)
    write_run("a", "Two", 1, 1000), write_run("b", "One", 1, 25)
    output = python("-m", "cleanrl_utils.compare").stdout
    assert table() == {
        ("One", "a"): ("20.0", "10.0", "3"),
        ("One", "b"): ("25.0", "", "1"),
        ("Two", "a"): ("1000.0", "", "1"),
        ("Two", "b"): ("", "", ""),
    }
    assert "20.0 ± 10.0 (n=3)" in output and "| Two | 1000.0 (n=1) | missing |" in Path("compare.md").read_text("utf-8")
    estimates = [
        float(row["estimate"]) for row in csv.DictReader(Path("compare-aggregates.csv").read_text().splitlines())
    ]
    assert (
        estimates == pytest.approx([0.5, 0.75, 2 / 3])
        and "Left out of the aggregates, for a missing cell: Two" in output
    )
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("compare.png", "compare-time.png"))


def test_filters(no_plots):
    write_run("a", "One", 1, 10, tags=["old"], learning_rate=3e-4, hidden_sizes=[8, 8], norm_obs=True)
    write_run("a", "One", 1, 20, stamp=2, tags=["new", "x,y"], learning_rate=1e-3, hidden_sizes=[8], norm_obs=False)
    filters = (
        "'a?tag=old' 'a?tag=x,y&cl=B' 'a?learning-rate=3e-4&cl=C' 'a?hidden_sizes=8,8&cl=D' '?norm_obs=false&cl=E'"
    )
    compare(f"--scan-history --env-ids One --filters {filters}")
    assert {label: float(cell[0]) for (_, label), cell in table().items()} == {
        "a?tag=old": 10,
        "B": 20,
        "C": 10,
        "D": 10,
        "E": 20,
    }
    assert compare().labels == ["a (learning_rate=0.0003, ...)", "a (learning_rate=0.001, ...)"]
    compare("--filters a?tag=old&cl=a --metric losses/entropy")
    assert table()["One", "a"][0] == "0.5"


@pytest.mark.parametrize(
    ("line", "listed"),
    [
        ("--filters alpah", "alpha"),
        ("--filters alpha?tag=olde", "are: old"),
        ("--filters alpha?gama=1", "gamma"),
        ("--filters alpha?gamma=1", "are: 0.9"),
        ("--metric charts/return", f"{RETURN}, losses/entropy"),
        ("--env-ids Two", "are: One"),
        ("--output-filename x.jpg", ".png, .svg or .pdf"),
        ("--runs-dir elsewhere", "no folder"),
    ],
)
def test_a_misspelling_lists_what_exists(line, listed):
    write_run("alpha", "One", 1, 10, tags=["old"], gamma=0.9)
    assert listed in refusal(compare, line)


def test_doubtful_runs_are_reported_and_not_averaged_in(no_plots, capsys):
    write_run("a", "One", 1, 10, stamp=2), write_run("a", "One", 2, 20, gamma=0.5)
    doubtful = {
        "repeats seed 1": write_run("a", "One", 1, 999),
        "failed": write_run("a", "One", 3, 999, "failed"),
        "unfinished": write_run("a", "One", 4, 999, "running"),
        "shorter": write_run("a", "One", 5, 999, steps=750),
    }
    write_run("b", "One", 1, 5, steps=300)
    compare("--filters a b")
    lines = capsys.readouterr().out.splitlines()
    assert table()["One", "a"][::2] == ("15.0", "2")
    assert all(any(folder.name in line and reason in line for line in lines) for reason, folder in doubtful.items())
    assert any("differ in gamma" in line for line in lines) and any("a 1,500, b 300 steps" in line for line in lines)
    compare("--filters a --include-unfinished")
    assert table()["One", "a"][2] == "5"


def test_a_resumed_run_is_one_seed_and_one_curve(no_plots):
    folder = tiny_run(max_episode_steps=4)
    continuous.train(continuous.Args(resume=str(folder), total_timesteps=192))
    ((curve,),) = compare().cells.values()
    assert curve.score == pytest.approx(summary_of(folder)["train_return"])
    assert (np.diff(curve.steps) > 0).all() and (np.diff(curve.seconds) >= 0).all() and curve.steps[-1] > 190


def test_rows_that_a_resume_replaced_do_not_count():
    rows = [(1, 0, 1), (2, 0, 99), (3, 0, 99), (2, 0, 2), (2, 0, 3), (3, 0, 6)]
    assert make_curve(rows, RETURN).score == 3


def test_a_half_written_file_is_read_as_far_as_it_goes(no_plots):
    (path,) = write_run("a", "One", 1, 10).glob("events.*")
    data = path.read_bytes()
    for broken in (data[: len(data) // 4], data[: len(data) // 4] + bytes(4096)):
        path.write_bytes(broken)
        (curve,) = compare().cells["One", "a"]
        assert 350 < curve.steps[-1] < 390 and curve.values[0] == -50


def test_upstream_cleanrl_folders(no_plots, capsys):
    for seed, last in ((1, 1000), (2, 400)):
        with SummaryWriter(f"runs/dm_control/walker-walk-v0__ppo_continuous_action__{seed}__1700000000") as writer:
            writer.add_text(
                "hyperparameters", "|param|value|\n|-|-|\n|total_timesteps|1050|\n|batch_size|100|\n|gamma|0.99|"
            )
            for step in range(100, last + 1, 100):
                writer.add_scalar(RETURN, step, step)
                writer.add_scalar("charts/SPS", 1, step)
    compare("--filters 'ppo_continuous_action?gamma=0.99&cl=upstream'")
    assert table() == {("dm_control/walker-walk-v0", "upstream"): ("550.0", "", "1")}
    assert "unfinished at step 400" in capsys.readouterr().out


def test_labels_stay_text():
    write_run("a", "One", 1, 10)
    compare(r"--filters 'a?cl==1+1' 'a?cl=_x|$\frac$ <b>[red]' --output-filename compare.svg")
    assert list(table()) == [("One", "'=1+1"), ("One", r"_x|$\frac$ <b>[red]")]
    assert r"| \_x\|&#36;\\frac&#36; &lt;b&gt;\[red\] |" in Path("compare.md").read_text("utf-8")
    assert r">_x|$\frac$ &lt;b&gt;[red]</text>" in Path("compare.svg").read_text("utf-8")


def test_published_scores_stand_beside_ours(monkeypatch):
    for name in ("plot_intervals", "plot_profiles"):  # they show no published score
        monkeypatch.setattr(command, name, lambda *_: None)
    write_run("a", "One", 1, 10)
    Path("published.csv").write_bytes(
        "\ufeffEnv ID;source;score;steps\r\nOne;=paper;12.5;1e3\r\n;;;\r\nTwo;x;1;\r\n".encode()
    )
    assert read_references("published.csv")[0] == Reference("One", "=paper", 12.5, None, 1000)
    compare("--reference published.csv --output-filename compare.pdf")
    assert table() == {("One", "a"): ("10.0", "", "1"), ("One", "'=paper"): ("12.5", "", "")}
    assert Path("compare.pdf").read_bytes().startswith(b"%PDF")
    Path("published.csv").write_text("env_id;score\nOne;1,5")
    assert "line 2: score" in refusal(compare, "--reference published.csv")


@pytest.mark.parametrize("seed", range(3))
def test_the_statistics_match_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = ([rng.normal(shift + env, 1, 5 + env).round(1) for env in range(3)] for shift in (0.5, 0))

    def iqm(*scores, axis=-1):
        return stats.trim_mean(np.concatenate(scores, axis), 0.25, axis)

    def improvement(*scores, axis=-1):
        pairs = zip(scores[:3], scores[3:])
        return np.mean(
            [stats.mannwhitneyu(x, y, axis=axis, method="asymptotic")[0] / x.shape[-1] / y.shape[-1] for x, y in pairs],
            0,
        )

    for ours, theirs, methods in [
        (aggregates.interquartile_mean, iqm, [first]),
        (aggregates.probability_of_improvement, improvement, [first, second]),
    ]:
        samples = sum(methods, [])
        assert ours(*methods) == pytest.approx(theirs(*samples))
        interval = stats.bootstrap(samples, theirs, method="percentile", n_resamples=5000, rng=rng).confidence_interval
        assert aggregates.estimate("", "", ours, *methods).interval == pytest.approx(
            tuple(interval), abs=0.08 * (interval[1] - interval[0])
        )


def test_wandb_runs_and_their_histories_are_read_page_by_page(tmp_path):
    def run(seed, tag, length, state="finished"):
        history = [{"global_step": n + 1, "_runtime": n, RETURN: n + 1000 * seed} for n in range(length)]
        return {
            "config": {"env_id": "One", "exp_name": "a", "seed": seed},
            "tags": [tag],
            "state": state,
            "history": history,
        }

    others = [run(seed, "other", 1) for seed in range(60)]
    server = Wandb([run(1, "new", 10_050), *others, run(2, "new", 10_050), run(3, "new", 5, "crashed")])
    line = [
        "-m",
        "cleanrl_utils.compare",
        "--filters",
        "a?tag=new&cl=x",
        "--wandb-entity",
        "team",
        "--wandb-project-name",
    ]
    with serving(server) as address:
        variables = environment(**wandb_variables(address, tmp_path))
        assert "run-62: failed" in python(*line, "project", env=variables).stdout
        assert "team/misspelt" in python(*line, "misspelt", env=variables, status=2).stderr
    assert table()["One", "x"][::2] == ("11499.5", "2") and server.pages == 2
