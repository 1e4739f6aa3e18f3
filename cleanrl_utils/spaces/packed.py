"""A nested observation as one array of bytes, which is all that a batch of environments can carry."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.actions import choices_of
from cleanrl_utils.spaces.images import VECTOR, layout_of
from cleanrl_utils.spaces.nesting import Path, entry_of, name_of, unlike_its_space

MASK = "action_mask"
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Field(NamedTuple):
    """One entry of an observation, as a network gets it."""

    path: Path
    space: Any
    kind: Literal["image", "vector", "bits", "choice"]
    dtype: type
    shape: tuple[int, ...]  # the space's, after an axis of frames if several are stacked
    layout: str = VECTOR  # of an image: h for the space's rows, w for its columns, c for its other axes

    @property
    def rows_axis(self) -> int:
        """Of an image, within `shape`."""
        return self.layout.index("h") + len(self.shape) - len(self.layout)

    def __str__(self) -> str:
        if self.kind == "choice":
            return str(self.space)
        return f"{self.kind}{list(self.space.shape)}" + f" as {self.layout}" * (self.kind == "image")


def _field(path: Path, space: Any, frames: int, layout: str) -> Field:
    shape = (frames,) * (frames > 1) + tuple(map(int, space.shape))
    is_bits = isinstance(space, spaces.MultiBinary) or space.dtype == bool
    if layout != VECTOR:
        fits_a_byte = is_bits or (space.dtype.kind != "f" and space.low.min() >= 0 and space.high.max() <= 255)
        return Field(path, space, "image", np.uint8 if fits_a_byte else np.float32, shape, layout)
    if is_bits:
        return Field(path, space, "bits", np.float32, shape)
    if isinstance(space, spaces.Box):
        return Field(path, space, "vector", np.float64, shape)
    return Field(path, space, "choice", np.int64, shape)


def _is_in_range(value: np.ndarray, first: np.ndarray, counts: np.ndarray) -> bool:
    if value.size == 1:  # several times faster, for a Discrete
        return 0 <= value.item() - first.item() < counts.item()
    offsets = value.reshape(-1, len(first)) - first
    return not np.count_nonzero((offsets < 0) | (offsets >= counts))


class Packed(gym.Space):
    """The bytes of the last `frames` observations, the oldest first. Each entry keeps a type of its own.

    `mask_size` is 0 without an action mask. `mask_path` leads to the mask if it is part of the observation, and with
    `sees_mask` it is one of the network's inputs too. An entry that `layouts` lacks is read as its space suggests.
    """

    def __init__(
        self,
        entries: Mapping[Path, gym.Space],
        frames: int = 1,
        mask_size: int = 0,
        mask_path: Path | None = None,
        sees_mask: bool = False,
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        self.entries, self.frames = dict(entries), frames
        self.mask_size, self.mask_path, self.sees_mask = mask_size, mask_path, sees_mask
        self._stored: dict[str, Field] = {}
        for path, space in entries.items():
            name = name_of(path) or "obs"
            self._stored[name] = _field(path, space, frames, layout_of(name, space, layouts or {}))
        self.layouts = {name: field.layout for name, field in self._stored.items()}
        if len(self._stored) < len(entries):
            raise UsageError("two entries of the observation have the same dotted name. Rename one.")
        self.fields = dict(self._stored)
        if sees_mask:
            self.fields[MASK] = _field((MASK,), spaces.MultiBinary(mask_size), 1, VECTOR)
        self._ranges = {name: choices_of(each.space) for name, each in self._stored.items() if each.kind == "choice"}
        layout: list[Any] = [(name, each.dtype, each.space.shape) for name, each in self._stored.items()]
        self.record = np.dtype(layout + [(MASK, bool, (mask_size,))] * bool(mask_size))
        self.frame_bytes = self.record.itemsize
        super().__init__((frames * self.frame_bytes,), np.uint8)

    @property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.fields.values())

    def pack(self, obs: Any, mask: Any = True, batch: tuple[int, ...] = (), skip: Sequence[str] = ()) -> np.ndarray:
        """One frame, [*batch, bytes]. The entries named in `skip` are not looked for, and stay zero."""
        records = np.zeros((*batch, 1), self.record)
        rows = records[..., 0]
        for name, field in self._stored.items():
            if name not in skip:
                rows[name] = self._checked(obs, name, field, batch)
        if self.mask_size:
            rows[MASK] = mask
        return records.view(np.uint8)

    def _checked(self, obs: Any, name: str, field: Field, batch: tuple[int, ...]) -> np.ndarray:
        value, problem = entry_of(obs, field.path, field.space, batch), None
        is_cast_to_whole = field.dtype in (np.uint8, np.int64) and value.dtype != field.dtype
        if value.dtype.kind not in "biuf":
            problem = "is not made of numbers"
        elif value.dtype.kind == "f" and not np.isfinite(value).all():
            problem = "is NaN or infinite"
        elif is_cast_to_whole and (value.astype(field.dtype) != value).any():
            problem = "has fractions, or is out of range"
        elif field.kind == "choice" and not _is_in_range(value, *self._ranges[name]):
            problem = f"is {value}"
        if problem:
            raise unlike_its_space(field.path, problem, field.space)
        return value

    def unpack(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        """From [batch, bytes] to each entry by its name, [batch, *shape], and the newest mask, [batch, choices]."""
        records = np.ascontiguousarray(packed).view(self.record)  # [batch, frames]
        found = {name: records[name].reshape(len(records), *each.shape).copy() for name, each in self._stored.items()}
        return found | {MASK: records[MASK][:, -1].copy()} if self.mask_size else found

    def __repr__(self) -> str:
        """All that a network's weights depend on."""
        parts = [f"{name}: {field}" for name, field in self.fields.items()]
        mask = f" with a mask of {self.mask_size}" * bool(self.mask_size)
        return "{" + ", ".join(parts) + "}" + f" x {self.frames} frames" * (self.frames > 1) + mask
