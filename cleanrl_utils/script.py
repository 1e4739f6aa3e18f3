"""All that a training script imports from the support code, and the context in which its `train` runs."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import gymnasium as gym

from cleanrl_utils.base.errors import UsageError, exit_on_error
from cleanrl_utils.base.jobs import own_place, refuse_torchrun
from cleanrl_utils.base.seeding import own_random_streams, rank_seed, seed_everything
from cleanrl_utils.config import rules
from cleanrl_utils.config.checks import check_fits
from cleanrl_utils.config.rules import Addition, Hardware, Inherited, Network, NewAddition, Variant
from cleanrl_utils.config.run_args import PixelArgs, Saving, ScriptArgs, SimulatorArgs
from cleanrl_utils.envs import own_code
from cleanrl_utils.envs.adapter import flatten, pack
from cleanrl_utils.envs.atari import AtariEnvs, stickiness
from cleanrl_utils.envs.build import float32_bounds, load_env, make_batch
from cleanrl_utils.envs.own_code import Factory
from cleanrl_utils.envs.registry import is_atari
from cleanrl_utils.envs.vector import Envs, without_idle
from cleanrl_utils.hardware import ranks
from cleanrl_utils.hardware.compiling import CompiledStep, compiled_together, repays_compiling
from cleanrl_utils.hardware.devices import choose_device, has_fast_bfloat16, place
from cleanrl_utils.hardware.torch_settings import configured_torch
from cleanrl_utils.multi_agent.flags import GameArgs, Teams
from cleanrl_utils.multi_agent.game import Game
from cleanrl_utils.multi_agent.games import Games, Outcome, make_games
from cleanrl_utils.multi_agent.interfaces import as_one_env
from cleanrl_utils.multi_agent.layout import Team
from cleanrl_utils.multi_agent.lineup import Lineup, stored_teams
from cleanrl_utils.multi_agent.making import load_game
from cleanrl_utils.policy.acting import ActorInputs, StructuredPolicy, TrainedPolicy
from cleanrl_utils.run.charts import advantage_metrics, loss_metrics, mean_metrics
from cleanrl_utils.run.joining import joined
from cleanrl_utils.run.lifecycle import Run
from cleanrl_utils.run.member import Callback, Summary
from cleanrl_utils.spaces.actions import action_entries, choices_of, join
from cleanrl_utils.spaces.nesting import is_named
from cleanrl_utils.spaces.packed import MASK, Field, Packed
from cleanrl_utils.store.checkpoint import Checkpoint, load_checkpoint, load_part, stored_args, stored_spaces
from cleanrl_utils.store.resolve import given_flags, parse_args, resolve_args
from cleanrl_utils.store.rows import StoredRows

A = TypeVar("A", bound=ScriptArgs)


@contextmanager
def prepared(args: A, script: str | Path, env: Factory | None = None, distributed: bool = False) -> Iterator[A]:
    """Yield the checked flags, with all generators seeded. Afterwards the process is as it was before.

    `env` stands in for --env-id. A `distributed` script may run under torchrun, and there gets this process's share of
    --num-envs and --total-timesteps.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.object(sys, "path", list(sys.path)))
        if env is not None:
            args = _named_after(env, args)
        if distributed and own_place().count > 1:
            settled = stack.enter_context(joined(args, Path(script), own_place()))
        else:
            refuse_torchrun(Path(script).name)
            settled = resolve_args(args, script)
        if env is not None:
            stack.enter_context(own_code.standing_for(settled.env_id, env))
        if settled.resume:
            own_code.check_stored_names(settled, typed={*given_flags(args), *["env_id"] * (env is not None)})
        stack.enter_context(configured_torch(settled))
        stack.enter_context(own_random_streams(settled.seed))
        seed_everything(rank_seed(settled.seed, own_place().rank))
        yield settled


def _named_after(env: Factory, args: A) -> A:
    if isinstance(env, gym.Env | gym.vector.VectorEnv) or not callable(env):
        raise UsageError(
            f"env takes a class or function that makes a new environment in each call, not a {type(env).__name__}. "
            "Write env=MyEnv or env=lambda: MyEnv(...)."
        )
    if getattr(args, "env_backend", "gymnasium") != "gymnasium":
        raise UsageError("env works only with --env-backend gymnasium.")
    if args.resume is None:  # a resumed run keeps the name that it had
        args = copy.copy(args)
        args.env_id = own_code.id_of(env)
    return args
