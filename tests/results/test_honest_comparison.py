"""Comparisons that would mislead, and the figures and tables for a paper."""

import csv
import hashlib
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal
from scipy import stats
from test_compare import RETURN, compare, no_plots, table, write_run  # noqa: F401

from cleanrl_utils.base.markup import latex_text
from cleanrl_utils.results import aggregates
from cleanrl_utils.results.look import LookArgs
from cleanrl_utils.results.plots import line_of
from cleanrl_utils.results.records import make_curve
from cleanrl_utils.results.reference import read_references
from cleanrl_utils.store.events import EventWriter

quick = pytest.mark.usefixtures("no_plots")


def rows(name):
    return list(csv.DictReader(Path(name).read_text("utf-8").splitlines()))


def add_to_summary(folder, **more):
    path = folder / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | more))


@quick
def test_a_learner_that_stops_falling_ranks_first(capsys):
    for seed in range(5):
        for name, last_fall, length, evaluation in [("fast", 6000, 40, 1000), ("slow", 24_000, 60, 150)]:
            folder = write_run(name, "One", seed, 0, steps=24_576)
            next(folder.glob("events.*")).unlink()
            writer = EventWriter(folder, 0)
            for step in range(50, last_fall, 50):
                writer.scalar(RETURN, length + seed, step)
            writer.close()
            add_to_summary(folder, eval_return=evaluation - seed)
    compare()
    output = capsys.readouterr().out
    assert "42.0 ± 1.6 (n=5, stale)" in output and "998.0 ± 1.6 (n=5)" in output and "62.0 ± 1.6 (n=5) " in output
    assert re.search(r"slow over fast +0\.000 +needs more seeds", output) and "0.000 to 0.000" not in output
    assert [(row["mean"], row["eval_mean"], row["stale"]) for row in rows("compare.csv")] == [
        ("42.0", "998.0", "True"),
        ("62.0", "148.0", "False"),
    ]
    improvement = rows("compare-aggregates.csv")[-1]
    assert (improvement["estimate"], improvement["eval_estimate"]) == ("1.0", "0.0")  # the first is as released
    assert r"$42.0 \pm 1.6$$^\dagger$" in Path("compare-table.tex").read_text("utf-8")


@quick
def test_too_few_seeds_give_no_interval(capsys):
    for seed in range(2):
        write_run("a", "One", seed, seed)
    compare()
    assert "too few seeds for an interval" in capsys.readouterr().out
    assert [(row["low"], row["high"]) for row in rows("compare-aggregates.csv")] == [("", "")]


@quick
@pytest.mark.parametrize("told_by", ["summary", "copy"])
def test_seeds_from_before_and_after_an_edit_are_not_averaged(told_by, capsys):
    hashes = []
    for seed, code in enumerate(["loss = 1", "loss = 2"]):
        folder = write_run("mine", "One", seed, 10 * seed)
        hashes.append(hashlib.sha256(code.encode()).hexdigest())
        if told_by == "copy":
            (folder / "mine.py").write_text(code)
        else:
            add_to_summary(folder, script_sha256=hashes[-1])
    assert set(compare().labels) == {f"mine (code={digits[:7]})" for digits in hashes}
    assert "The code differs" in capsys.readouterr().out
    compare("--ignore code")
    assert table()["One", "mine"][::2] == ("5.0", "2") and "The code differs" in capsys.readouterr().out


@quick
def test_an_edited_environment_is_noticed_within_a_curve_and_between_curves(capsys):
    for seed, name, code in [(1, "a", "1"), (2, "a", "2"), (1, "b", "2")]:
        add_to_summary(write_run(name, "robot.py:Robot", seed, 10, wrappers={}), env_sha256=code * 64)
    add_to_summary(write_run("c", "robot.py:Robot", 1, 10, wrappers={"noise:Noise": {}}), env_sha256="3" * 64)
    add_to_summary(write_run("b", "robot.py:Robot", 2, 10, "failed", wrappers={}), env_sha256="0" * 64)
    assert compare().labels == ["a (env_code=1111111)", "a (env_code=2222222)", "b", "c"]
    assert compare("--ignore env_code").labels == ["a", "b", "c"] and capsys.readouterr()
    compare("--filters a?env_code=1111111 b")
    assert "scores of different tasks" in capsys.readouterr().out
    compare("--filters a?env_code=2222222 b c")
    assert "code differs" not in capsys.readouterr().out


