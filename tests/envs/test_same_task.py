"""Training and evaluation see one task, unless --eval-env-kwargs says otherwise; and a task's own measures."""

import json
from collections import Counter
from pathlib import Path

import gymnasium as gym
import odd
import pytest
import torch
from helpers import checkpoint_of, need_opengl, ppo, python, refusal, scalars, summary_of, tiny_args, tiny_run

from cleanrl_utils import evaluate

STRUCTURED = Path(ppo.__file__).with_name("ppo_structured.py")


def evaluated(folder, env_id="odd:Pays", **flags):
    return evaluate.evaluate(evaluate.Args(run_dir=str(folder), env_id=env_id, episodes=2, **flags))


def returns_of(folder):
    return {value for _, value in scalars(folder, "charts/episodic_return")}, summary_of(folder)["eval_return"]


@pytest.mark.parametrize("env_id", ["odd:Pays", "odd:pays_batched", "odd:ChoosesTheLevel"])
@pytest.mark.parametrize(("given", "limit"), [(None, 4), (6, 6)])
def test_one_time_limit_holds_in_both(env_id, given, limit):
    folder = tiny_run(ppo, env_id=env_id, max_episode_steps=given, eval_max_steps=None)
    assert returns_of(folder) == ({limit}, limit) and evaluated(folder, env_id).capped == 0


@pytest.mark.parametrize(
    ("name", "flag"), [("NormalizeObservation", "--norm-obs"), ("NormalizeReward", "--norm-reward")]
)
def test_a_wrapper_that_learns_statistics_is_refused(name, flag):
    assert flag in refusal(tiny_run, wrappers=[name])
    assert flag in refusal(tiny_run, env_id="own_envs:wrapped", env_kwargs={"wrapper": name})
    assert flag in refusal(ppo.train, tiny_args(ppo), env=lambda: getattr(gym.wrappers, name)(odd.Pays()))
    assert not Path("runs").exists()


@pytest.mark.parametrize(("env_id", "count"), [("odd:OnlyOne", 1), ("odd:only_one_batch", 2)])
def test_a_task_that_can_be_open_once_is_evaluated_on_the_way_and_after_a_resume(env_id, count, capsys):
    flags = {"num_envs": count, "num_steps": 10, "total_timesteps": 30 * count, "eval_interval": 10, "frame_stack": 2}
    folder = tiny_run(ppo, env_id=env_id, **flags)
    assert capsys.readouterr().err.count("borrows") == 1
    ppo.train(ppo.Args(resume=str(folder), total_timesteps=40 * count))
    assert [value for _, value in scalars(folder, "eval/mean_return")] == [4] * 4
    assert returns_of(folder) == ({4}, 4) and not odd.OnlyOne.is_open


def test_a_batch_that_cannot_be_one_is_evaluated_at_its_own_size():
    assert returns_of(tiny_run(ppo, env_id="odd:pays_batched", env_kwargs={"smallest": 2})) == ({4}, 4)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_fixed_batch_of_different_tasks_is_evaluated_on_each(mode):
    flags = {"env_id": "own_envs:two_tasks", "env_kwargs": {"mode": mode}}
    assert "Give --num-envs 2" in refusal(tiny_run, num_envs=3, **flags)
    request = evaluate.Args(run_dir=str(tiny_run(**flags)), env_id=flags["env_id"])
    assert set(evaluate.evaluate(request).returns) == {3, 5}


@pytest.mark.parametrize("reward", [[1.0, 2.0], {"speed": 1.0}, None])
def test_the_reward_must_be_one_number(reward):
    flags = {"env_id": "odd:Pays", "env_kwargs": {"wage": reward}}
    assert "reward must be one number" in refusal(tiny_run, ppo, **flags) and not Path("runs").exists()
    assert "reward must be one number" in refusal(tiny_run, ppo, eval_episodes=0, **flags)


def test_the_trial_step_is_taken_on_a_copy_that_does_not_train():
    copies = []

    class Counts(odd.Pays):
        def step(self, action):
            copies.append(self)
            return super().step(action)

    ppo.train(tiny_args(ppo), env=Counts)
    assert list(Counter(copies).values()) == [1, 48, 48, 4]


