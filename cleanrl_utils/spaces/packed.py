"""Nested observations and actions as single arrays, which is all that a batch of environments can carry."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.spaces.nesting import Path, leaves, name_of, pick

MASK = "action_mask"
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def image_axis(space: Any) -> int | None:
    """Where an image's rows are, with its columns next, or None if it is no image. All other axes are channels.

    Rows and columns are the two neighbouring axes whose shorter one is longest, and of those the most nearly square.
    """
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(shape := space.shape) < 2:
        return None
    axis = max(range(len(shape) - 1), key=lambda i: (min(shape[i : i + 2]), -abs(shape[i] - shape[i + 1]), i))
    may_be_a_table = len(shape) == 2 and np.dtype(space.dtype).kind == "f"
    return axis if min(shape[axis : axis + 2]) >= (16 if may_be_a_table else 5) else None


class Field(NamedTuple):
    """One entry of an observation, as a network gets it."""

    path: Path
    space: Any
    kind: Literal["image", "vector", "bits", "choice"]
    dtype: type
    shape: tuple[int, ...]  # the space's, after an axis of frames if several are stacked

    @property
    def rows_axis(self) -> int:
        """Of an image, within `shape`."""
        return (image_axis(self.space) or 0) + len(self.shape) - len(self.space.shape)


def _field(path: Path, space: Any, frames: int) -> Field:
    shape = (frames,) * (frames > 1) + tuple(map(int, space.shape))
    is_bits = isinstance(space, spaces.MultiBinary) or space.dtype == bool
    if image_axis(space) is not None:
        fits_a_byte = is_bits or (space.dtype.kind != "f" and space.low.min() >= 0 and space.high.max() <= 255)
        return Field(path, space, "image", np.uint8 if fits_a_byte else np.float32, shape)
    if is_bits:
        return Field(path, space, "bits", np.float32, shape)
    if isinstance(space, spaces.Box):
        return Field(path, space, "vector", np.float64, shape)
    return Field(path, space, "choice", np.int64, shape)


def choices_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each part of a discrete space. A Box has no such parts."""
    if isinstance(space, spaces.Box):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), np.int64), np.full(math.prod(space.shape), 2)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def _is_in_range(value: np.ndarray, first: np.ndarray, counts: np.ndarray) -> bool:
    if value.size == 1:  # several times faster, for a Discrete
        return 0 <= value.item() - first.item() < counts.item()
    offsets = value.reshape(-1, len(first)) - first
    return not np.count_nonzero((offsets < 0) | (offsets >= counts))


