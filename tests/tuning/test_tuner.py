"""Tuning, on a stand-in script whose scores are known."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, SCRIPTS, refusal, start, wait_for
from scipy import stats

from cleanrl_utils import tuner as command
from cleanrl_utils.base.errors import RunError
from cleanrl_utils.base.files import write_json
from cleanrl_utils.config.config_file import read_config
from cleanrl_utils.config.flags import field_types
from cleanrl_utils.store.events import EventWriter
from cleanrl_utils.store.resolve import parse_args, resolve_args
from cleanrl_utils.sweep.job import Job
from cleanrl_utils.tuner import Tuner
from cleanrl_utils.tuning import runner, space
from cleanrl_utils.tuning.objective import Objective
from cleanrl_utils.tuning.script import Script, flags_of

optuna = pytest.importorskip("optuna", reason="needs the tune extra")
from cleanrl_utils.tuning import search, verdict  # noqa: E402

RETURN = "charts/episodic_return"
MIXED = """
import gymnasium as gym

class Mixed(gym.Env):
    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Dict(gear=gym.spaces.Discrete(3), wheel=gym.spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}
"""
TUNER = ["-m", "cleanrl_utils.tuner", "--script", "toy.py"]


@pytest.fixture(autouse=True)
def toy_script(scratch_folder, monkeypatch):
    shutil.copy(ROOT / "tests/stand_in_script.py", "toy.py")
    for module in (runner, search):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)


def calls():
    text = Path("calls.jsonl").read_text() if Path("calls.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def trials():
    (path,) = Path("studies").glob("*/trials.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def tuner_over(xs, metric=RETURN, targets=None, **options):
    options = {"storage": None, "final_seeds": 0, "study_name": "s", "workers": 2} | options
    return Tuner("toy.py", metric, targets or {"A": None}, lambda trial: {"x": xs[trial.number]}, **options)


def tune(line):
    command.main(["--script", "toy.py", *shlex.split(line)])


def test_cleanrls_arguments_give_cleanrls_score(capsys):
    best = Tuner(
        script="toy.py",
        metric=RETURN,
        metric_last_n_average_window=3,
        direction="maximize",
        aggregation_type="min",
        target_scores={"A": [0, 10], "Big": [100, 2000]},
        params_fn=lambda trial: {"x": trial.suggest_categorical("ex", [2.0, 3.0]), "fancy": False, "widths": (8, 4)},
        pruner=optuna.pruners.MedianPruner(n_startup_trials=5),
        sampler=optuna.samplers.GridSampler({"ex": [2.0, 3.0]}),
        storage="sqlite:///mine.db",
        study_name="named",
        final_seeds=1,
        workers=2,
    ).tune(num_trials=9, num_seeds=2)
    assert best.params == {"ex": 2.0} and best.value == pytest.approx((0.95 * 900 + 0.1015 - 100) / 1900)
    assert len(optuna.load_study(study_name="named", storage="sqlite:///mine.db").trials) == 2  # the grid ran out
    ran = {(call["exp_name"], call["x"], call["seed"]) for call in calls() if call["seed"] < 100}
    assert ran == {("defaults", 0, 1), ("tuned", 2, 1)} and {call["seed"] for call in calls()} == {1, 101, 102}
    assert all(call["fancy"] is False and call["widths"] == ["8", "4"] for call in calls())
    assert read_config("studies/named/best.yaml") == {"x": "2.0", "fancy": "false", "widths": ["8", "4"]}
    assert "too few seeds for an interval" in capsys.readouterr().out


def test_a_poor_trial_is_pruned_while_it_trains_and_a_diverged_one_fails():
    Path("hold-4").touch()  # so it can only end by being stopped
    pruner = optuna.pruners.ThresholdPruner(lower=-1e9, upper=1e9)
    pruner.prune = lambda _, trial: trial.user_attrs["flags"]["x"] == 4 and trial.last_step == 5
    best = tuner_over([4, 13, 14, 2], "eval/episodic_return", pruner=pruner).tune(4, 2)
    assert [row["state"] for row in trials()] == ["pruned", "fail", "fail", "complete"] and best.number == 3
    assert "the loss became NaN" in trials()[1]["failure"] and "is nan" in trials()[2]["failure"]
    assert best.value == pytest.approx(9.1015) and sorted(best.intermediate_values) == list(range(1, 21))
    assert not any(psutil.pid_exists(call["pid"]) for call in calls())


def test_the_default_pruner_drops_what_is_below_the_median():
    best = tuner_over([2, 2.1, 2.2, 2.3, 2.4, 4, 1], workers=1).tune(7, 1)
    assert [row["state"] for row in trials()[5:]] == ["pruned", "complete"] and best.number == 6


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_a_trial_is_judged_by_its_latest_value(direction, sign):
    study = optuna.create_study(direction=direction, pruner=search.LatestBelowMedian())
    for level in range(5):
        values = dict.fromkeys(range(1, 11), sign * level)
        study.add_trial(optuna.trial.create_trial(value=sign * level, intermediate_values=values))
    trial, pruned = study.ask(), []
    for step, value in enumerate([0, 0, 0, 9, 2, 1, np.nan], 1):
        trial.report(sign * value, step)
        pruned.append(trial.should_prune())
    assert pruned == [False] * 5 + [True] * 2


ONE_TRIAL = "--num-trials 1 --num-seeds 1 --final-seeds 0 --study-name s"


def test_a_study_goes_on_only_with_its_own_environment_and_space():
    Path("robot.py").write_text("reward = 1")
    line = f"{ONE_TRIAL} --env-ids robot.py:Robot --studies-dir 'my 100% studies'"
    tune(f"{line} --space x=1,2")
    assert Path("my 100% studies/s/study.db").stat().st_size
    assert "the search space" in refusal(tune, f"{line} --space x=1,3 --num-trials 2")
    Path("robot.py").write_text("reward = 50")
    assert "code of the environments" in refusal(tune, f"{line} --space x=1,2 --num-trials 2") and len(calls()) == 1


def test_an_edit_while_a_study_runs_stops_it_and_so_does_another_space_from_python():
    def edits(trial):
        Path("robot.py").write_text(f"reward = {trial.number}")
        return {"x": trial.suggest_categorical("x", [1, 2])}

    def tuner(params_fn):
        return Tuner("toy.py", RETURN, {"robot:Robot": None}, params_fn, storage=storage, study_name="s", final_seeds=0)

    storage = optuna.storages.InMemoryStorage()
    Path("robot.py").write_text("reward = 0")
    assert "robot.py changed while" in refusal(tuner(edits).tune, 2, 1) and len(calls()) == 1
    Path("robot.py").write_text("reward = 0")
    assert "the search space" in refusal(tuner(lambda trial: {"x": trial.suggest_float("x", 1, 2)}).tune, 2, 1)


def test_two_tuners_on_one_storage_keep_their_own_trials():
    line = f"{ONE_TRIAL} --env-ids A --space x=1 learning-rate=0.1:0.9 --storage sqlite:///both.db --num-trials 2"
    Path("hold-1").touch()
    first = start(*TUNER, *line.split(), "--studies-dir", "first")
    wait_for(calls)
    os.kill(calls()[0]["pid"], signal.SIGSTOP)
    Path("hold-1").unlink()
    try:
        tune(line)
    finally:
        os.kill(calls()[0]["pid"], signal.SIGCONT)
    assert "Trial 0 scored" in first.communicate(timeout=120)[0] and first.returncode == 0
    ran = [(call["exp_name"], call["runs_dir"]) for call in calls()]
    assert ran == [("trial-0", "first/s/trials"), ("trial-1", "studies/s/trials")]
    assert calls()[0]["learning_rate"] != calls()[1]["learning_rate"]


def test_the_episodes_that_end_first_neither_score_nor_prune_a_run():
    job = Job(("x",), "A", 1, Path.cwd())
    folder = Path.cwd()
    write_json(folder / "config.json", {"env_id": "A", "exp_name": "a", "total_timesteps": 1500})
    write_json(folder / "summary.json", {"status": "finished", "global_step": 1500, "train_return": 0.25})
    job.set_state("finished", run_dir=str(folder))
    writer = EventWriter(folder, 0)
    for step in range(10, 1500, 10):
        writer.scalar(RETURN, 1, step)
    for step, value in [(1000, 0.5), (1300, 0.25)]:
        writer.scalar("charts/train_return", value, step)
    writer.close()
    metric = command._default_metric(Script("toy.py"), {"eval-episodes": 0})
    reading = Objective(metric, 50, "average", {"A": None}).read(job)
    assert reading.rungs == [None] * 6 + [0.5, 0.5, 0.25] and reading.score == 0.25


@pytest.mark.parametrize(
    ("name", "env_id", "searched"),
    [
        ("ppo_structured", "CartPole-v1", {"ent-coef"}),
        ("ppo_structured", "Pendulum-v1", {"init-logstd"}),
        ("ppo_structured", "mixed.py:Mixed", {"ent-coef", "init-logstd"}),
        ("ppo_qrnn", "PendulumNoVel-v1", {"init-logstd"}),
        ("ppo", "CartPole-v1", {"ent-coef"}),
        ("ppo_continuous_action", "Pendulum-v1", {"init-logstd"}),
    ],
)
def test_exploration_is_searched_by_the_tasks_actions(name, env_id, searched):
    Path("mixed.py").write_text(MIXED)
    script = Script(ROOT / f"cleanrl/{name}.py")
    script.flags = {flag.replace("_", "-") for flag in field_types(import_module(f"cleanrl.{name}").Args)}
    ranges = space.read_space(space.usual_space(script.flags, [], script.action_kinds({}, [env_id])))
    assert ranges.keys() & {"ent-coef", "init-logstd"} == searched


def test_minimize_takes_the_lowest_and_old_runs_do_not_stand_in_for_new_code():
    assert tuner_over([1, 3], direction="minimize").tune(2, 1).value == pytest.approx(6 * 21 / 40 + 0.101)
    Path("toy.py").write_text(Path("toy.py").read_text() + "# edited")
    assert "runs of other code" in refusal(tuner_over([1, 3]).tune, 2, 1)  # a new database, but the same folder


def test_a_killed_study_goes_on_and_no_run_is_repeated(capsys):
    line = [*TUNER, "--env-ids", "A", "--space", "x=1,2", "--num-trials", 3, "--num-seeds", 1, "--workers", 2]
    line += ["--final-seeds", 3, "--total-timesteps", 400, "--", "--no-fancy", "--note", "a $b"]
    holds = [Path("hold-1"), Path("hold-2")]
    for hold in holds:
        hold.touch()
    process = start(*line)
    wait_for(lambda: len(calls()) == 2)  # side by side
    process.kill()
    process.communicate()
    for hold in holds:
        hold.unlink()
    command.main(list(map(str, line[2:])))
    output = capsys.readouterr().out
    assert "2 were under way" in output and [row["state"] for row in trials()] == ["complete"] * 3
    assert sorted(call["exp_name"] for call in calls()) == [
        *["defaults"] * 3,
        "trial-0",
        "trial-1",
        "trial-2",
        *["tuned"] * 3,
    ]
    (config,) = Path("studies").glob("*/best.yaml")
    assert read_config(config) == {"x": "1", "fancy": "false", "note": "a $b", "total_timesteps": "400"}
    assert "| A | 9 ± 0.001 (n=3) | 10.0 ± 0.0 (n=3) |" in config.with_name("report.md").read_text("utf-8")
    assert "Tuned less defaults: +1 (95% interval +0.9977 to +1.002). The tuned settings are better." in output


def test_ctrl_c_stops_the_runs_and_fails_no_trial():
    Path("hold-1").touch()
    line = ["--env-ids", "A", "--space", "x=1", "--num-trials", "1", "--num-seeds", "1", "--final-seeds", "0"]
    process = start(*TUNER, *line)
    wait_for(calls)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "Traceback" not in output and not psutil.pid_exists(calls()[0]["pid"])
    Path("hold-1").unlink()
    tune(shlex.join(line))
    assert [row["state"] for row in trials()] == ["complete"]
    Path("toy.py").write_text(Path("toy.py").read_text() + "# edited")
    assert "the script's code" in refusal(tune, shlex.join(line))


def test_the_command_needs_only_a_script_and_environments(capsys):
    tune("--env-ids A Big --num-trials 1 --num-seeds 1 --final-seeds 0 --workers 2")
    assert "--space learning-rate=1e-4:5e-3:log\n" in capsys.readouterr().out
    assert 1e-4 <= calls()[-1]["learning_rate"] <= 5e-3
    assert float(trials()[0]["score"]) == pytest.approx(1)  # as good as the defaults, on both scales


@pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="needs the test cluster of .ci/with-slurm")
def test_trials_run_and_are_pruned_on_slurm(monkeypatch):
    monkeypatch.setattr("cleanrl_utils.sweep.slurm.POLL_SECONDS", 0.3)
    Path("hold-4").touch()
    options = {"pruner": optuna.pruners.ThresholdPruner(lower=0.5), "slurm": {"partition": "test", "time": "5"}}
    assert tuner_over([4, 1], **options).tune(2, 1).number == 1
    assert trials()[0]["state"] == "pruned" and len(list(Path("studies/s/logs").glob("*.slurm"))) == 2
    assert not any(psutil.pid_exists(call["pid"]) for call in calls())


def test_a_study_whose_trials_all_fail_stops_early():
    with pytest.raises(RunError, match="all [5-9] trials failed.*the loss became NaN"):
        tuner_over([13] * 50, workers=5).tune(50, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--env-ids A --script missing.py", "no script missing.py"),
        ("--env-ids Unknown", "there is no environment Unknown"),
        ("--env-ids A --metric charts/return", f"metrics are: {RETURN}"),
        ("--env-ids A --space learning-rat=1:2", "Did you mean learning-rate"),
        ("--env-ids A --space x=2:1", "LOW below HIGH"),
        ("--env-ids A --space x=0.0:1:log", "above 0"),
        ("--env-ids A --space x=0:1", "ambiguous"),
        ("--env-ids A --space x=1,2 -- --x 3", "both tuned"),
        ("--env-ids A -- --learning-rate 3", "left to tune"),
        ("--env-ids A -- --seed 3", "--start-seed"),
        ("--env-ids A --num-trials 0", "--num-trials"),
        ("--env-ids A --slurm-mem 1G", "--executor slurm"),
        ("--env-ids A B --target-scores A=0,1", "nothing for B"),
        ("--env-ids A --storage mine.db", "sqlite:///"),
    ],
)
def test_bad_input(line, cause):
    assert cause in refusal(tune, line if "--storage" in line else f"--storage sqlite:// {line}")


def test_bad_arguments_of_the_class():
    assert "each needs target_scores" in refusal(tuner_over, [], targets={"A": None, "B": [0, 1]})
    assert "two different numbers" in refusal(tuner_over, [], targets={"A": [1, 1]})
    assert "average, median, max, min" in refusal(tuner_over, [], aggregation_type="mode")


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_takes_every_point_of_its_usual_space(name, capsys):
    module = SCRIPTS[name]
    with pytest.raises(SystemExit):
        parse_args(module.Args, ["--help"])
    Path("help.py").write_text(f"print({capsys.readouterr().out!r})")
    script = Script("help.py")
    ranges = space.read_space(space.usual_space(script.flags, ["clip-coef"], ["continuous", "discrete"]))
    assert {"learning-rate", "gamma"} <= ranges.keys() and "clip-coef" not in ranges
    assert ("rnn-size" in ranges) == (name == "ppo_qrnn")
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(10):
        flags = space.suggest(ranges, study.ask())
        verdict.write_config(Path("best.yaml"), flags)
        for words in (script.command(flags, "x", Path("runs"))[2:], ["--config", "best.yaml"]):
            args = resolve_args(parse_args(module.Args, words), module.__file__)
            assert {flag: getattr(args, flag.replace("-", "_")) for flag in flags} == flags


def test_a_command_line_and_its_config_become_flags():
    Path("base.yaml").write_text("gamma: 0.9\nseed: 4\nnum_envs: 2\n")
    line = '--config base.yaml --num_envs=8 --no-cuda --sizes 8 4 --note 010 --rate -1e-3 --kwargs {"a":1}'
    expected = {"gamma": "0.9", "num-envs": 8, "cuda": False, "sizes": [8, 4], "note": "010", "rate": "-1e-3"}
    assert flags_of(line.split()) == expected | {"kwargs": {"a": 1}}


def test_the_verdict_matches_scipys_welch_test():
    rng = np.random.default_rng(0)
    for shift, word in [(0, "do not tell"), (9, "better"), (-9, "worse")]:
        tuned, defaults = rng.normal(shift, 3, 6).tolist(), rng.normal(0, 1, 4).tolist()
        low, high = stats.ttest_ind(tuned, defaults, equal_var=False).confidence_interval()
        text = verdict.conclusion(tuned, defaults, maximize=True)
        assert f"{low:+.4g} to {high:+.4g}" in text and word in text
    assert "better" in verdict.conclusion(tuned, defaults, maximize=False)
    assert verdict.conclusion([5, 5, 5], [5, 5, 5], True) == "Tuned less defaults: +0, on every seed."


def test_the_manuals_examples_run_on_the_stand_in():
    page = (ROOT / "docs/tune.md").read_text("utf-8")
    Path("cleanrl").mkdir()
    for name in ("ppo.py", "ppo_continuous_action.py"):
        shutil.copy("toy.py", Path("cleanrl", name))
    line = re.search(r"cleanrl_utils.tuner (.*)", page.replace("\\\n", ""))[1]
    command.main([*shlex.split(line), "--num-trials", "1", "--final-seeds", "0", "--total-timesteps", "200"])
    assert "learning_rate" in read_config(re.search(r"--config (\S+)", page)[1])
    code = re.search(r"```py\n(.*?)```", page, re.S)[1].replace("100_000", "200").replace("workers=2", "final_seeds=0")
    exec(code.replace("num_trials=20, num_seeds=2", "1, 1"), names := {})
    assert names["best"].value == pytest.approx(9.101 / 500 + 0.5)
    tables = space.USUAL, space.ATARI, space.RECURRENT, *space.EXPLORATION.values()
    assert all(f"`{text}`" in page for table in tables for text in table.values())