@pytest.mark.parametrize("change", [{"eval_max_steps": 2}, {"eval_episodes": 3}], ids=str)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_best_pt_is_chosen_among_scores_of_one_evaluation(change, is_deleted):
    folder = tiny_run(ppo, env_id="odd:Pays")
    best = checkpoint_of(folder, "best.pt")
    best["metrics"]["eval_return"] = 99.0  # a lucky episode
    torch.save(best, folder / "best.pt")
    if is_deleted:
        (folder / "best.pt").unlink()
    summary = ppo.train(ppo.Args(resume=str(folder), total_timesteps=128, **change))
    assert summary["best_eval_return"] == summary["eval_return"] == change.get("eval_max_steps", 4)
    assert checkpoint_of(folder, "best.pt")["global_step"] == 128
    held_out = ppo.Args(resume=str(folder), total_timesteps=160, eval_env_kwargs={"wage": 2})
    assert "cannot change --eval-env-kwargs" in refusal(ppo.train, held_out)


def test_arguments_are_laid_over_each_other(capsys):
    kwargs = {"wage": 2, "extras": {"night": 10, "rain": 100}}
    folder = tiny_run(ppo, env_id="odd:Pays", env_kwargs=kwargs, eval_env_kwargs={"extras": {"rain": 200}})
    assert returns_of(folder) == ({4 * 112}, 4 * 212) and evaluated(folder).mean == 4 * 212
    assert evaluated(folder, env_kwargs={"wage": 3}).mean == 4 * 213
    assert "{'wage': 3, 'extras': {'night': 10, 'rain': 200}}" in capsys.readouterr().err
    assert evaluated(folder, env_kwargs={"wage": 3}, stored_kwargs=False).mean == 4 * 3


@pytest.mark.parametrize(("kwargs", "cause"), [({"wages": 2}, "wages"), ({"width": 5}, "Box[5]")])
def test_held_out_arguments_that_cannot_work_are_refused_before_the_training(kwargs, cause):
    message = refusal(tiny_run, ppo, env_id="odd:Pays", eval_env_kwargs=kwargs)
    assert "--eval-env-kwargs" in message and cause in message and not Path("runs").exists()


@pytest.mark.parametrize(("env_id", "threads"), [("odd:Pays", 1), ("odd:Pays", 2), ("odd:pays_batched", 1)])
def test_success_at_any_step_and_each_term_of_a_dict(env_id, threads):
    folder = tiny_run(ppo, env_id=env_id, success_at="any", log_info=("terms",), num_threads=threads)
    assert (summary_of(folder)["success_rate"], summary_of(folder)["eval_success_rate"]) == (1, 1)
    means = {"time": 2.5, "costs.fuel": 0.5, "tip": 7}
    assert {name: scalars(folder, f"info/terms.{name}")[0][1] for name in means} == means
    result = evaluated(folder, env_id, success_at="last", log_info=("terms",))
    assert result.success_rate == 0 and result.info.keys() == {f"terms.{name}" for name in means}
    assert result.info["terms.time"] == {"last": [4, 4], "mean": [2.5, 2.5]}
    assert result.info["terms.tip"]["last"] == [7, 7]


def test_success_counts_at_the_last_step_by_default_and_the_command_prints_info(capsys):
    folder = tiny_run(ppo, env_id="odd:Pays")
    assert (summary_of(folder)["success_rate"], summary_of(folder)["eval_success_rate"]) == (0, 0)
    evaluate.main(evaluate.Args(run_dir=str(folder), env_id="odd:Pays", log_info=("terms.time",)))
    assert "terms.time: last 4" in capsys.readouterr().out
    flags = ["--env-id=odd:Pays", "--episodes=1", "--success-at=any", "--log-info", "terms.tip", "tips", "--json"]
    result = python("-m", "cleanrl_utils.evaluate", folder, *flags)
    printed = json.loads(result.stdout)
    assert (printed["success_rate"], printed["info"]) == (1, {"terms.tip": {"last": [7], "mean": [7]}})
    assert "had tips" in result.stderr


def test_dm_control_is_trained_from_pixels_whatever_the_size_of_its_videos():
    need_opengl()
    flags = ["--env-id", "dm_control/cartpole-balance-v0", "--wrappers", "AddRenderObservation", "--num-envs", 1]
    flags += ["--num-steps", 8, "--total-timesteps", 8, "--max-episode-steps", 2, "--eval-episodes", 1]
    result = python(STRUCTURED, *flags, "--capture-video", "--video-clips", 1, "--video-size", 64)
    assert "image[84, 84, 3] as hwc" in result.stdout and list(Path("videos").rglob("*.mp4"))