@quick
def test_a_runs_own_score_counts_and_not_that_of_the_episodes_which_ended_first():
    add_to_summary(write_run("a", "One", 1, 10), train_return=0.5)
    add_to_summary(write_run("b", "One", 1, 10), train_return=None)
    comparison = compare()
    assert comparison.cells["One", "a"][0].score == 0.5 and comparison.is_stale("One", "b")


@quick
def test_a_filter_over_two_settings_is_split(capsys):
    for stamp, rate in enumerate([1e-3, 3e-4]):
        write_run("my_ppo", "One", 1, 10, stamp=stamp, learning_rate=rate, track=bool(stamp))
    assert compare("--filters my_ppo?cl=Mine").labels == ["Mine (learning_rate=0.0003)", "Mine (learning_rate=0.001)"]
    assert "differ in learning_rate. " in capsys.readouterr().out


@quick
@pytest.mark.parametrize("recorded", [True, False], ids=["today's runs", "released runs"])
def test_an_automatic_flag_is_one_curve_whatever_it_became(recorded):
    for env_id, gamma in [("Pendulum", 0.99), ("Hopper", 0.995)]:
        write_run("a", env_id, 1, 10, gamma=gamma, **{"automatic": {"gamma": gamma}} if recorded else {"anneal_std": 1})
        write_run("a", env_id, 1, 20, stamp=2, gamma=0.9, **{"automatic": {}} if recorded else {"anneal_std": 1})
    comparison = compare()
    assert comparison.labels == ["a (gamma=auto)", "a (gamma=0.9)"] and len(comparison.cells) == 4
    assert [row["estimate"] for row in rows("compare-aggregates.csv")] == ["0.0", "1.0", "1.0"]


@quick
def test_a_run_from_before_a_flag_had_it_off():
    write_run("a", "One", 1, 10, runs_dir="runs")
    write_run("a", "One", 2, 10, runs_dir="runs", kl_limit=0.0, centre_rewards=False, automatic={})
    write_run("a", "One", 3, 10, runs_dir="runs", kl_limit=0.03, centre_rewards=False, automatic={"kl_limit": 0.03})
    assert {label: len(curves) for (_, label), curves in compare().cells.items()} == {
        "a (kl_limit=auto)": 1,
        "a (kl_limit=0)": 2,
    }


@quick
def test_linked_run_folders_are_read_once(capsys):
    write_run("a", "One", 1, 10).rename("elsewhere")
    for name, target in [("first", "elsewhere"), ("again", "elsewhere"), ("circle", "runs"), ("broken", "gone")]:
        Path("runs", name).symlink_to(Path(target).absolute())
    compare()
    output = capsys.readouterr().out
    assert table()["One", "a"][::2] == ("10.0", "1") and "broken: it links to nothing" in output
    assert "repeats" not in output


def test_the_statistics_of_many_seeds_take_little_memory():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 750))
    tracemalloc.start()
    low, high = aggregates.estimate("", "", aggregates.probability_of_improvement, first, second).interval
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and low < stats.mannwhitneyu(first[0], second[0])[0] / 750**2 < high


def test_a_point_that_may_separate_thousands_is_refused():
    Path("german.csv").write_text("env_id;score;steps\nHalfCheetah-v4;2.242;500.000\n")
    assert "steps is 500.000, which is ambiguous" in refusal(read_references, "german.csv")
    Path("plain.csv").write_text("env_id,score,steps\nHalfCheetah-v4,\N{MINUS SIGN}2.242,5e5\n", "utf-8")
    assert read_references("plain.csv")[0][2:] == (-2.242, None, 500_000)


