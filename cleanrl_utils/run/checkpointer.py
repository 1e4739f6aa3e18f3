"""A run's state: a copy of it after each good update, and the checkpoints that are written from it or read into it."""

import dataclasses
import errno
import json
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from cleanrl_utils.base import sources
from cleanrl_utils.base.errors import UsageError, first_line, warn
from cleanrl_utils.base.files import write_bytes
from cleanrl_utils.base.progress import say
from cleanrl_utils.base.seeding import random_states, set_random_states
from cleanrl_utils.config.run_args import ScriptArgs
from cleanrl_utils.config.values import as_stored
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.run.scores import Scores
from cleanrl_utils.spaces.encoded import describe_space, misfit
from cleanrl_utils.store import checkpoint as checkpoints
from cleanrl_utils.store import run_folder
from cleanrl_utils.store.checkpoint import Checkpoint
from cleanrl_utils.store.events import event_files
from cleanrl_utils.store.rows import StoredRows

CARRIED_OVER = ("agent", "normalizer", "scaler")  # --init-from loads the parts of the state whose names end so
DOES_NOT_FIT = (KeyError, ValueError, TypeError, RuntimeError)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SMALL_FILES_BYTES = 1 << 18  # the rest of a checkpoint, the summary and the end of the logs


def stored_config(args: ScriptArgs) -> dict[str, Any]:
    config = as_stored(dataclasses.asdict(args) | {"resume": None})
    if isinstance(asked := config.get("automatic"), dict):
        config["automatic"] = {name: config[name] for name in asked if config.get(name) is not None}
    return config


def _align_moments(optimizer: torch.optim.Optimizer) -> None:
    """Fused Adam reads a weight and its moments in one memory order, and another device may have stored another."""
    for weights, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == weights.shape and value.stride() != weights.stride():
                state[name] = torch.empty_like(weights, dtype=value.dtype).copy_(value)


