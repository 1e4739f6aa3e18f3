"""The memory behind a replay buffer: the newest rows of a table, kept beside the checkpoint in files that only grow.

A checkpoint lists its files, each with a length and a checksum. Rows are written before the checkpoint that lists them,
and a file is deleted only after one that no longer does. So a kill leaves at worst some bytes that nothing lists.
"""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.base.errors import UsageError, warn
from cleanrl_utils.config.checks import check_fits

FLOAT32 = np.dtype("<f4")
FILES = 8  # a full table lies in about this many, so that the disk holds little more than the memory does
IF_TOO_LARGE = "Lower --buffer-size."
IF_LOST = "Copy the whole run folder again, or give --no-save-buffer to go on with an empty buffer."


class File(NamedTuple):
    start: int  # rows are numbered from the first that was ever added
    stop: int
    checksum: int

    def path(self, folder: Path) -> Path:
        return folder / f"{self.start:012d}.f32"


class StoredRows:
    """Keeps the newest `capacity` rows of `width` numbers. As a part of a run's state, it is saved with that run.

    Its `state_dict` holds no rows, and can still be saved after up to `most_added` further rows have been added.
    """

    def __init__(self, capacity: int, width: int, most_added: int, on_disk: bool) -> None:
        shape = (capacity + most_added, width)
        check_fits(shape[0] * width * FLOAT32.itemsize, "The replay buffer", IF_TOO_LARGE)
        try:
            self._ring = np.empty(shape, FLOAT32)  # takes memory only as it is filled
        except MemoryError:
            raise UsageError(f"this process may not have the memory for the replay buffer. {IF_TOO_LARGE}") from None
        self.capacity, self.width, self.on_disk = capacity, width, on_disk
        self._count = 0
        self._files: list[File] = []

    def __len__(self) -> int:
        return min(self._count, self.capacity)

    def append(self, rows: np.ndarray) -> None:  # [rows, width]
        self._ring[np.arange(self._count, self._count + len(rows)) % len(self._ring)] = rows
        self._count += len(rows)

    def take(self, indices: np.ndarray, columns: int | slice = slice(None)) -> np.ndarray:
        """Copies of these rows. 0 is the oldest, and an index past the newest gives the newest."""
        numbers = np.minimum(indices + (self._count - len(self)), self._count - 1)
        return self._ring[numbers % len(self._ring), columns]

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "width": self.width}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the list of files. `read` then fetches their rows."""
        if state["width"] != self.width:
            raise ValueError(f"its replay buffer has rows of {state['width']} numbers, not {self.width}")
        self._files = [File(*map(int, entry)) for entry in state.get("files", ())]
        self._count = int(state["count"])

    def _pieces(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Views of the memory that holds these rows, in order."""
        while start < stop:
            place = start % len(self._ring)
            yield (piece := self._ring[place : place + stop - start])
            start += len(piece)

    def write(self, state: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Add the rows of `state` that the files lack, and return what a checkpoint needs to find them all."""
        if not self.on_disk:
            return state
        count = state["count"]
        oldest = max(0, count - self.capacity)
        files = [file for file in self._files if file.stop > oldest]
        rows_in_a_file = -(-self.capacity // FILES)
        while (start := files[-1].stop if files else oldest) < count:
            has_room = files and start - files[-1].start < rows_in_a_file
            file = files.pop() if has_room else File(start, start, 0)
            files.append(self._extend(file, min(count, file.start + rows_in_a_file), folder))
        self._files = files
        return state | {"files": [list(file) for file in files]}

    def _extend(self, file: File, stop: int, folder: Path) -> File:
        folder.mkdir(exist_ok=True)
        checksum, length = file.checksum, (file.stop - file.start) * self._ring[0].nbytes
        with file.path(folder).open("ab") as stream:
            stream.truncate(length)  # a save that was cut short may have left more
            for piece in self._pieces(file.stop, stop):
                stream.write(piece.data)
                checksum = zlib.crc32(piece.data, checksum)
            stream.flush()
            os.fsync(stream.fileno())
        return File(file.start, stop, checksum)

    def delete_unlisted(self, folder: Path) -> None:
        """Call once the checkpoint with the last `write`'s list is on the disk."""
        if self.on_disk:
            for path in set(folder.glob("*.f32")) - {file.path(folder) for file in self._files}:
                path.unlink(missing_ok=True)

    def leave_disk(self, folder: Path) -> None:
        """Delete the files, and write no more. The rows stay in memory."""
        self._files = []
        self.delete_unlisted(folder)
        self.on_disk = False

    def read(self, folder: Path) -> None:
        """Fetch the listed rows. If they are lost, only a table that is not to be kept on disk goes on."""
        is_listed = bool(self._files) or not self._count
        if problem := self._read_files(folder) if is_listed else "this checkpoint was saved without one":
            if self.on_disk and is_listed:
                raise UsageError(f"the replay buffer cannot be restored: {problem}. {IF_LOST}")
            warn(f"The run goes on with an empty replay buffer: {problem}.")
            self._count, self._files = 0, []

    def _read_files(self, folder: Path) -> str | None:
        """Returns what is wrong, if anything. Rows that are too old to keep are overwritten by the later ones."""
        reached = self._count - len(self)
        for file in self._files:
            path, checksum = file.path(folder), 0
            if file.start > reached:
                break
            try:
                with path.open("rb") as stream:
                    for piece in self._pieces(file.start, file.stop):
                        if stream.readinto(piece.data) < piece.nbytes:
                            return f"{path} is shorter than it was"
                        checksum = zlib.crc32(piece.data, checksum)
            except OSError as error:
                return f"{path} is missing" if isinstance(error, FileNotFoundError) else f"{path}: {error.strerror}"
            if checksum != file.checksum:
                return f"{path} is damaged, or belongs to another run"
            reached = file.stop
        return None if reached == self._count else "the checkpoint does not list all of its rows"