def test_the_summaries_and_the_profile_match_their_definitions():
    scores = [np.array([0.0, 0.5, 1.6]), np.array([0.2]), np.array([0.9, 1.1])]
    assert aggregates.median(scores) == pytest.approx(0.7) and aggregates.mean(scores) == pytest.approx(1.9 / 3)
    assert aggregates.optimality_gap(scores) == pytest.approx((0.5 + 0.8 + 0.05) / 3)
    assert aggregates.performance_profile(scores, np.array([-1, 0.5, 1])) == pytest.approx([1, 4 / 9, 5 / 18])


def test_the_bands_and_the_smoothing():
    heights = [1, 2, 4, 8, 10]
    curves = [make_curve([(step, step, height + step) for step in range(1, 101)], RETURN) for height in heights]
    reach = {"std": stats.tstd(heights), "sem": stats.sem(heights)}
    for band, edges in {**{name: [5 - r, 5 + r] for name, r in reach.items()}, "range": [1, 10]}.items():
        line = line_of(curves, "steps", LookArgs(band=band, smooth=0.2))  # a centred average leaves a line alone
        np.testing.assert_allclose(line.edges - line.x, np.outer(edges, np.ones(100)))
    interval = stats.bootstrap([heights], np.mean, method="percentile", rng=np.random.default_rng(0))
    assert line_of(curves, "steps", LookArgs(band="ci")).edges[:, 0] - 1 == pytest.approx(
        interval.confidence_interval, abs=0.3
    )
    assert line_of(curves[:4], "steps", LookArgs(band="ci")).edges is None
    assert line_of(curves[:1], "steps", LookArgs()).edges is None
    jagged = make_curve([(step, step, (-1) ** step) for step in range(1, 101)], RETURN)
    assert abs(line_of([jagged], "steps", LookArgs(smooth=0.2)).mean[10:-10]).max() == pytest.approx(1 / 21)


def test_the_files_for_a_paper():
    for seed in range(5):
        write_run("a", "One_1", seed, 10 + seed), write_run("b", "One_1", seed, 20 + seed)
    compare(r"--output-filename f.pdf --size 3.25 2 --math --labels '$\epsilon=0.1$ & 5%' '\input{x}_#'")
    for name in ("f", "f-time", "f-intervals", "f-profile"):
        data = Path(f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in data and b"/Type3" not in data
    assert b"/MediaBox [ 0 0 234 144 ]" in Path("f.pdf").read_bytes()
    latex = Path("f-table.tex").read_text("utf-8")
    assert r"Environment & $\epsilon=0.1$ \& 5\% & \textbackslash{}input\{x\}\_\# \\" in latex
    assert r"One\_1 & $12.0 \pm 1.6$ & $22.0 \pm 1.6$ \\" in latex
    last = rows("f-curves.csv")[-1]
    assert float(last["step"]) == pytest.approx(1500, abs=10) and float(last["mean"]) == pytest.approx(22, abs=1)
    assert float(last["high"]) - float(last["mean"]) == pytest.approx(stats.tstd(range(5)))


def test_latex_text():
    assert latex_text("[a]--b\n$x^2$ γ") == r"{[}a{]}-{}-b \$x\textasciicircum{}2\$ $\gamma$"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--smooth 5", "from 0 to 1"),
        ("--size 800 600", "inches"),
        ("--labels x y", "needs 1 different"),
        ("--math --labels $x", "no partner"),
        (r"--math --labels '$\input{x}$'", "cannot draw"),
        ("--ignore gama", "Did you mean gamma"),
        ("--rank-by evaluation", "no final evaluation"),
        ("--target-scores One=1", "two different numbers"),
    ],
)
def test_bad_input(line, cause):
    write_run("a", "One", 1, 10, gamma=0.9)
    assert cause in refusal(compare, line) and not list(Path().glob("compare*"))
