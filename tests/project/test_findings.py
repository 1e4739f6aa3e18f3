"""The figures that the manual works out from a study, on made-up rows with known answers."""

import importlib
import json
import sys

import pytest
from helpers import ROOT


@pytest.fixture
def findings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    return importlib.import_module("studies.findings")


@pytest.fixture
def report(findings, monkeypatch, tmp_path):
    module = importlib.import_module("report")
    monkeypatch.setattr(module, "RESULTS", tmp_path)
    return module


def store(report, name, *runs):
    rows = [
        {"label": label, "env_id": env_id, "seed": seed, "status": status, "steps": 1000}
        | {"train_return": score, "eval_return": 2 * score}
        for seed, (label, env_id, status, score) in enumerate(runs)
    ]
    importlib.import_module("studies.rows").write_rows(report.RESULTS / f"{name}.csv", rows)


def test_a_suites_mean_compares_only_the_finished_tasks(findings):
    runs = [("A", 10, "finished"), ("A", 30, "finished"), ("B", 100, "finished"), ("C", 1, "interrupted")]
    rows = [dict(zip(("env_id", "train_return", "status"), run)) for run in runs]
    assert findings.suite_means(rows, {"A": 30, "B": 50, "C": 900}, "train_return") == (2, 60, 40, 1)


def test_sac_is_compared_by_evaluations_and_the_panels_tasks_count_as_tuned_on(report):
    scores = {"walker-stand": 50, "walker-walk": 500}
    store(report, "replay-dm", *(("defaults", f"dm_control/{t}-v0", "finished", s) for t, s in scores.items()))
    means = report.suite_means("replay-dm")
    assert means["all tasks"][:2] == (2, 550) and means["tasks not tuned on"] == (1, 1000, 905.2, 1)
    suite = [report.SAC_SCORES[env_id] for env_id in report.STUDIES["replay-dm"].env_ids]
    assert len(suite) == 27 and round(sum(suite) / 27) == 707  # pytorch_sac's mean


def test_only_a_whole_suite_is_a_headline(report):
    runs = [("defaults", env_id, "finished", 100) for env_id in report.STUDIES["dm-suite"].env_ids]
    store(report, "dm-suite", *runs[1:])
    assert report.headline_scores() == []
    store(report, "dm-suite", *runs)
    assert "| 100 (one seed) | 215" in report.headline_block("")


def test_dm_control_is_compared_by_training_returns(report):
    store(report, "dm-suite", ("defaults", "dm_control/pendulum-swingup-v0", "finished", 100))
    assert report.suite_means("dm-suite") == {"all tasks": (1, 100, 242.81, 0)}


def test_a_table_needs_a_run_of_ours_and_a_stopped_seed_does_not_join_finished_ones(report):
    store(report, "baselines", ("Stable-Baselines3", "HalfCheetah-v4", "finished", 1))
    assert "|" not in report.scores_block("baselines") + report.race_block("baselines")
    runs = [("Hopper-v4", "finished", 3000), ("Hopper-v4", "interrupted", 10), ("Ant-v4", "interrupted", 20)]
    store(report, "mujoco", *(("defaults", *run) for run in runs))
    assert report.score_table("mujoco", report.results_of("mujoco")).rows == [
        ["Hopper-v4", "1,000", "1", "3000.0", "6000.0", "2383"],
        ["Ant-v4", "1,000 (stopped)", "1", "20.0", "40.0", ""],
    ]
    assert [row[1] for row in report.headline_scores()] == ["3,000 (one seed)"]


def test_the_race_counts_from_launch_to_where_the_mean_curve_meets_the_peers_final_return(findings):
    rows, curves = [], []
    runs = [("peer", 1, 100, 98, 2), ("ours", 1, 300, 8, 3), ("ours", 2, 500, 8, 3), ("ours", 3, 9000, 1, "")]
    for label, seed, final, seconds, launch in [*runs, ("slow", 1, 99, 5, 1)]:
        key = {"label": label, "seed": seed}
        rows.append(key | {"status": "finished", "steps": 8000, "train_return": final, "launch_seconds": launch})
        curves += [key | {"step": 8000 * x, "seconds": seconds * x, "return": final * x} for x in (0, 1)]
    assert findings.race_table(rows, curves, "peer", ["ours", "slow"]).rows == [
        ["peer", "1", "8,000", "100.0", "1.0"],
        ["ours", "2", "2,000", "5.0", "20.0"],
        ["slow", "1", "not reached", "", ""],
    ]


def test_the_clock_table_shows_evaluations_of_finished_runs(findings):
    columns = "label", "status", "steps", "wall_seconds", "eval_return"
    runs = [("ours", "finished", 1000, 590, 10), ("ours", "finished", 3000, 600, 40), ("peer", "interrupted", 9, 9, 9)]
    rows = [dict(zip(columns, run), env_id="A", train_return=-1) for run in runs]
    assert findings.clock_table(rows, ["A"], ["ours", "peer"]).rows == [
        ["A", "ours", "2,000", "595", "25", "10, 40"],
        ["A", "peer", "", "", "not run", ""],
    ]


def test_the_race_gives_each_of_our_scripts_its_own_steps(findings):
    import study

    for label, steps in (("main script", "5400000"), ("SBX SAC", "1000000")):
        command = study.command_of("replay-race", label, "HalfCheetah-v4")
        assert command[command.index("--total-timesteps") + 1] == steps


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_survey_stops_at_a_command_that_fails(report):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        report.commands.measure([sys.executable, "-c", "1 / 0"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_speeds_are_compared_round_by_round_and_name_their_processor(report):
    def rounds(*speeds):
        return [{"steps": speed, "seconds": 1, "megabytes": 7} for speed in (1, *speeds)]  # the first is the warm-up

    entry = {"processor": "Abacus", "contenders": {"ours": rounds(80, 90, 40), "SB3": rounds(10, 30, 10)}}
    assert "|" not in report.training_block("")
    (report.RESULTS / "speed.json").write_text(json.dumps({"peers HalfCheetah-v4": entry}))
    assert "| 4.00 (3.00 to 8.00) | 7 / 7 |" in report.training_block("") and "on Abacus." in report.training_block("")
    assert "4.0 times Stable-Baselines3's defaults" in report.headline_block("")
    with pytest.raises(report.speed.UsageError, match="another processor"):
        report.speed.main(report.speed.Args(out=str(report.RESULTS / "speed.json")))
