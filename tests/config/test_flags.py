"""Flags and config files as people type and save them, and the refusal of bad input."""

import dataclasses
import json
import math
import random
import shlex
from pathlib import Path

import pytest
from helpers import MAIN, ROOT, SCRIPTS, continuous, ppo, ppo_atari, ppo_qrnn, python, refusal, tiny_flags

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.store.resolve import parse_args, resolve_args


def parse(line, script=continuous):
    return parse_args(script.Args, shlex.split(line))


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--no-cuda --cuda", "cuda", True),
        ("--no-cuda", "cuda", False),
        ("--no_cuda --seed 2", "cuda", False),
        ("--cuda False", "cuda", False),
        ("--cuda=false", "cuda", False),
        ("--num_envs 4", "num_envs", 4),
        ("--total-timesteps 500_000", "total_timesteps", 500_000),
        ("--total-timesteps=2.5e6", "total_timesteps", 2_500_000),
        ("--exp-name a --exp-name None", "exp_name", "None"),
        ("--hidden-sizes 8 --hidden-sizes 256 256 --seed 3", "hidden_sizes", (256, 256)),
        ("--tags 'a b' c,d", "tags", ("a b", "c,d")),
        ("--target-kl 0.1 --target-kl None", "target_kl", None),
        ("--init-logstd -1e-1", "init_logstd", -0.1),
        ("--barron-alpha-c -inf 2", "barron_alpha_c", (-math.inf, 2)),
        ("--constraint kl clip", "constraint", ("kl", "clip")),
        ("--constraint none", "constraint", ("none",)),
        ("--compile --compile auto", "compile", None),
        ("--no-compile", "compile", False),
        ("""--env-kwargs '{"g": 9.8}'""", "env_kwargs", {"g": 9.8}),
    ],
)
def test_spellings(line, name, value):
    assert getattr(parse(line), name) == value


