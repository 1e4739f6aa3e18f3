"""ppo_replay.py as a whole: it learns known answers, gets its buffer back, and works with all that is around it."""

import shutil
import signal
from pathlib import Path

import numpy as np
import own_envs
import pytest
import torch
from helpers import (
    ROOT,
    assert_one_clean_curve,
    checkpoint_of,
    only_run,
    python,
    refusal,
    same_weights,
    scalars,
    summary_of,
    tiny_flags,
    tiny_run,
)

from cleanrl import ppo_replay as replay
from cleanrl_utils.policy.evaluation import episode_seeds
from cleanrl_utils.store import checkpoint as checkpoints

SMALL = {"env_id": "Pendulum-v1", "hidden_sizes": (16,), "critic_sizes": (32,), "critic_batch_size": 64}
QUICK = {"num_envs": 8, "num_steps": 8, "total_timesteps": 960, "critic_interval": 8, "num_minibatches": 1}
QUICK |= {"learning_rate": 0.01, "critic_learning_rate": 0.02, "tau": 0.5, "learning_starts": 128}


def run(**flags):
    return tiny_run(replay, **SMALL | flags)


def resume(folder, **flags):
    return replay.train(replay.Args(resume=str(folder), **flags))


@pytest.fixture
def tables(monkeypatch):
    """The buffer's rows before and after each rollout is added."""
    seen, add = [], replay.ReplayBuffer.add

    def spy(buffer, rollout):
        seen.append(buffer.rows.take(np.arange(len(buffer.rows))))
        add(buffer, rollout)
        seen.append(buffer.rows.take(np.arange(len(buffer.rows))))

    monkeypatch.setattr(replay.ReplayBuffer, "add", spy)
    return seen


def test_sacs_gradient_learns_a_guess():
    folder = run(env_id="odd:Guess-v0", env_kwargs={"box": True}, eval_episodes=40, actor_gradient="sac", **QUICK)
    assert summary_of(folder)["eval_return"] > 0.85


@pytest.mark.parametrize(("gamma", "best"), [(0.99, 3), (0.3, 1)])
def test_a_later_reward_is_credited_to_the_action_that_earned_it(gamma, best):
    assert summary_of(run(env_id="Patience-v0", gamma=gamma, return_steps=2, **QUICK))["eval_return"] == best


@pytest.mark.parametrize(("flags", "drifts"), [({}, False), ({"noise_memory": 0.9}, True)])
def test_an_action_follows_the_one_before_only_when_the_noise_is_asked_to_drift(flags, drifts, monkeypatch):
    rollouts, add = [], replay.ReplayBuffer.add
    monkeypatch.setattr(replay.ReplayBuffer, "add", lambda *given: (rollouts.append(given[1]), add(*given)))
    run(num_envs=16, num_steps=32, total_timesteps=4096, learning_starts=4096, **flags)
    actions = rollouts[1].actions  # the first rollout only measures how slowly the state changes
    correlation = np.corrcoef(actions[:-1].ravel(), actions[1:].ravel())[0, 1]
    assert correlation > 0.2 if drifts else abs(correlation) < 0.15


def test_the_value_of_an_endless_reward_is_not_cut_by_a_time_limit():
    task = {"env_id": "Counter-v0", "env_kwargs": {"constant": True}, "max_episode_steps": 2}
    agent = replay.load_policy(run(gamma=0.8, norm_reward=False, **task, **QUICK)).agent
    assert agent.critic(torch.zeros(2), torch.zeros(1)).item() == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("env_id", "asked", "used"),
    [("Pendulum-v1", None, 1), ("Patience-v0", None, 2), ("Patience-v0", 1, 1), ("Pendulum-v1", 3, 3)],
)
def test_a_second_critic_learns_only_where_episodes_terminate_or_it_is_asked_for(env_id, asked, used):
    folder = run(env_id=env_id, num_critics=asked)
    resume(folder, total_timesteps=128)
    assert {count for _, count in scalars(folder, "charts/critics")} == {used}
    has_learned = [bool(network[-1].bias) for network in replay.load_policy(folder).agent.critic.networks]
    assert has_learned == [index < used for index in range(asked or 2)]


