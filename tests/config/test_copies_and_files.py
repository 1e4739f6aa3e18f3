"""Flags in users' own Args, values that equal a default, values left on auto, and other libraries' files."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA, MAIN, ROOT, checkpoint_of, continuous, ppo, ppo_atari, refusal, tiny_args, tiny_run

from cleanrl_utils.config.descriptions import grouped
from cleanrl_utils.config.rules import ADDITION
from cleanrl_utils.store.resolve import parse_args, resolve_args


def parsed(*words, cls=continuous.Args):
    return parse_args(cls, words)


def test_a_subclass_with_a_new_flag_trains_is_evaluated_and_resumes():
    @dataclasses.dataclass(kw_only=True)
    class Mine(continuous.Args):
        extra: float = 1.0

    summary = continuous.train(Mine(**dataclasses.asdict(tiny_args()), extra=2.0))
    assert summary["eval_return"] is not None
    assert continuous.train(Mine(resume=summary["run_dir"], total_timesteps=128))["global_step"] == 128
    assert checkpoint_of(Path(summary["run_dir"]))["config"]["extra"] == 2


def test_a_users_flag_may_have_one_of_our_names_or_a_mixed_type():
    fields = [("constraint", float, 0.0), ("pair", tuple[int, float], (1, 1.0))]
    cls = dataclasses.make_dataclass("Mine", fields, bases=(ppo.Args,), kw_only=True)
    args = parsed("--constraint", "-2", "--pair", "3", "0.5", "--exp-name=a", "--total-timesteps=9999", cls=cls)
    args = resolve_args(args, MAIN)
    assert (args.constraint, args.pair) == (-2, (3, 0.5)) and type(args.pair[0]) is int


def test_what_is_passed_wins_even_if_it_is_the_default():
    Path("nine.yaml").write_text("seed: 9")
    assert resolve_args(continuous.Args(config="nine.yaml", seed=1), MAIN).seed == 1
    assert resolve_args(continuous.Args(config="nine.yaml"), MAIN).seed == 9
    args = continuous.Args(resume=str(tiny_run()), total_timesteps=1_000_000)
    assert resolve_args(args, MAIN).total_timesteps == 1_000_000


def test_what_was_automatic_resumes_and_is_decided_again_for_another_task():
    folder = tiny_run()
    assert resolve_args(parsed("--resume", str(folder), "--gamma", "auto"), MAIN).gamma == 0.99
    other = continuous.train(parsed("--config", str(folder / "config.json"), "--env-id", "HalfCheetah-v5"))
    config = checkpoint_of(Path(other["run_dir"]))["config"]
    assert config["gamma"] == 0.995 and config["init_logstd"] < -0.5


def test_bfloat16_is_decided_again_on_a_resume():
    shutil.unpack_archive(DATA / "e97fd0d/runs/ppo_atari.zip", "old")
    for folder in (Path("old"), tiny_run(ppo_atari, total_timesteps=32)):
        checkpoint = checkpoint_of(folder)
        checkpoint["config"]["bfloat16"] = True
        checkpoint["config"].get("automatic", {})["bfloat16"] = True
        ppo_atari.torch.save(checkpoint, folder / "checkpoint.pt")
        assert resolve_args(ppo_atari.Args(resume=str(folder)), ppo_atari.__file__).bfloat16 is None


@pytest.mark.parametrize(
    "words", [["--hidden-sizes", "32,16"], ["--hidden_sizes=[32, 16]"], ["--hidden-sizes=(32,16)"]]
)
def test_a_list_may_have_commas_and_brackets(words):
    assert parsed(*words).hidden_sizes == (32, 16)


def test_auto_is_text_where_text_is_wanted():
    args = parsed("--resume", "auto", "--wandb-group", "auto", "--device", "auto")
    assert (args.resume, args.wandb_group, args.device) == ("auto", "auto", None)


def from_file(text):
    Path("file.yaml").write_text(text)
    return parsed("--config", "file.yaml")


def test_yaml_is_read_as_version_1_2_or_refused():
    assert from_file("env_kwargs:\n  maze: 010\n  start: 12:30").env_kwargs == {"maze": 10, "start": "12:30"}
    assert from_file("tags: baseline, wide").tags == ("baseline", "wide")
    assert "line 2: NO may be text" in refusal(from_file, "env_kwargs:\n  country: NO")
    assert "set twice" in refusal(from_file, "env_kwargs:\n  g: 9.81\n  g: 1.62")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n_envs: 2\nclip_range: 0.3\nlearning_rate: lin_5e-4", ["Stable-Baselines3", "clip_coef", "anneal_lr"]),
        ("Acrobot-v1:\n  n_envs: 2\n  n_steps: 16", ["RL Zoo", "n_steps is num_steps"]),
        ("env:\n  env_name: Pendulum-v1\nloss:\n  gamma: 0.9", ["TorchRL", "env_name is env_id"]),
    ],
)
def test_another_librarys_config_is_named_and_translated(text, words):
    message = refusal(from_file, text)
    assert all(word in message for word in words), message


def test_help_is_grouped_with_learning_first(capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    text = capsys.readouterr().out
    places = [text.index(word) for word in ("learning:", "--clip-coef", "additions to", "--kl-limit", "--track")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("config", "script"),
    [("cleanrl_continuous_action", continuous), ("paper_mujoco", continuous), ("cleanrl_ppo", ppo)]
    + [("cleanrl_atari", ppo_atari), ("paper_atari", ppo_atari)],
)
def test_the_cleanrl_and_paper_configs_turn_every_addition_of_ours_off(config, script):
    args = parsed("--config", str(ROOT / f"benchmark/configs/{config}.yaml"), cls=script.Args)
    common_practice = {"norm_adv", "max_grad_norm", "clip_vloss"}
    common_practice |= {"norm_obs", "norm_reward"} if script is continuous else set()
    values = {each.name: getattr(args, each.name) for each in grouped(script.Args)[ADDITION]}
    assert {name for name, value in values.items() if value} <= common_practice, json.dumps(values)
    assert {name for name, value in values.items() if value is None} <= {"target_kl", "final_std"}  # no rule decides