@pytest.mark.parametrize("seed", range(10))
def test_any_spelling_and_any_file_format_give_the_same_args(seed):
    rng = random.Random(seed)
    values = {"seed": rng.randrange(2**32), "gamma": rng.random(), "norm_adv": rng.random() < 0.5}
    values |= {"exp_name": rng.choice(["no", "007", "a=b", "é 1e3"]), "ent_coef": -rng.random() * 1e-7}
    words = []
    for name, value in rng.sample(list(values.items()), len(values)):
        spelt = "--" + "".join(rng.choice("-_") if letter == "_" else letter for letter in name)
        words += rng.choice([[spelt, str(value)], [f"{spelt}={value}"]])
    Path("c.json").write_text(json.dumps(values), encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    Path("c.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))
    Path("c.yml").write_text("".join(f"{name}: {value}\n" for name, value in values.items()), encoding="utf-8")
    for argv in (words, *(["--config", f"c.{kind}"] for kind in ("json", "toml", "yml"))):
        assert parse_args(continuous.Args, argv) == continuous.Args(**values)


def test_yaml_as_windows_saves_it_and_flags_that_override_it():
    text = "\ufefflearning_rate: 3e-4\r\nnum-envs: 4\r\nseed: 9\r\nenv-kwargs:\r\n  g: 1e1\r\nhidden_sizes: [8, 8]\r\n"
    Path("c.yaml").write_bytes(text.encode())
    flags = """--learning-rate 3e-4 --num-envs 4 --env-kwargs '{"g": 10.0}' --hidden-sizes 8 8"""
    assert parse("--seed 1 --config c.yaml") == parse(flags)
    assert resolve_args(continuous.Args(config="c.yaml", num_envs=2), MAIN) == parse(flags + " --seed 9 --num-envs 2")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.yaml", "learning_rat: 1", "Did you mean learning_rate"),
        ("c.yaml", "gamma: 0,99", "gamma takes a number"),
        ("c.yaml", "num-envs: 1\nnum_envs: 2", "set twice"),
        ("c.json", '{"seed": 1, "seed": 2}', "set twice"),
        ("c.json", '{"seed": true}', "whole number"),
        ("c.yaml", "a: &a [1, 1]\nb: [*a, *a]", "limit on YAML aliases"),
        ("c.yaml", "#" * 70_000, "64 KiB"),
        ("c.yaml", "tags: " + "[" * 2000, "nested"),
        ("c.yaml", "env_kwargs: !!python/object/apply:os.getcwd {}", "constructor"),
        ("c.yaml", "- 1", "must map"),
        ("c.toml", "", "must map"),
        ("c.yaml", "config: c.yaml", "another config"),
        ("c.toml", "seed = ", "c.toml"),
        ("c.ini", "", ".yaml"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_config_files(name, text, cause):
    Path(name).write_text(text)
    assert cause in refusal(parse, f"--config {name}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--learning-rat 1", "--learning-rate"),
        ("--num-envs 2.5", "whole number"),
        ("--num-envs", "needs a value"),
        ("--cuda maybe", "true or false"),
        ("Pendulum-v1", "belongs to no flag"),
        ("--activation gelu", "one of silu"),
        ("--env-kwargs [1]", "JSON object"),
        ("--config nowhere.yaml", "No such file"),
        ("--gamma 1.5", "--gamma must be from 0 to 1"),
        ("--learning-rate nan", "--learning-rate"),
        ("--seed -1", "--seed"),
        ("--hidden-sizes 64 0", "--hidden-sizes"),
        ("--num-envs 1 --num-steps 31 --num-minibatches 32", "--num-minibatches 32"),
        ("--num-envs 1 --num-steps 1", "--num-steps 1"),
        ("--total-timesteps 100", "less than one batch"),
        ("--num-steps 1e11 --total-timesteps 1e13", "rollout buffer"),
        ("--hidden-sizes 1e6 1e6", "--hidden-sizes"),
        ("--barron-alpha-c inf 1", "--barron-alpha-c"),
        ("--barron-alpha-c 1 0", "--barron-alpha-c"),
        ("--barron-alpha-c 1", "2 values"),
        ("--constraint none kl", "none alone"),
        ("--kl-target 0", "--kl-target"),
        ("--device cuda:99", "--device cpu"),
        ("--env-id Pendulum-v0", "Pendulum-v1"),
        ("--env-id nowhere:Env-v0", "cannot be imported"),
        ("--env-id CartPole-v1", "ppo.py"),
        ("--env-id ALE/Pong-v5", "ppo_atari.py"),
        ("--env-id Pusher-v4", "Pusher-v5"),
        ("--env-id HalfCheetah-v2", "HalfCheetah-v5"),
        ("--env-id Hopper-v3", "Hopper-v5"),
        ("""--env-kwargs '{"gravity": 1}'""", "--env-kwargs"),
        ("--env-id Counter-v0 --capture-video", "rgb_array"),
        ("--resume nowhere", "no checkpoint"),
        ("--runs-dir /dev/null/runs", "--runs-dir"),
    ],
)
def test_bad_input_is_refused_before_there_is_a_run_folder(line, cause):
    assert cause in refusal(lambda: continuous.train(parse(f"--env-id Pendulum-v1 --max-seconds 0.1 {line}")))
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("script", "line", "cause"),
    [
        (ppo, "--env-id Pendulum-v1", "ppo_continuous_action.py"),
        (ppo_atari, "--env-id CartPole-v1", "not an Atari game"),
        (ppo_atari, """--env-kwargs '{"frameskip": 1}'""", "frameskip"),
        (ppo_atari, "--num-steps 1e9 --total-timesteps 1e12", "rollout buffer"),
        (ppo_qrnn, "--num-envs 6 --num-minibatches 4", "--num-minibatches 4 must divide --num-envs 6"),
        (ppo_qrnn, "--picture-interval 10", "needs images"),
    ],
)
def test_the_other_scripts_refuse_too(script, line, cause):
    assert cause in refusal(lambda: script.train(parse(f"--max-seconds 0.1 {line}", script)))
    assert not list(Path().iterdir())


def test_a_mistake_exits_with_status_2_and_no_traceback():
    result = python(MAIN, *tiny_flags(env_id="Nothing-v0"), status=2)
    assert "Nothing-v0" in result.stderr and "Traceback" not in result.stderr and not result.stdout


@pytest.mark.parametrize("script", SCRIPTS.values())
def test_help_describes_each_flag(script, capsys):
    with pytest.raises(SystemExit) as stop:
        parse("--help", script)
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "discount factor" in text and "W&B team" in text
    assert all(f"--{field.name.replace('_', '-')}" in text for field in dataclasses.fields(script.Args))


@pytest.mark.parametrize("path", sorted((ROOT / "benchmark/configs").iterdir()), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    script = ppo_atari if "atari" in path.name else ppo if path.stem.endswith("_ppo") else continuous
    assert resolve_args(parse_args(script.Args, ["--config", str(path)]), script.__file__) != script.Args()


def test_rpo_differs_only_in_its_alpha():
    assert dataclasses.asdict(rpo.Args()) == dataclasses.asdict(
        parse("--rpo-alpha .5 --exp-name rpo_continuous_action")
    )