def test_a_later_termination_does_not_bring_in_a_critic_that_has_learned_nothing(monkeypatch):
    folder, collect = run(), replay.collect_rollout

    def terminating(*arguments):
        rollout, obs = collect(*arguments)
        return rollout._replace(terminated=np.ones_like(rollout.ended), ended=np.ones_like(rollout.ended)), obs

    monkeypatch.setattr(replay, "collect_rollout", terminating)
    resume(folder, total_timesteps=128)
    assert scalars(folder, "charts/critics")[-1] == (128, 1)


@pytest.mark.parametrize(
    ("before", "ends", "asked", "used"),
    [(None, True, None, 2), (None, False, 2, 2), (1, True, None, 2), (2, False, None, 2), (3, False, 1, 1)],
)
def test_init_from_decides_on_the_critics_again_and_a_new_one_starts_near_the_first(before, ends, asked, used):
    source = run(env_id="Counter-v0", num_critics=before, critic_learning_rate=0.05)
    task = {"env_id": "Counter-v0", "env_kwargs": {"length": 3 if ends else None}, "init_from": str(source)}
    folder = run(num_critics=asked, seed=2, **task)
    assert {count for _, count in scalars(folder, "charts/critics")} == {used}
    first, *others = (network[0].weight for network in replay.load_policy(folder).agent.critic.in_use())
    assert before == 2 or all(0 < (other - first).norm() < 0.3 * first.norm() for other in others)


def test_actions_keep_their_shape_and_bounds_and_find_the_best():
    task = {"low": 10, "high": 20, "shape": [2, 1], "best": [[17], [12]]}
    policy = replay.load_policy(run(env_id="Target-v0", env_kwargs=task, **QUICK | {"total_timesteps": 2560}))
    np.testing.assert_allclose(policy.act({"a": 1, "b": np.ones((2, 2))}), task["best"], atol=0.7)


def test_the_actor_never_sees_the_critics_keys_and_act_repeats_the_evaluation():
    folder = run(env_id="own_envs:Aim", critic_only_keys=("secret",), frame_stack=2)
    policy, env, total = replay.load_policy(folder), own_envs.Aim(), 0.0
    assert (policy.agent.actor[1].in_features, policy.agent.critic.networks[0][0].in_features) == (6, 11)
    obs, _ = env.reset(seed=episode_seeds(1, 1)[0])
    for _ in range(3):
        obs, reward, *_ = env.step(policy.act({"goal": obs["goal"], "side": obs["side"]}))
        total += reward
    assert total == pytest.approx(summary_of(folder)["eval_return"], abs=1e-5)


def test_init_from_takes_the_networks_and_starts_a_new_buffer_with_little_noise(tables):
    source = run()
    flags = {"env_id": "Pendulum-v1", "init_from": str(source), "seed": 2, "learning_starts": 96}
    folder = Path(
        replay.train(replay.Args(**flags, total_timesteps=96, num_envs=2, num_steps=16), None, bool)["run_dir"]
    )
    assert same_weights(source, folder) and len(tables[6]) == 0
    assert checkpoint_of(folder)["entropy"]["wanted"] == -1.5 < checkpoint_of(source)["entropy"]["wanted"]


@pytest.mark.parametrize("buffer_size", [1000, 70])
def test_a_resumed_run_has_its_buffer_back_and_the_checkpoint_does_not_hold_it(buffer_size, tables):
    folder = run(buffer_size=buffer_size, checkpoint_interval=32)
    size = (folder / "checkpoint.pt").stat().st_size
    resume(folder, total_timesteps=320)
    np.testing.assert_array_equal(tables[6], tables[5])
    assert tables[6].shape == (min(buffer_size, 102), 7) and tables[6].dtype == np.float32
    assert (folder / "checkpoint.pt").stat().st_size < size + 1000
    assert sum(path.stat().st_size for path in (folder / "replay").iterdir()) <= 1.25 * tables[-1].nbytes
    assert_one_clean_curve(folder, 32)


