"""The figures that the manual works out from a study, on made-up rows with known answers."""

import importlib

import numpy as np
import pytest
from helpers import ROOT


@pytest.fixture
def findings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    return importlib.import_module("studies.findings")


def test_the_ablation_recovers_each_effect_whatever_the_others_are(findings):
    from studies import ABLATION, CHOICES, seeds_of

    effects = np.random.default_rng(0).normal(0, 10, len(CHOICES))
    scores = {label: 100 + effects @ list(map(int, label)) for label in ABLATION}
    rows = [{"env_id": "A", "label": label, "train_return": score} for label, score in scores.items()]
    assert findings.main_effects(rows, "A") == pytest.approx(100 * effects / max(scores.values()))
    for label, command in ABLATION.items():
        assert command.endswith(" ".join(on if digit == "1" else off for digit, (_, on, off) in zip(label, CHOICES)))
    assert (seeds_of("ablation")[0], seeds_of("mujoco")) == (101, range(1, 6))


def test_a_suites_mean_compares_only_the_finished_tasks(findings):
    runs = [("A", 10, "finished"), ("A", 30, "finished"), ("B", 100, "finished"), ("C", 1, "interrupted")]
    rows = [dict(zip(("env_id", "train_return", "status"), run)) for run in runs]
    assert findings.suite_mean(rows, {"A": 30, "B": 50, "C": 900}) == (
        "Over 2 of the 3 tasks, our mean is **60** and CleanRL's is 40. Ours is the higher score on 1 of them.\n"
    )


def test_sac_is_compared_by_evaluation_returns(findings):
    rows = [{"env_id": "A", "train_return": 10, "eval_return": 70, "status": "finished"}]
    assert findings.suite_mean(rows, {"A": 50}, "SAC", "eval_return") == (
        "Over 1 of the 1 tasks, our mean is **70** and SAC's is 50. Ours is the higher score on 1 of them.\n"
    )


def test_every_task_beside_sac_has_a_published_score(findings):
    from studies import pages

    gymnasium, tuning, held_out = map(pages.published_sac, pages.BESIDE_SAC)
    assert gymnasium["HalfCheetah-v4"] == 11320.9 and not tuning.keys() & held_out.keys()
    suite = tuning | held_out
    assert len(suite) == 27 and round(sum(suite.values()) / 27) == 707  # pytorch_sac's mean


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


def test_the_race_gives_each_of_our_scripts_its_own_steps(findings, tmp_path):
    from studies import OWN_STEPS, STUDIES, runner

    assert all(label in STUDIES[name].arms and env in STUDIES[name].env_ids for name, label, env in OWN_STEPS)
    for label, steps in (("main script", "5400000"), ("SBX SAC", "1000000")):
        command = runner.job_of("replay-race", label, "HalfCheetah-v4", 1, tmp_path).command
        assert command[command.index("--total-timesteps") + 1] == steps


def test_one_mean_can_span_several_studies(findings, tmp_path, monkeypatch):
    from studies import pages

    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    for name, task, score in (("tuning", "walker-run", 100), ("held-out", "walker-walk", 1000)):
        rows = f"env_id,status,eval_return\ndm_control/{task}-v0,finished,{score}\n"
        (tmp_path / f"replay-dm-{name}.csv").write_text(rows)
    assert pages.mean_block("replay-dm-tuning replay-dm-held-out") == (  # SAC has 739.2 and 905.2
        "Over 2 of the 27 tasks, our mean is **550** and SAC's is 822. Ours is the higher score on 1 of them.\n"
    )


def test_an_additions_worth_is_taken_between_runs_of_one_task_and_seed(findings):
    scores = {
        ("defaults", "A"): [200, 100, 150],
        ("without", "A"): [100, 120],  # losses of 50 and -10 per cent, and the third seed has no partner
        ("defaults", "B"): [-10],
        ("without", "B"): [-16],  # a loss of 60 per cent, though the scores are negative
    }
    rows = [
        {"label": label, "env_id": env_id, "seed": seed, "train_return": score, "status": "finished"}
        for (label, env_id), seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]
    rows.append({"label": "without", "env_id": "A", "seed": 2, "train_return": 0, "status": "interrupted"})
    assert findings.worth_table(rows, ["defaults", "without", "not run"]).rows == [["without", "+40 ± 20", "2", "1"]]
