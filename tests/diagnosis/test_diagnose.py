"""Diagnosis, on logs that are written to show one fault each. benchmark/diagnosis does the same with real training."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, only_run, python, refusal, tiny_run

from benchmark.diagnosis import BROKEN, HEALTHY
from cleanrl import ppo_replay
from cleanrl_utils import diagnose
from cleanrl_utils.diagnosis.checks import CHECKS, find
from cleanrl_utils.diagnosis.history import running_median
from cleanrl_utils.run.alerts import Alerts
from cleanrl_utils.store.events import EventWriter

UPDATES, BATCH = 40, 2000
CONFIG = {"env_id": "A", "exp_name": "a", "num_envs": 10, "num_steps": 200, "total_timesteps": UPDATES * BATCH}
CONFIG |= {"learning_rate": 1e-3, "ent_coef": 0.01, "vf_coef": 0.5, "norm_reward": True, "max_episode_steps": None}
RETURN, KL, EVALUATION = "charts/episodic_return", "losses/approx_kl", "eval/episodic_return"
# Each tag as a function of the share of the run that has passed.
SOUND = {
    RETURN: lambda t: 100 * min(1, 2 * t),
    EVALUATION: lambda t: 100,
    KL: lambda t: 0.01 * (1.01 - t),
    "losses/explained_variance": lambda t: min(0.9, 3 * t),
    "losses/entropy": lambda t: 0.69 - 0.3 * t,
    "losses/value_loss": lambda t: 0.1,
    "charts/rewarded_steps": lambda t: 1,
    "charts/reward_rms": lambda t: 1,
    "charts/simulator_share": lambda t: 0.25,
}
REPLAY = {"replayed_states": 1.0}
LENGTH, SATURATED, TOP = "charts/episodic_length", "charts/saturated_actions", "charts/top_advantage_share"
SURVIVES = {LENGTH: lambda t: min(1000, 4000 * t), EVALUATION: lambda t: 1000}


def rarely(then, otherwise):
    return lambda t: otherwise if round(t * UPDATES) % 5 else then


FAULTS = [
    ("only_stays_alive", "healthy_reward", SURVIVES | {RETURN: lambda t: min(1000, 7000 * t)}, {}),
    ("saturated_actions", "--bound-coef 0.01", {SATURATED: lambda t: 0.9, RETURN: lambda t: 100}, {"bound_coef": 0}),
    ("few_samples_dominate", "--num-envs", {TOP: rarely(0.2, 0.01), "charts/reward_rms": rarely(90, 1)}, {}),
    ("few_samples_dominate", "--num-envs", {TOP: lambda t: 0.9}, {}),
    ("steps_too_large", "--learning-rate 0.0003", {KL: lambda t: 1.5}, REPLAY),
    ("no_reward", "--final-entropy 0", {"charts/rewarded_steps": lambda t: 0}, REPLAY),
    ("evaluation_below_training", "lower --final-entropy", {EVALUATION: lambda t: 20}, REPLAY),
    ("steps_too_large", "--learning-rate 0.0003", {KL: lambda t: 0.5 if 0.5 < t < 0.7 else 0.01}, {}),
    ("steps_too_large", "--learning-rate 0.001", {KL: lambda t: 5 if t < 0.03 else 0.01}, {"learning_rate": 0.1}),
    ("steps_too_large", "--learning-rate 0.001", {"charts/kl_brake": lambda t: 0.05}, {"learning_rate": 0.1}),
    ("steps_too_small", "--learning-rate 0.0003", {KL: lambda t: 1e-7}, {"learning_rate": 1e-6}),
    ("no_reward", "--ent-coef 0.03", {"charts/rewarded_steps": lambda t: 0, KL: lambda t: 0}, {}),
    ("constant_return", "shape its reward", {RETURN: lambda t: -200}, {"noise": 0}),
    ("no_episode_ended", "--max-episode-steps", {RETURN: None}, {}),
    ("unscaled_rewards", "--norm-reward", {"losses/value_loss": lambda t: 2000}, {"norm_reward": False}),
    ("unscaled_rewards", "--norm-reward", {"charts/reward_rms": lambda t: 1e-6}, {"norm_reward": False}),
    ("critic_explains_nothing", "memory", {"losses/explained_variance": lambda t: 0.02}, {}),
    ("critic_explains_nothing", "--vf-coef 0.5", {"losses/explained_variance": lambda t: 0.5}, {"vf_coef": 0}),
    ("entropy_collapsed", "--ent-coef 0.01", {"losses/entropy": lambda t: 0.69 * 1e-8**t}, {"ent_coef": -1}),
    (
        "entropy_collapsed",
        "--ent-coef 0.03",
        {"losses/entropy": lambda t: 0.69 * 1e-8**t, RETURN: lambda t: 100},
        {},
    ),
    ("entropy_collapsed", "--init-logstd", {"charts/policy_std": lambda t: 0.007}, {}),
    ("entropy_never_fell", "--ent-coef 0.01", {"losses/entropy": lambda t: 0.69}, {"ent_coef": 5}),
    ("entropy_never_fell", "--anneal-std", {"charts/policy_std": lambda t: 1 + t}, {"anneal_std": False}),
    ("return_fell", "--learning-rate", {RETURN: lambda t: 400 * t * (1 - t)}, {}),
    ("still_rising", "--total-timesteps 200000", {RETURN: lambda t: 100 * t}, {}),
    ("evaluation_below_training", "--no-deterministic", {EVALUATION: lambda t: 20}, {}),
    ("run_failed", "NaN", {}, {"status": "failed"}),
]
LOOKALIKES = {
    "sound": ({}, {}),
    "staying alive is the task": (SURVIVES | {RETURN: lambda t: min(1000, 4000 * t)}, {}),
    "the best actions are at the bounds": ({SATURATED: lambda t: 0.95}, {}),
    "a rare slip on a solved task": ({TOP: lambda t: 0.9 if t > 0.5 else 0.01}, {}),
    "one huge reward": ({TOP: lambda t: t == 0.5, "charts/reward_rms": lambda t: 1 + 90 * (t == 0.5)}, {}),
    "one odd update": ({KL: lambda t: 3 if t == 0.5 else 0.01}, {}),
    "RPO's noise": ({KL: lambda t: 2}, {"rpo_alpha": 0.5}),
    "many actions": ({KL: lambda t: 0.3}, {"kl_limit": 0.3}),
    "a replayed critic's long steps": ({KL: lambda t: 0.65}, REPLAY),
    "a steered entropy with a wide Gaussian": ({"charts/policy_std": lambda t: 1 + t}, REPLAY),
    "a steered entropy with a narrow one": ({"charts/policy_std": lambda t: 0.007}, REPLAY),
    "large rewards, scaled": ({"charts/reward_rms": lambda t: 1e6}, {}),
    "a Gaussian's entropy passes 0": ({"losses/entropy": lambda t: 1.4 - 8 * t}, {}),
    "a solved task": ({"losses/explained_variance": lambda t: -1, "losses/entropy": lambda t: 0.001}, {"noise": 0}),
    "sure after it has learned": (
        {"losses/entropy": lambda t: 0.69 if t < 0.42 else 0.01, RETURN: lambda t: min(100, 400 * t)},
        {},
    ),
    "nothing left to explain": ({"losses/explained_variance": lambda t: 0.8 if t < 0.2 else -1}, {}),
    "a flat and noisy return": ({RETURN: lambda t: 0, EVALUATION: lambda t: 0}, {"noise": 100}),
    "rising, but not at its end": ({RETURN: lambda t: 100 * t}, {"status": "running"}),
    "an undefined explained variance": ({"losses/explained_variance": lambda t: np.nan}, {}),
}


def write_run(tags, changes, seed=0):
    folder, rng, tags = Path(f"run-{seed}"), np.random.default_rng(seed), SOUND | tags
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    summary = {"status": changes.get("status", "finished"), "global_step": UPDATES * BATCH}
    (folder / "summary.json").write_text(json.dumps(summary))
    writer = EventWriter(folder, 0)
    for tag, value in tags.items():
        count = {RETURN: 400, LENGTH: 400, EVALUATION: 10}.get(tag, UPDATES)
        for index in range(1, count + 1 if value else 0):
            noise = rng.normal(0, changes.get("noise", 5)) if tag in (RETURN, EVALUATION) else 0
            step = index if tag == EVALUATION else index * UPDATES * BATCH // count
            writer.scalar(tag, value(index / count) + noise, step)
    writer.close()
    return str(folder)


@pytest.mark.parametrize(("name", "advice", "tags", "changes"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_is_the_only_finding(name, advice, tags, changes):
    (finding,) = find(diagnose.read_history(write_run(tags, changes)))
    assert finding.id == name and advice in finding.advice and any(map(str.isdigit, finding.evidence))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_fault_is_no_finding(name):
    for seed in range(20 if "noisy" in name else 1):
        assert find(diagnose.read_history(write_run(*LOOKALIKES[name], seed))) == []


def test_the_command(capsys):
    folder = write_run({KL: lambda t: 1e-7}, {})
    (finding,) = json.loads(python("-m", "cleanrl_utils.diagnose", folder, "--json").stdout)["findings"]
    assert list(finding) == ["id", "evidence", "advice"] and "1e-07" in finding["evidence"]
    diagnose.main(diagnose.Args(run_dir=f"{folder}/config.json"))
    words = " ".join(capsys.readouterr().out.split())
    assert finding["evidence"] in words and "time in the simulator 25% 25%" in words
    assert "there is no" in refusal(diagnose.read_history, "nowhere")
    assert f"newest in it is {folder}" in refusal(diagnose.read_history, ".")


def alerts_from(values, capsys, first=1, episodes=9):
    alerts = Alerts(CONFIG)
    for update in range(first, UPDATES + 1):
        alerts.check(update * BATCH, values(update), episodes)
    return capsys.readouterr().err.splitlines()


def test_an_alert_is_shown_once_and_soon(capsys):
    (line,) = alerts_from(lambda update: {KL: 0.5 if update >= 10 else 0.01}, capsys)
    assert line.startswith("Warning at step 22,000: The steps are too large") and "--learning-rate" in line
    (line,) = alerts_from(lambda update: {KL: 0.01}, capsys, episodes=0)
    assert line.startswith("Warning at step 22,000: No episode has ended")


def test_a_first_reward_may_be_late_and_a_resumed_run_is_not_judged_by_its_tail(capsys):
    assert not alerts_from(lambda update: {"charts/rewarded_steps": update > 8}, capsys)
    assert not alerts_from(lambda update: {"charts/rewarded_steps": 0, KL: 1e-6}, capsys, first=25, episodes=0)


def test_a_real_run_warns_on_its_console_and_diagnose_agrees(capsys):
    folder = tiny_run(env_id="Counter-v0", env_kwargs={"pay": 0, "length": 4})
    (finding,) = find(diagnose.read_history(str(folder)))
    assert finding.id == "no_reward" and capsys.readouterr().err.count(finding.evidence) == 1


def test_ppo_replay_on_its_defaults_gets_no_warning(capsys):
    ppo_replay.train(ppo_replay.Args(env_id="Pendulum-v1", total_timesteps=6144, eval_episodes=1))
    assert "Warning" not in capsys.readouterr().err
    run = diagnose.read_history(str(only_run()))
    assert running_median(run.values(KL)).max() > 0.15, "a limit meant for PPO would have been passed"


def test_the_running_median_matches_numpys():
    values = np.random.default_rng(0).normal(size=12)
    assert running_median(values).tolist() == [np.median(values[first : first + 3]) for first in range(10)]
    assert [len(running_median(values[:count])) for count in range(4)] == [0, 0, 0, 1]


def test_the_published_counts_are_those_of_the_results():
    rows = list(csv.DictReader((ROOT / "benchmark/results/diagnosis.csv").read_text("utf-8").splitlines()))
    assert [tuple(row.values())[:5] for row in rows] == [tuple(map(str, case)) for case in (*BROKEN, *HEALTHY)]
    assert len({case.expected for case in BROKEN}) == len(CHECKS) - 1  # all but run_failed
    found = sum(row["expected"] in row["findings"].split() for row in rows[: len(BROKEN)])
    clean = sum(not row["findings"] and row["warnings"] == "0" for row in rows[len(BROKEN) :])
    page = (ROOT / "docs/diagnose.md").read_text("utf-8")
    assert f"**{found} of {len(BROKEN)}**" in page and f"**{clean} of {len(HEALTHY)}**" in page
