"""Starting from another run, ending early, extending, and environments that will not let go."""

import dataclasses
import json
import math
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    SCRIPTS,
    assert_one_clean_curve,
    checkpoint_of,
    continuous,
    only_run,
    ppo,
    ppo_qrnn,
    refusal,
    scalars,
    start,
    summary_of,
    tiny_args,
    tiny_flags,
    tiny_run,
    wait_for,
)

from cleanrl_utils import evaluate

ENDLESS = {"env_id": "own_envs:Clock", "total_timesteps": 32_000, "compile": False}


def resume(folder, script=continuous, **changes):
    return script.train(script.Args(resume=str(folder), **changes))


@pytest.mark.parametrize("name", SCRIPTS)
def test_init_from_takes_the_networks_and_normalisers_and_no_progress(name):
    script = SCRIPTS[name]
    shape = {} if name == "ppo_atari" else {"rnn_size": 8} if script is ppo_qrnn else {"hidden_sizes": (8,)}
    first = tiny_run(script, total_timesteps=32, **shape)
    second = tiny_run(script, total_timesteps=32, init_from=str(first), learning_rate=1e-9, seed=2, gamma=0.9)
    old, new = checkpoint_of(first), checkpoint_of(second)
    for key in old["agent"]:
        if "frame_scaler" not in key and "logstd" not in key:
            torch.testing.assert_close(new["agent"][key], old["agent"][key])
    assert new["global_step"] == 32 and new["run_id"] != old["run_id"]
    if "obs_normalizer" in old:
        assert new["obs_normalizer"]["count"] == 2 * old["obs_normalizer"]["count"]
        assert new["reward_scaler"]["level.count"] == old["reward_scaler"]["level.count"]  # the task's may differ


@pytest.mark.parametrize("script", [continuous, ppo_qrnn])
def test_learned_noise_is_not_lifted_by_a_new_schedule(script, capsys):
    first = tiny_run(script, total_timesteps=320)
    learned = scalars(first, "charts/policy_std")[-1][1]
    assert learned < 0.25
    second = tiny_run(script, init_from=str(first))
    resume(first, script, total_timesteps=640)
    assert "50% of them remains, where 0% did" in capsys.readouterr().out
    later = scalars(second, "charts/policy_std") + scalars(first, "charts/policy_std")[10:12]
    assert all(std < 1.1 * learned for _, std in later)


def test_init_from_names_what_does_not_fit():
    source = str(tiny_run())
    assert "Box[3], but this task has Box[4]" in refusal(tiny_run, init_from=source, env_id="InvertedPendulum-v5")
    assert "--hidden-sizes" in refusal(tiny_run, init_from=source, hidden_sizes=(8,))
    rescaled = {"RescaleAction": {"min_action": -1, "max_action": 1}}
    assert "for the actions" in refusal(tiny_run, init_from=source, wrappers=rescaled)
    assert "ppo_continuous_action.py" in refusal(tiny_run, ppo_qrnn, init_from=source, env_id="Pendulum-v1")
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize(("flags", "steps"), [({"target_return": 3}, 32), ({"max_seconds": 1e-6}, 16)], ids=str)
def test_a_rule_ends_the_run_as_finished_until_it_is_lifted(flags, steps, capsys):
    folder = tiny_run(**ENDLESS | flags | {"num_steps": 8})
    (reason,) = flags
    summary = summary_of(folder)
    assert (summary["status"], summary["stop_reason"], summary["eval_return"]) == ("finished", reason, 3)
    assert summary["global_step"] == checkpoint_of(folder)["global_step"] == steps
    assert resume(summary["run_dir"]) == summary and "already finished" in capsys.readouterr().out
    summary = resume(folder, total_timesteps=96, **{reason: None})
    assert (summary["global_step"], summary["stop_reason"]) == (96, "total_timesteps")
    assert_one_clean_curve(folder, 16)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_callback_sees_each_update_and_true_ends_the_run(name):
    seen = []

    def callback(metrics):
        seen.append(metrics)
        return metrics["global_step"] == 64 or 7  # a count, as `file.write` returns, is no answer

    summary = SCRIPTS[name].train(tiny_args(SCRIPTS[name]), callback=callback)
    assert [metrics["global_step"] for metrics in seen] == [32, 64]
    assert {"train_return", "losses/approx_kl", "losses/grad_norm", "charts/learning_rate"} <= seen[0].keys()
    assert (summary["status"], summary["stop_reason"]) == ("finished", "callback")
    assert math.isfinite(summary["eval_return"])


def test_an_extension_keeps_the_finished_policy_and_takes_any_total_past_the_step():
    folder = tiny_run()
    finished = summary_of(folder)

    def interrupt(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        continuous.train(continuous.Args(resume=str(folder), total_timesteps=10**7, compile=False), callback=interrupt)
    assert "at step 128" in refusal(resume, folder, total_timesteps=96)
    assert resume(folder, total_timesteps=160)["global_step"] == 160
    kept = folder / "finished-96.pt"
    assert checkpoint_of(folder, kept.name)["metrics"]["eval_return"] == finished["eval_return"]
    assert evaluate.evaluate(evaluate.Args(run_dir=str(kept), episodes=1)).mean == finished["eval_return"]


def test_train_leaves_the_process_as_it_found_it(monkeypatch):
    def state():
        threads = torch.get_num_threads(), torch.backends.cudnn.deterministic
        return threads, dict(os.environ), list(sys.path), random.getstate(), torch.get_rng_state().tolist()

    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    torch.set_num_threads(2)
    args = tiny_args(ppo, env_id="odd:Lamp-v0", capture_video=True, video_clips=1)
    before, flags = state(), dataclasses.asdict(args)
    ppo.train(args)
    assert state() == before and dataclasses.asdict(args) == flags


def test_a_run_names_the_additions_that_can_act(capsys):
    tiny_run(norm_obs=False, rpo_alpha=0.5)
    _, _, additions, variants, *_ = capsys.readouterr().out.splitlines()
    assert "--stagger-episodes" in additions and "--kl-limit 0.025" in additions and "--novelty-coef" not in additions
    assert variants == "Variants: --rpo-alpha 0.5"
    assert json.loads((only_run() / "config.json").read_text())["automatic"]["gamma"] == 0.99


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("in_worker", [False, True])
def test_an_environment_that_hangs_is_reported_saved_and_ended(in_worker):
    code = """if True:
        from cleanrl.ppo_continuous_action import Args, exit_on_error, parse_args, train
        from cleanrl_utils.run import watchdog
        watchdog.HANG_SECONDS, watchdog.BEAT_SECONDS = 1, 0.2
        with exit_on_error():
            train(parse_args(Args))
    """
    kwargs = {"trouble": "hang", "in_worker": in_worker}
    process = start("-c", code, *tiny_flags(env_id="own_envs:Troubled", env_kwargs=kwargs, num_threads=1 + in_worker))
    try:
        hanging = int(wait_for(lambda: Path("hanging").exists() and Path("hanging").read_text()))
        wait_for(lambda: (path := only_run() / "checkpoint.pt").exists() and torch.load(path)["global_step"] == 64)
        process.send_signal(signal.SIGINT)
        if not in_worker:  # it swallows the first
            assert any("Ctrl-C again" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 130 and "--resume" in output and not psutil.pid_exists(hanging)
    assert (summary_of(only_run())["status"], summary_of(only_run())["global_step"]) == ("interrupted", 64)
