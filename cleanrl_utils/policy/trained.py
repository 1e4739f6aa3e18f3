"""Rebuild a trained policy and its environment from a checkpoint, importing nothing that the checkpoint names."""

import dataclasses
import importlib
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import torch

from cleanrl_utils.base.errors import UsageError, first_line, warn
from cleanrl_utils.base.files import import_file
from cleanrl_utils.base.sources import SCRIPTS, digest
from cleanrl_utils.config.checks import check_args, is_gymnasiums
from cleanrl_utils.config.flags import Positional
from cleanrl_utils.config.rules import PositiveInt
from cleanrl_utils.config.run_args import laid_over
from cleanrl_utils.policy.best import note_on_best
from cleanrl_utils.policy.evaluation import held_out, open_env
from cleanrl_utils.store.checkpoint import Checkpoint, load_checkpoint, stored_args, stored_spaces


@dataclass(kw_only=True)
class PolicyArgs:
    """The flags of every command that opens a checkpoint."""

    run_dir: Positional[str]  # a run folder, or a checkpoint file
    script: str | None = None  # your edited copy of a script, if that trained the policy
    env_id: str | None = None  # in place of the stored id; needed again if that names a module or a file
    wrappers: dict[str, dict] | None = None  # in place of the stored ones; needed again unless they are Gymnasium's
    env_kwargs: dict[str, Any] | None = None  # JSON object, laid over those of the run's own evaluations
    stored_kwargs: bool = True  # --no-stored-kwargs gives the environment --env-kwargs alone
    max_episode_steps: PositiveInt | None = None  # time limit in place of the stored one
    playground_assets: str | None = None  # a MuJoCo Menagerie folder in place of the stored one
    seed: int | None = None  # seed of the episodes; by default the run's, which repeats its last evaluation


@dataclass
class Trained:
    checkpoint: Checkpoint
    script: ModuleType
    args: Any
    policy: Any

    def make_env(self, args: Any = None) -> gym.Env:
        fix = "Check --env-id, --env-kwargs and --wrappers."
        args = dataclasses.replace(args or self.args, seed=self.checkpoint["config"]["seed"])  # it may pick the model
        return open_env(self.script.make_env, args, stored_spaces(self.checkpoint), fix)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise UsageError(f"--script {path} is not a Python file.")
    try:
        module = import_file(path)
    except Exception as error:
        raise UsageError(f"--script {path} cannot be imported ({first_line(error)}).") from None
    if missing := [name for name in ("Args", "make_env", "load_policy") if not hasattr(module, name)]:
        raise UsageError(f"--script {path} must define {' and '.join(missing)}.")
    return module


def _our_script(checkpoint: Checkpoint) -> ModuleType:
    for path in SCRIPTS.glob("ppo*.py"):
        if checkpoint["script_sha256"] == digest([path]) or (
            checkpoint["script"] == path.stem and checkpoint["script_is_builtin"]
        ):
            return importlib.import_module(f"cleanrl.{path.stem}")
    raise UsageError(f"this policy was trained by an edited script, {checkpoint['script']}.py. Name it with --script.")


def _requested_task(args: Any, request: PolicyArgs) -> Any:
    """The task of the run's own evaluations, with the changes asked for."""
    if args.env_id.startswith("__main__:") and request.env_id is None:
        raise UsageError(
            "this policy's environment was passed to train as a Python object. "
            "Put it in a file, and name it with --env-id path/file.py:Name."
        )
    if ":" in args.env_id and request.env_id is None:
        raise UsageError(
            f"this policy was trained on {args.env_id}, and a checkpoint is never allowed to import a module. "
            "If you trust that module, give the id again with --env-id."
        )
    wrappers = args.wrappers
    if request.wrappers is None and not all(map(is_gymnasiums, wrappers)):
        raise UsageError(
            "this policy was trained with wrappers that are not Gymnasium's, and a checkpoint is never allowed to "
            f"import a module. If you trust them, give them again: --wrappers {shlex.quote(json.dumps(wrappers))}"
        )
    names = "env_id", "wrappers", "max_episode_steps", "playground_assets", "seed"
    changes = {name: value for name in names if (value := getattr(request, name)) is not None and hasattr(args, name)}
    kwargs = laid_over(held_out(args).env_kwargs if request.stored_kwargs else {}, request.env_kwargs or {})
    if request.env_kwargs is not None or args.eval_env_kwargs:
        warn(f"The environment's arguments are {kwargs}.")
    args = dataclasses.replace(
        args, env_kwargs=kwargs, eval_env_kwargs={}, capture_video=False, num_threads=1, **changes
    )
    if request.wrappers is not None and request.wrappers.keys() == wrappers.keys():  # a bare name keeps its arguments
        args.wrappers = {name: options or wrappers[name] for name, options in request.wrappers.items()}
    check_args(args)
    args.num_steps = 1  # no rollout has to fit into this machine's memory
    return args


def open_trained(request: PolicyArgs) -> Trained:
    checkpoint = load_checkpoint(request.run_dir)
    script = _import_file(Path(request.script).expanduser()) if request.script else _our_script(checkpoint)
    args = _requested_task(stored_args(script.Args, checkpoint), request)
    if (folder := Path(request.run_dir).expanduser()).is_dir() and (note := note_on_best(folder)):
        warn(note)
    torch.set_num_threads(1)
    try:
        policy = script.load_policy(checkpoint)
    except (KeyError, RuntimeError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the checkpoint is damaged or does not fit {Path(str(script.__file__)).name} ({first_line(error)}). "
            "If another script trained it, name that with --script."
        ) from None
    return Trained(checkpoint, script, args, policy)


def check_output(path: Path, overwrite: bool) -> None:
    if path.is_dir() or (path.exists() and not overwrite):
        raise UsageError(f"{path} exists. Choose another --out" + ("." if path.is_dir() else ", or give --overwrite."))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {path.parent}: {error.strerror}. Choose another --out.") from None