class Checkpointer:
    folder: Path  # set once the run has one

    def __init__(self, args: ScriptArgs, script: Path, envs: Envs, state: Mapping[str, Any], scores: Scores) -> None:
        self._envs, self._state, self._scores = envs, state, scores
        self._tables = {name: part for name, part in state.items() if isinstance(part, StoredRows)}  # in folder / name
        self._final_step = args.num_iterations * args.batch_size
        self.config = stored_config(args)
        self.code = sources.script_files(script, type(args))
        models = sources.model_files(json.dumps(args.env_kwargs, ensure_ascii=False, default=str))
        self._digests = {
            "code_sha256": sources.digest(self.code),
            "env_sha256": sources.digest(sources.env_files(args.env_id, args.wrappers) + models),
        }
        self.identity: dict[str, Any] = {
            "script": script.stem,
            "script_is_builtin": run_folder.is_builtin(script),
            "script_sha256": sources.digest([script]),
            **self._digests,
            "run_id": uuid.uuid4().hex[:12],
            "job_id": run_folder.own_job(),
            "git_commit": run_folder.git_commit(script),
            "versions": run_folder.package_versions(),
        }
        self._spaces = {
            "observation": describe_space(envs.observation_space),
            "action": describe_space(envs.action_space),
        }
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()
        self._finished: Path | None = None
        self.lock = threading.RLock()  # the watchdog saves from its own thread

    def start_from(self, location: str) -> None:
        """Take another run's networks and normalisers, and none of its progress."""
        checkpoint, envs = checkpoints.load_checkpoint(location), self._envs
        observations, actions = checkpoints.stored_spaces(checkpoint)
        fix = "Give a task with the same spaces, or leave --init-from out."
        if problem := misfit(observations, envs.observation_space):
            raise UsageError(f"--init-from {location} was trained on the observations {problem}. {fix}")
        if actions != checkpoints.build_space(self._spaces["action"]):
            raise UsageError(
                f"--init-from {location} was trained for the actions {actions}, but this task has {envs.action_space}. "
                + fix
            )
        try:
            for name, part in self._state.items():
                if name.endswith(CARRIED_OVER) and name != "reward_scaler":  # the new task may pay in another unit
                    checkpoints.load_part(part, checkpoint, name)
        except DOES_NOT_FIT as error:
            raise UsageError(
                f"--init-from {location} holds networks of {checkpoint['script']}.py that do not fit this script's "
                f"({' '.join(str(error).split()):.300}). Use the script that trained it."
            ) from None

    def restore(self) -> Checkpoint:
        folder = self.folder
        checkpoint = checkpoints.load_checkpoint(folder)
        try:
            if problem := misfit(checkpoints.stored_spaces(checkpoint)[0], self._envs.observation_space):
                raise ValueError(f"it has the observations {problem}")
            for name, part in self._state.items():
                checkpoints.load_part(part, checkpoint, name)
                if isinstance(part, torch.optim.Optimizer):
                    _align_moments(part)
            set_random_states(checkpoint["random_states"])
            self._scores.restore(checkpoint)
            self.identity["job_id"] = run_folder.own_job() or checkpoint["job_id"]
            if event_files(folder) and checkpoint["run_name"] == folder.resolve().name:  # a copy is a run of its own
                self.identity["run_id"] = checkpoint["run_id"]
        except DOES_NOT_FIT as error:
            raise UsageError(
                f"the checkpoint in {folder} does not fit this script and environment ({first_line(error)}). "
                "Resume it with the code that wrote it; the folder has a copy."
            ) from None
        self.config |= {name: value for name, value in checkpoint["config"].items() if name not in self.config}
        self.identity |= {key: checkpoint[key] for key in self._digests}
        self.saved_step = checkpoint["global_step"]
        return checkpoint

    def go_on_from(self, checkpoint: Checkpoint) -> None:
        """After `restore`, for a run that is to train on."""
        if checkpoint["global_step"] < self._final_step:
            for name, table in self._tables.items():
                table.read(self.folder / name)
        if checkpoint["env_sha256"] and self._digests["env_sha256"] != checkpoint["env_sha256"].split("+")[-1]:
            warn("The code of the environment or its wrappers has changed since this run was saved.")
        self.identity |= {key: sources.joined(checkpoint[key], now) for key, now in self._digests.items()}
        if self._scores.metrics["finished"]:
            self._scores.metrics["finished"] = False
            self._finished = self.folder / f"finished-{self.saved_step}.pt"  # copied just before the next save
            say(f"The finished policy will be kept as {self._finished}")

    def take_snapshot(self, step: int, env_states: list[list[Any]] | None) -> None:
        parts = {name: part.state_dict() for name, part in self._state.items()}
        snapshot = {
            "format_version": checkpoints.FORMAT_VERSION,
            **self.identity,
            "run_name": self.folder.resolve().name,
            "config": self.config,
            "spaces": self._spaces,
            "global_step": step,
            **self._scores.stored(),
            "random_states": random_states(),
            "env_states": env_states,
            **checkpoints.map_tensors(parts, torch.clone),
        }
        with self.lock:  # a table keeps the rows of the last snapshot only, so a save in another thread must end first
            self.snapshot: Checkpoint = snapshot

    def reserve_room(self) -> None:
        """For one checkpoint, which holds the networks, and Adam's two moments of each weight that learns."""
        agent = self._state["agent"]
        modules = [part for part in self._state.values() if isinstance(part, torch.nn.Module)]
        size = SMALL_FILES_BYTES + sum(tensor.nbytes for part in modules for tensor in part.state_dict().values())
        size += 2 * sum(weights.nbytes for weights in agent.parameters() if weights.requires_grad)
        try:
            (self.folder / ".reserve").write_bytes(bytes(size))
        except OSError as error:
            self.release_room()
            warn(f"A checkpoint may take {size / 1e6:.1f} MB, and may not fit ({error.strerror}). Free some space.")

    def release_room(self) -> None:
        with suppress(OSError):
            (self.folder / ".reserve").unlink()

    def save(self) -> None:
        """The weights come first: where they and a replay buffer do not both fit, the buffer gives up its room."""
        try:
            self._write()
        except OSError as error:
            if error.errno not in NO_ROOM or not any(table.on_disk for table in self._tables.values()):
                raise
            for name, table in self._tables.items():
                table.leave_disk(self.folder / name)
            warn(f"The replay buffer is not saved any more ({error.strerror}). A resume will have an empty one.")
            self._write()

    def _write(self) -> None:
        snapshot, folder = self.snapshot, self.folder
        if self._finished:
            write_bytes(self._finished, (folder / "checkpoint.pt").read_bytes())
            self._finished = None
        listings = {name: table.write(snapshot[name], folder / name) for name, table in self._tables.items()}
        checkpoints.save(snapshot | listings, folder / "checkpoint.pt")
        self.saved_step, self.saved_at = snapshot["global_step"], time.monotonic()
        for name, table in self._tables.items():
            table.delete_unlisted(folder / name)
