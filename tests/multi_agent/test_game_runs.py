"""Learning on games with known answers, and the commands as a user runs them."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_one_clean_curve, checkpoint_of, python, refusal, same_weights, scalars, summary_of
from helpers import tiny_run as tiny_run_of

pettingzoo = pytest.importorskip("pettingzoo", reason="needs the multi-agent extra")
pytest.importorskip("mpe2", reason="needs the multi-agent extra")

import small_games  # noqa: E402

from cleanrl import ppo, ppo_structured  # noqa: E402
from cleanrl import ppo_multi_agent as script  # noqa: E402
from cleanrl_utils import evaluate, export, render  # noqa: E402
from cleanrl_utils.base.errors import RunError  # noqa: E402
from cleanrl_utils.tuning.script import Script  # noqa: E402
from cleanrl_utils.tuning.space import usual_space  # noqa: E402

SCRIPT = ROOT / "cleanrl/ppo_multi_agent.py"
NIM, SIGNAL, ROLES = (f"{small_games.__file__}:{name}" for name in ("Nim", "Signal", "Roles"))
QUICK = {"num_envs": 16, "num_steps": 16, "num_minibatches": 2, "hidden_sizes": (32,), "learning_rate": 0.01}
QUICK |= {"num_threads": 1, "cuda": False, "eval_episodes": 20}


def tiny_run(env_id, **changes):
    return tiny_run_of(script, **{"env_id": env_id, "hidden_sizes": (8,)} | changes)


def learn(env_id, steps, **changes):
    return script.train(script.Args(env_id=env_id, total_timesteps=steps, **QUICK | changes))


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    return Path(learn(NIM, 16_384, runs_dir=str(tmp_path_factory.mktemp("nim")), eval_interval=8192)["run_dir"])


@pytest.mark.parametrize(("critic", "unit", "offset"), [(None, 1.0, 0.0), ("own", 1e-4, -3e-4)])
def test_a_speaker_and_a_listener_agree_on_a_code_in_any_unit(critic, unit, offset, capsys):
    summary = learn(SIGNAL, 6144, critic=critic, env_kwargs={"unit": unit, "offset": offset}, log_info=("goal",))
    assert summary["eval_return"] == pytest.approx(unit + offset) and summary["eval_success_rate"] == 1
    assert 0.3 < np.mean([value for _, value in scalars(Path(summary["run_dir"]), "info/goal")]) < 0.7
    said = capsys.readouterr().out
    assert "one for speaker; one for listener" in said and ("IPPO" if critic else "MAPPO") in said


def test_box_and_discrete_teams_learn_and_ids_let_one_policy_take_two_roles():
    policy = script.load_policy(learn(ROLES, 6144, critic_only_keys=("secret",))["run_dir"])
    first, second, switch = (policy.act({"bias": np.ones(1)}, agent=agent) for agent in policy.agents)
    assert (first[0], second[0]) == pytest.approx((10, 30), abs=2) and switch.tolist() == [1, 2]


def test_self_play_finds_the_winning_strategy_of_nim(nim):
    policy = script.load_policy(nim)
    moves = {(0, 10): 2, (0, 7): 3, (0, 6): 2, (0, 5): 1, (0, 3): 3, (1, 9): 1, (1, 7): 3, (1, 2): 2}
    for (seat, left), best in moves.items():
        assert policy.act(left, agent=f"player_{seat}", action_mask=np.arange(1, 4) <= left) == best
    assert "action mask" in refusal(policy.act, 3, agent="player_0")
    assert "player_0, player_1" in refusal(policy.act, 3) and "Did you mean" in refusal(policy.act, 3, agent="player")
    assert "player_1, the action mask leaves no" in refusal(policy.act, 3, action_mask=[0, 0, 0], agent="player_1")
    wins = [value for _, value in scalars(nim, "charts/win_rate_random")]
    assert np.mean(wins[:2]) < 0.8 < np.mean(wins[-10:]) and len(scalars(nim, "charts/win_rate_pool")) > 50
    assert summary_of(nim)["train_return"] > 0.7 and summary_of(nim)["eval_win_rate_random"] > 0.85


def test_evaluate_gives_each_seats_results(nim):
    flags = ["-m", "cleanrl_utils.evaluate", nim, "--env-id", NIM, "--episodes", 30]
    first, second = json.loads(python(*flags, "--opponent", nim, "--json").stdout)["seats"]
    assert (first["agents"], first["wins"], first["draws"], first["losses"]) == ("player_0", 30, 0, 0)
    assert second["losses"] >= 25 and first["intervals"]["wins"] == pytest.approx([0.8865, 1], abs=1e-4)
    again = evaluate.evaluate(evaluate.Args(run_dir=str(nim), env_id=NIM, episodes=20))
    assert again.mean == summary_of(nim)["eval_return"] and "as player_0: wins 100.0% (83.9% to 100.0%)" in str(again)
    other = str(tiny_run("classic/rps-v2"))
    assert "the same game" in refusal(evaluate.evaluate, evaluate.Args(run_dir=str(nim), env_id=NIM, opponent=other))
    alone = str(tiny_run_of(ppo))
    assert "ppo_multi_agent.py" in refusal(evaluate.evaluate, evaluate.Args(run_dir=alone, opponent="random"))
    assert "with the agents" in refusal(evaluate.evaluate, evaluate.Args(run_dir=other, opponent=alone))


def test_best_goes_by_points_against_the_pool_as_it_is_now(nim):
    rates = {tag: scalars(nim, f"eval/{tag}")[-1][1] for tag in ("win_rate_random", "win_rate_pool")}
    assert checkpoint_of(nim)["metrics"]["eval_points"] == pytest.approx(np.mean(list(rates.values())))
    # An untrained policy that once had full points, against a pool of its own day, must not keep its place.
    folder = Path(shutil.copytree(nim, "copy"))
    stale = checkpoint_of(tiny_run(NIM, hidden_sizes=(32,), eval_episodes=20, eval_max_steps=None))
    stale["metrics"] |= {"eval_points": 1.0, "eval_return": 1.0}
    torch.save(stale, folder / "best.pt")
    script.train(script.Args(resume=str(folder), total_timesteps=16_640))
    assert checkpoint_of(folder, "best.pt")["global_step"] == 16_640


def test_a_resume_keeps_the_pool_and_one_curve():
    folder = tiny_run(NIM)
    before = checkpoint_of(folder)["pool"]
    python(SCRIPT, "--resume", folder, "--total-timesteps", 160)
    after = checkpoint_of(folder)["pool"]
    assert (before["offered"], after["offered"]) == (3, 5)
    changed = {name.split(".")[1] for name in before if "." in name and not torch.equal(before[name], after[name])}
    assert changed == {"4", "5"}
    assert_one_clean_curve(folder, 32)
    assert same_weights(folder, tiny_run(NIM, init_from=str(folder), learning_rate=1e-30, seed=2))


@pytest.mark.parametrize("env_id", ["tictactoe_v3", "mpe2.simple_speaker_listener_v4:parallel_env"])
def test_workers_change_nothing(env_id):
    runs = [tiny_run(env_id, num_threads=count, exp_name=f"on{count}", frame_stack=2) for count in (1, 2)]
    assert same_weights(*runs)


def test_a_video_is_drawn_in_training_and_by_the_command():
    folder = tiny_run("classic/tictactoe-v3", capture_video=True, video_clips=1, env_kwargs={"screen_height": 64})
    (path,) = render.render(render.Args(run_dir=str(folder), out="game.gif"))
    assert path.stat().st_size > 500 and len(list(Path("videos").glob("*/*.mp4"))) == 1


def test_each_agent_is_exported_to_a_file_of_its_own(nim):
    runtime = pytest.importorskip("onnxruntime", reason="needs the export extra")
    export.export(export.Args(run_dir=str(nim), env_id=NIM))
    feed = {
        "obs": np.eye(11, dtype=np.float32)[[7, 6, 3]],
        "action_mask": np.array([[1, 1, 1]] * 2 + [[1, 0, 0]], bool),
    }
    assert runtime.InferenceSession("policy-player_0.onnx").run(None, feed)[0].tolist() == [3, 2, 1]
    assert Path("policy-player_1.onnx").exists()
    folder = tiny_run(ROLES, env_kwargs={"names": ["../a 0", "../a 1", "$(b)"]}, critic_only_keys=("secret",))
    export.export(export.Args(run_dir=str(folder), env_id=ROLES, agent="../a 1", named_inputs=True))
    files = script.load_policy(folder).files_for(Path("p.onnx"))
    assert list(map(str, files)) == ["p-.._a 0.onnx", "p-.._a 1.onnx", "p-$(b).onnx"]
    (action,) = runtime.InferenceSession("policy.onnx").run(None, {"bias": np.ones((1, 1), np.float32)})
    assert action[0] == pytest.approx(script.load_policy(folder).act({"bias": np.ones(1)}, agent="../a 1"))


def test_a_game_is_told_the_runs_progress_through_wrappers_and_workers():
    wrappers = {"pettingzoo.utils.parallel_to_aec": {}}
    folder = tiny_run(ROLES, wrappers=wrappers, num_threads=2, log_info=("progress",))
    assert [value for _, value in scalars(folder, "info/progress")] == pytest.approx([0, 1 / 3, 2 / 3])
    result = evaluate.evaluate(evaluate.Args(run_dir=str(folder), env_id=ROLES, wrappers={}, log_info=("progress",)))
    assert set(result.info["progress"]["last"]) == {1}


@pytest.mark.parametrize(("share", "count"), [("kind", 2), ("none", 3)])
def test_agents_share_by_kind_or_not_at_all(share, count):
    weights = checkpoint_of(tiny_run(ROLES, share_policy=share))["agent"]
    assert len({name.split(".")[0] for name in weights}) == count


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env_id": SIGNAL, "share_policy": "all"}, "speaker observes .* but listener observes"),
        ({"env_id": NIM, "env_kwargs": {"stuck_at": 4}}, "for the agent player_., the action mask leaves no legal"),
        ({"env_id": NIM, "critic": "state"}, r"no state\(\)"),
        ({"env_id": NIM, "sides": (0, 1, 1)}, "a number for each of player_0, player_1"),
        ({"env_id": NIM, "sides": (0, 0), "self_play": True}, "needs two sides"),
        ({"env_id": NIM, "env_kwargs": {"stone": 3}}, "Check --env-kwargs"),
        ({"env_id": NIM, "wrappers": {"TimeAwareObservation": {}}}, "is for one agent"),
        ({"env_id": ROLES, "critic_only_keys": ("secrets",)}, "no agent's observation has"),
        ({"env_id": "CartPole-v1"}, "goes to ppo.py"),
        ({"env_id": "gymnasium.envs.classic_control:CartPoleEnv"}, "goes to ppo.py"),
        ({"env_id": "classic/tictactoe-v2"}, "Did you mean classic/tictactoe-v3"),
        ({"env_id": "mpe/simple_spread-v4", "max_episode_steps": 50}, "max_cycles"),
    ],
)
def test_a_mistake_is_refused_before_there_is_a_folder(changes, words):
    assert re.search(words, refusal(tiny_run, **changes)) and not Path("runs").exists()


def test_the_manuals_game_trains_and_a_person_can_play(monkeypatch, capsys):
    page = (ROOT / "docs/multi-agent.md").read_text("utf-8")
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', page, re.S | re.M):
        Path(name).write_text(code)
    (command,) = re.findall(r"^python cleanrl/ppo_multi_agent.py (--env-id nim.*)", page, re.M)
    said = python(SCRIPT, *command.split(), "--total-timesteps=2048", "--eval-episodes=2").stdout
    assert "Self-play: player_0 against player_1" in said and "as player_1: wins" in said
    answers = iter(["X", "nine", *"012345678"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    monkeypatch.setattr("sys.argv", ["play.py", str(tiny_run("classic/tictactoe-v3"))])
    runpy.run_path("play.py")
    said = capsys.readouterr().out
    assert said.count("a free square") >= 2 and re.search("player_2 (wins|draws|loses)", said)


def test_the_tuner_searches_by_a_games_actions():
    tuned = Script(SCRIPT)
    assert tuned.action_kinds({}, [ROLES]) == {"continuous", "discrete"}
    space = " ".join(usual_space(tuned.flags, [], tuned.action_kinds({}, [NIM])))
    assert "ent-coef=3e-3:0.2" in space and "init-logstd" not in space


def test_the_benchmarks_search_wins_blocks_and_gives_no_win_away():
    search = runpy.run_path(str(ROOT / "benchmark/board_games.py"))["two_move_search"]
    board, generator = np.zeros((6, 7, 2), np.int8), np.random.default_rng(0)
    board[5, :3, 1] = 1
    assert search(board, generator) == 3
    board[3:, 6, 0] = 1
    assert search(board, generator) == 6
    board[...] = 0
    board[5, :3], board[4, :3, 1] = [[1, 0], [0, 1], [1, 0]], 1
    assert {search(board, generator) for _ in range(60)} == {0, 1, 2, 4, 5, 6}


def test_the_speed_benchmark_runs():
    pytest.importorskip("supersuit", reason="needs the peers extra")
    said = python(ROOT / "benchmark/multi_agent_speed.py", "--rounds=1", "--updates=1", "--num-steps=2").stdout
    assert len(re.findall(r"\| [\d,]+ \|", said)) == 3


def test_one_object_is_refused_as_several_games():
    game = small_games.Signal()
    assert "a new one in each call" in refusal(script.train, script.Args(sides=(0, 0)), env=lambda: game)


def test_an_error_in_a_game_keeps_its_traceback():
    with pytest.raises(RunError) as error:
        script.train(script.Args(), env=small_games.Broken)
    assert isinstance(error.value.__cause__, ZeroDivisionError) and not Path("runs").exists()


@pytest.mark.parametrize("env_id", ["mpe/simple_spread-v4", "connect_four_v3", NIM])
def test_the_other_scripts_name_this_one(env_id):
    for other in (ppo, ppo_structured):
        assert "ppo_multi_agent.py" in refusal(tiny_run_of, other, env_id=env_id)