class Packed(gym.Space):
    """The bytes of the last `frames` observations, the oldest first. Each entry keeps a type of its own.

    `mask_size` is 0 without an action mask. `mask_path` leads to the mask if it is part of the observation, and with
    `sees_mask` it is one of the network's inputs too.
    """

    def __init__(
        self,
        entries: Mapping[Path, gym.Space],
        frames: int = 1,
        mask_size: int = 0,
        mask_path: Path | None = None,
        sees_mask: bool = False,
    ) -> None:
        self.entries, self.frames = dict(entries), frames
        self.mask_size, self.mask_path, self.sees_mask = mask_size, mask_path, sees_mask
        self._stored = {name_of(path) or "obs": _field(path, space, frames) for path, space in entries.items()}
        if len(self._stored) < len(entries):
            raise UsageError("two entries of the observation have the same dotted name. Rename one.")
        self.fields = dict(self._stored)
        if sees_mask:
            self.fields[MASK] = _field((MASK,), spaces.MultiBinary(mask_size), 1)
        self._ranges = {name: choices_of(each.space) for name, each in self._stored.items() if each.kind == "choice"}
        layout: list[Any] = [(name, each.dtype, each.space.shape) for name, each in self._stored.items()]
        self._record = np.dtype(layout + [(MASK, bool, (mask_size,))] * bool(mask_size))
        super().__init__((frames * self._record.itemsize,), np.uint8)

    @property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.fields.values())

    def with_frames(self, frames: int) -> "Packed":
        return Packed(self.entries, frames, self.mask_size, self.mask_path, self.sees_mask)

    def pack(self, obs: Any, mask: Any = True, batch: tuple[int, ...] = (), skip: Sequence[str] = ()) -> np.ndarray:
        """One frame, [*batch, bytes]. The entries named in `skip` are not looked for, and stay zero."""
        records = np.zeros((*batch, 1), self._record)
        rows = records[..., 0]
        for name, field in self._stored.items():
            if name not in skip:
                rows[name] = self._checked(obs, name, field, batch)
        if self.mask_size:
            rows[MASK] = mask
        return records.view(np.uint8)

    def _checked(self, obs: Any, name: str, field: Field, batch: tuple[int, ...]) -> np.ndarray:
        try:
            value = as_array(pick(obs, field.path))
        except (KeyError, IndexError, TypeError):
            raise UsageError(
                f"the observation has no entry {name}. It should have: {', '.join(self.fields)}."
            ) from None
        shape, problem = batch + field.space.shape, None
        if value.dtype.kind not in "biuf":
            problem = "is not made of numbers"
        elif value.shape != shape and [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            problem = f"has the shape {value.shape[len(batch) :]}"
        elif value.dtype.kind == "f" and not np.isfinite(value).all():
            problem = "is NaN or infinite"
        elif field.dtype in (np.uint8, np.int64) and value.dtype != field.dtype:
            problem = "has fractions, or is out of range" if (value.astype(field.dtype) != value).any() else None
        if not problem and field.kind == "choice":
            problem = None if _is_in_range(value, *self._ranges[name]) else f"is {value}"
        if problem:
            label = f"the observation's entry {name}" if field.path else "the observation"
            raise UsageError(f"{label} {problem}, and should be in {field.space!s:.200}.")
        return value.reshape(shape)

    def unpack(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        """From [batch, bytes] to each entry by its name, [batch, *shape], and the newest mask, [batch, choices]."""
        records = np.ascontiguousarray(packed).view(self._record)  # [batch, frames]
        found = {name: records[name].reshape(len(records), *each.shape).copy() for name, each in self._stored.items()}
        return found | {MASK: records[MASK][:, -1].copy()} if self.mask_size else found

    def __repr__(self) -> str:
        """All that a network's weights depend on."""
        parts = [
            f"{name}: {each.space if each.kind == 'choice' else f'{each.kind}{list(each.space.shape)}'}"
            for name, each in self.fields.items()
        ]
        mask = f" with a mask of {self.mask_size}" * bool(self.mask_size)
        return "{" + ", ".join(parts) + "}" + f" x {self.frames} frames" * (self.frames > 1) + mask


def action_entries(space: gym.Space) -> dict[str, Any]:
    """The entries of an action by name. One that is not nested has a single entry, `action`."""
    source = space.source if isinstance(space, Joined) else space
    return {name_of(("action", *path)): part for path, part in leaves(source)}


class Joined(gym.Space):
    """A Dict or Tuple action as one vector, in which the numbers of all its entries stand side by side."""

    def __init__(self, source: gym.Space) -> None:
        self.source = source
        self._ends = np.cumsum([math.prod(part.shape) for part in action_entries(source).values()])
        super().__init__((int(self._ends[-1]),), np.float64)

    def split(self, joined: np.ndarray) -> Any:
        """From [..., numbers] to the action as the environment takes it, or a batch of them."""
        pieces = iter(np.split(joined, self._ends[:-1], -1))

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build(part) for part in space)
            value = next(pieces).reshape(joined.shape[:-1] + space.shape).astype(space.dtype)
            return value if isinstance(space, spaces.Box) else value[()]

        return build(self.source)

    def __repr__(self) -> str:
        return repr(self.source)


def joined_space(space: gym.Space) -> Any:
    return Joined(space) if isinstance(space, spaces.Dict | spaces.Tuple) else space


def join(actions: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """From a batch of each entry, named as in `action_entries`, to a batch of `joined_space`."""
    if "action" in actions:
        return actions["action"]
    return torch.cat([value.cpu().reshape(len(value), -1).double() for value in actions.values()], 1)
