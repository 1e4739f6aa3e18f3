"""What was written against a release keeps working: its names, signatures and flags, and copies of its scripts."""

import dataclasses
import functools
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import RELEASE, SCRIPTS, checkpoint_of, released_copy, summary_of, tiny_args
from interface import parameters

from cleanrl_utils import evaluate

PINNED = json.loads((RELEASE / "interface.json").read_text())
POSITIONAL = "POSITIONAL_OR_KEYWORD"
# Settings whose default was tuned since. A stored run keeps its own value, as test_stored_data.py checks.
RETUNED = {f"cleanrl.{script}_continuous_action:Args: bound_coef had the default 0.01" for script in ("ppo", "rpo")}


def problems_with(old, new):
    """Why a call that fitted the old parameters might not fit the new ones."""
    now = {name: (kind, default) for name, kind, default in new}
    for place, (name, kind, default) in enumerate(old):
        if name not in now or (kind == POSITIONAL and new[place][:2] != [name, kind]):
            yield f"{name} is gone, or has moved"
        elif default not in ("required", now[name][1]):
            yield f"{name} had the default {default}"
    for name in now.keys() - {name for name, *_ in old}:
        if now[name][1] == "required" and not now[name][0].startswith("VAR"):
            yield f"{name} is new and has no default"


def test_every_released_name_takes_its_released_arguments():
    problems = []
    for entry, old in PINNED.items():
        module, _, path = entry.partition(":")
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        problems += [f"{entry}: {problem}" for problem in problems_with(old, parameters(value))] if old else []
    assert set(problems) == RETUNED


@pytest.mark.parametrize(
    "changed", [lambda b, a=1: 0, lambda a, b=2: 0, lambda a: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0]
)
def test_a_changed_signature_would_be_noticed(changed):
    old = parameters(lambda a, b=1: 0)
    assert list(problems_with(old, parameters(changed)))
    assert not list(problems_with(old, parameters(lambda a, b=1, c=2: 0)))


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_released_flag_is_read_from_a_command_line(name):
    from cleanrl_utils.resolve import parse_args

    released, words = dataclasses.asdict(released_copy(name).Args()), []
    for flag, value in released.items():
        values = value if isinstance(value, tuple) else [json.dumps(value) if isinstance(value, dict) else value]
        words += [f"--{flag.replace('_', '-')}", *map(str, values)]
    for script in (SCRIPTS[name], released_copy(name)):
        assert released.items() <= dataclasses.asdict(parse_args(script.Args, words)).items()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_users_copy_of_a_released_script_trains_resumes_and_is_evaluated(name):
    copy = released_copy(name)
    folder = Path(copy.train(tiny_args(copy, env_id=tiny_args(SCRIPTS[name]).env_id, total_timesteps=32))["run_dir"])
    assert copy.train(copy.Args(resume=str(folder), total_timesteps=64))["status"] == "finished"
    result = evaluate.evaluate(evaluate.Args(run_dir=str(folder), script=copy.__file__, episodes=1))
    assert result.mean == summary_of(folder)["eval_return"] and checkpoint_of(folder)["global_step"] == 64

    shutil.unpack_archive(RELEASE / f"runs/{name}.zip", "old")
    assert copy.train(copy.Args(resume="old", total_timesteps=128))["global_step"] == 128


VARIANTS = {"barron_alpha_c": (1.0, 1.0), "constraint": ("clip", "kl", "opt"), "entropy_reward_scale": 0.1}


@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, {}) for name in SCRIPTS]
    + [("ppo", {"env_id": "Match-v0", "env_kwargs": {"multi": True}}), ("ppo_qrnn", {"env_id": "CartPole-v1"})]
    + [("ppo_continuous_action", VARIANTS | {"rpo_alpha": 0.3}), ("ppo_qrnn", VARIANTS)]
    + [("ppo_continuous_action", {"env_id": "Corridor-v0"})],
    ids=str,
)
def test_without_the_later_additions_a_seed_gives_the_released_weights(name, flags):
    script, copy = SCRIPTS[name], released_copy(name)
    flags = {"env_id": tiny_args(script).env_id, "max_episode_steps": 12, "total_timesteps": 64} | flags
    flags |= {"bfloat16": False, "total_timesteps": 32} if name == "ppo_atari" else {}
    later = {flag: 0 for flag in ("centre_rewards", "kl_limit") if hasattr(script.Args, flag)}
    later |= {"bound_coef": copy.Args.bound_coef} if hasattr(copy.Args, "bound_coef") else {}
    folders = (
        copy.train(tiny_args(copy, **flags))["run_dir"],
        script.train(tiny_args(script, **flags, **later))["run_dir"],
    )
    torch.testing.assert_close(*(checkpoint_of(Path(folder))["agent"] for folder in folders), atol=2e-5, rtol=0)