def test_a_run_that_fails_within_an_update_saves_the_buffer_of_the_last_good_one(tables, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(replay, "update", lambda *_: 1 / 0)
        run(buffer_size=64, learning_starts=96)
    resume(only_run())
    np.testing.assert_array_equal(tables[6], tables[3])


def test_rows_that_reached_the_disk_without_their_checkpoint_are_dropped(tables, monkeypatch):
    def killed(*_):
        raise SystemExit

    folder = run(buffer_size=70)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpoints, "save", killed)
        resume(folder, total_timesteps=192)
    resume(folder, total_timesteps=128)
    resume(folder, total_timesteps=160)
    np.testing.assert_array_equal(tables[12], tables[5])
    np.testing.assert_array_equal(tables[14], tables[13])


def test_the_command_goes_on_after_a_kill():
    task = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"fault": "kill", "fault_at": 40}}
    flags = tiny_flags(checkpoint_interval=32, critic_sizes=8, **task)
    python(ROOT / "cleanrl/ppo_replay.py", *flags, status=-signal.SIGKILL)
    assert resume(only_run(), env_id=task["env_id"])["status"] == "finished"
    assert scalars(only_run(), "charts/buffer_rows") == [(32, 34), (64, 68), (96, 102)]


def test_without_its_files_a_run_goes_on_only_when_asked_to(tables, capsys):
    folder = run()
    shutil.rmtree(folder / "replay")
    assert resume(folder)["status"] == "finished"  # nothing is left to learn, so nothing is missed
    before = (folder / "checkpoint.pt").read_bytes()
    assert "is missing" in refusal(resume, folder, total_timesteps=128)
    assert (folder / "checkpoint.pt").read_bytes() == before
    resume(folder, total_timesteps=128, save_buffer=False)
    assert len(tables[6]) == 0 and not (folder / "replay").exists() and "is missing" in capsys.readouterr().err
    resume(folder, total_timesteps=160, save_buffer=True)
    assert len(tables[8]) == 0 and (folder / "replay").exists() and "saved without" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"buffer_size": 10**13, "total_timesteps": 10**13}, "Lower --buffer-size"),
        ({"buffer_size": 63}, "64 rows"),
        ({"learning_starts": 97}, "after the last step"),
        ({"actions_per_state": 3}, "even"),
        ({"replayed_states": 1e12}, "Lower --actions-per-state or --replayed-states"),
        ({"critic_batch_size": 10**12}, "Lower --critic-batch-size"),
        ({"num_critics": 10**7}, "Lower --num-critics"),
        ({"start_entropy": -2.0}, "can only fall"),
        ({"final_entropy": 1.0}, "-2.5 to 0.68"),
        ({"tau": 0.0}, "above 0"),
        ({"env_id": "Target-v0", "env_kwargs": {"high": "inf"}}, "ppo_continuous_action.py"),
        ({"env_id": "CartPole-v1"}, "ppo.py"),
    ],
)
def test_what_cannot_work_is_refused_before_there_is_a_folder(flags, message):
    assert message in refusal(run, **flags) and not Path("runs").exists()


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Patience-v0"])
def test_each_compiled_step_is_one_graph_with_the_eager_result(env_id, monkeypatch, capsys):
    """Traced as in a real run, but with no C++ built, which would take a minute."""
    trace = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, options, **rest: trace(step, backend="eager", **rest))
    torch._dynamo.utils.counters.clear()
    compiled, eager = (checkpoint_of(run(env_id=env_id, compile=compile)) for compile in (True, False))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    output = capsys.readouterr()
    assert output.out.count("Compiling") == 1 and "without --compile" not in output.err
    torch.testing.assert_close(compiled["agent"], eager["agent"], atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_trains_and_resumes(compile, capsys):
    assert resume(run(cuda=True, compile=compile), total_timesteps=192, cuda=True)["device"].startswith("cuda")
    assert "without --compile" not in capsys.readouterr().err
