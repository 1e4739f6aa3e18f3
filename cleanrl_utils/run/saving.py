"""Write a run's files, in an order and with a reserve that keep its weights when the disk fills."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from cleanrl_utils.base.errors import warn
from cleanrl_utils.base.files import write_bytes, write_json
from cleanrl_utils.run.checkpointer import Checkpointer
from cleanrl_utils.run.logger import Logger

SMALL_FILES_BYTES = 1 << 18  # the rest of a checkpoint, the summary and the end of the logs


class Saver:
    logger: Logger

    def __init__(self, folder: Path, checkpointer: Checkpointer, summary: Callable[[], dict[str, Any]]) -> None:
        self._folder, self._checkpointer, self._summary = folder, checkpointer, summary
        self._reserve = folder / ".reserve"

    def keep_code(self, files: list[Path], step: int) -> None:
        """Of two files with one name, the second is kept under its folder's name as well."""
        names: list[str] = []
        for file in files:
            names.append(f"{file.parent.name}.{file.name}" if file.name in names else file.name)
            copy, code = self._folder / names[-1], file.read_bytes()
            if copy.exists() and copy.read_bytes() != code:
                copy = copy.with_suffix(f".from-step-{step}.py")
                warn(f"{file.name} has changed since this run began. The new code is kept as {copy.name}.")
            write_bytes(copy, code)

    def reserve_room(self, agent: torch.nn.Module) -> None:
        """For one checkpoint, which holds the agent, and Adam's two moments of each weight that learns."""
        size = SMALL_FILES_BYTES + sum(tensor.nbytes for tensor in agent.state_dict().values())
        size += 2 * sum(weights.nbytes for weights in agent.parameters() if weights.requires_grad)
        try:
            self._reserve.write_bytes(bytes(size))
        except OSError as error:
            self.release_room()
            warn(f"A checkpoint may take {size / 1e6:.1f} MB, and may not fit ({error.strerror}). Free some space.")

    def release_room(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()

    def write_summary(self) -> None:
        write_json(self._folder / "summary.json", self._summary())

    def write_last_summary(self) -> None:
        """With no room for a new file, it goes over the old one, so that the status is not left at `running`."""
        with suppress(OSError):
            try:
                self.write_summary()
            except OSError:
                with (self._folder / "summary.json").open("r+") as file:
                    json.dump(self._summary(), file, default=str)
                    file.truncate()

    def save(self) -> None:
        """The curve is to reach as far as the checkpoint does, but a failure there does not cost the weights."""
        with self._checkpointer.lock:
            try:
                self.logger.flush(to_disk=True)
            finally:
                self._checkpointer.save(self._folder)
            self.write_summary()

    def save_if_possible(self) -> None:
        try:
            self.save()
        except OSError as problem:
            if self._checkpointer.saved_step != self._checkpointer.snapshot["global_step"]:
                warn(f"No new checkpoint could be written: {problem.strerror}.")
            elif problem.filename is None:
                warn(f"The weights are saved, but not the end of the logs: {problem.strerror}.")
