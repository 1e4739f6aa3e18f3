"""Spaces as plain values for a checkpoint, and the layout by which an observation becomes a network's input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cleanrl_utils.spaces.actions import Joined, WholeNumbers
from cleanrl_utils.spaces.frames import stacked
from cleanrl_utils.spaces.images import VECTOR
from cleanrl_utils.spaces.nesting import Path, leaves, name_of, names_left, pick
from cleanrl_utils.spaces.packed import Packed


class Entry(NamedTuple):
    space: gym.Space
    columns: np.ndarray  # [frames, size]  where it lies in the flat vector


class Encoded(spaces.Box):
    """The Box that a network reads: `frames` observations of `source`, the oldest first.

    Each is a flat vector, or with the `layout` chw or hwc an image, whose channels then come first. An action mask
    travels beside it. `mask_size` is 0 without one, and `mask_path` leads to one that is part of the observation.
    """

    def __init__(
        self,
        source: gym.Space,
        frames: int = 1,
        layout: str = VECTOR,
        mask_size: int = 0,
        mask_path: Path | None = None,
    ) -> None:
        self.source, self.frames, self.layout = source, frames, layout
        self.mask_size, self.mask_path = mask_size, mask_path
        self.as_image = layout != VECTOR
        frame: Any = source if self.as_image else spaces.flatten_space(source)
        bounds = (self.encode(bound) if self.as_image else bound for bound in (frame.low, frame.high))
        low, high = (stacked(None, bound, frames) for bound in bounds)
        super().__init__(low, high, dtype=frame.dtype)
        parts = dict(source) if isinstance(source, spaces.Dict) else {}
        is_plain = all(isinstance(part, spaces.Box) and part.dtype == self.dtype for part in parts.values())
        self._plain_keys = list(parts) if is_plain else []  # these flatten in one call, several times as fast

    def encode(self, obs: Any) -> np.ndarray:
        """One frame."""
        if self.as_image:
            return np.moveaxis(obs, -1, -3) if self.layout == "hwc" else np.asarray(obs)
        if self._plain_keys:
            return np.concatenate([obs[key] for key in self._plain_keys], None, dtype=self.dtype, casting="unsafe")
        return spaces.flatten(self.source, obs)  # type: ignore[return-value]

    def encode_batch(self, obs: Any) -> np.ndarray:
        """One frame of each environment, from a VectorEnv's batch."""
        if self.as_image:
            return np.array(self.encode(obs), self.dtype)
        parts: list[Any] = []
        for path, space in leaves(self.source):
            rows = pick(obs, path)
            is_box = isinstance(space, spaces.Box)
            parts.append(np.reshape(rows, (len(rows), -1)) if is_box else [spaces.flatten(space, row) for row in rows])
        return np.concatenate(parts, axis=1, dtype=self.dtype, casting="unsafe")

    def entries(self) -> dict[str, Entry]:
        """A source that is not nested has one entry, with an empty name."""
        columns, found, start = np.arange(self.shape[0]).reshape(self.frames, -1), {}, 0
        for path, space in leaves(self.source):
            end = start + spaces.flatdim(space)
            found[name_of(path)] = Entry(space, columns[:, start:end])
            start = end
        return found


def encoding_of(space: gym.Space) -> Encoded:
    """A plain Box that a network reads is its own source: a vector, or an image with its channels first."""
    if isinstance(space, Encoded):
        return space
    return Encoded(space, layout="chw" if len(space.shape or ()) == 3 else VECTOR)


def visible_columns(space: spaces.Box, hidden_keys: Sequence[str]) -> list[int]:
    """The inputs that the actor may see."""
    if not hidden_keys:
        return list(range(space.shape[0]))
    entries = encoding_of(space).entries()
    seen = [entries[name].columns.ravel() for name in names_left(entries, "--critic-only-keys", hidden_keys)]
    return sorted(np.concatenate(seen).tolist())


def _plain(keys: Path) -> Path:
    return tuple(key if type(key) is int else str(key) for key in keys)


def describe_space(space: gym.Space) -> dict[str, Any]:
    """A space of another kind, such as Text, is described as the Box that it flattens to."""
    if isinstance(space, spaces.Box):
        box: dict[str, Any] = {"kind": "Box", "low": torch.tensor(space.low), "high": torch.tensor(space.high)}
        if isinstance(space, Encoded):
            box |= {"source": describe_space(space.source), "frames": space.frames, "layout": space.layout}
            box["mask"] = [space.mask_size, space.mask_path and _plain(space.mask_path)]
        return box
    if isinstance(space, Packed):
        entries = [(_plain(path), describe_space(part)) for path, part in space.entries.items()]
        mask = [space.mask_size, space.mask_path and _plain(space.mask_path), space.sees_mask]
        return {"kind": "Packed", "entries": entries, "frames": space.frames, "mask": mask, "layouts": space.layouts}
    if isinstance(space, Joined):
        return describe_space(space.source)
    if isinstance(space, WholeNumbers):
        return {"kind": "WholeNumbers", "source": describe_space(space.source)}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": torch.tensor(space.nvec), "start": torch.tensor(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "entries": dict(zip(_plain(tuple(space)), map(describe_space, space.values())))}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "entries": [describe_space(part) for part in space]}
    return describe_space(spaces.flatten_space(space))


def build_space(description: Mapping[str, Any]) -> Any:
    match description["kind"]:
        case "Box" if "source" in description:
            source = build_space(description["source"])
            return Encoded(source, description["frames"], description["layout"], *description["mask"])
        case "Box":
            low, high = description["low"].numpy(), description["high"].numpy()
            return spaces.Box(low, high, dtype=low.dtype)
        case "Packed":
            entries = {path: build_space(part) for path, part in description["entries"]}
            mask_size, mask_path, sees_mask = description["mask"]
            return Packed(entries, description["frames"], mask_size, mask_path, sees_mask, description["layouts"])
        case "WholeNumbers":
            return WholeNumbers(build_space(description["source"]))
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiBinary":
            return spaces.MultiBinary(description["shape"])
        case "Dict":  # from pairs, which Gymnasium does not sort
            return spaces.Dict([(key, build_space(part)) for key, part in description["entries"].items()])
        case "Tuple":
            return spaces.Tuple(map(build_space, description["entries"]))
    return spaces.MultiDiscrete(np.asarray(description["nvec"]), start=np.asarray(description["start"]))


def outline(space: gym.Space) -> str:
    """What a network's weights depend on. Two spaces with one outline take the same network."""
    if isinstance(space, Encoded) and isinstance(space.source, spaces.Dict | spaces.Tuple):
        return outline(space.source) + f" x {space.frames} frames" * (space.frames > 1)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return "{" + ", ".join(f"{name_of(path)}: {outline(part)}" for path, part in leaves(space)) + "}"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | Packed):
        return str(space)
    if isinstance(space, Joined):
        return outline(space.source)
    flat = space if isinstance(space, spaces.Box | spaces.MultiBinary) else spaces.flatten_space(space)
    return f"{type(flat).__name__.replace('Encoded', 'Box')}{list(flat.shape or ())}"


def misfit(trained: gym.Space, actual: gym.Space) -> str | None:
    """Both outlines if they differ. Beside a plain Box, which has no entries, only the size is compared."""
    if isinstance(trained, Encoded) != isinstance(actual, Encoded) and trained.shape == actual.shape:
        return None
    return None if outline(trained) == outline(actual) else f"{outline(trained)}, but this task has {outline(actual)}"
