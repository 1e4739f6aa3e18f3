"""Which entries of an observation are images, and where their rows and columns lie.

A layout has a letter for each axis: h for the rows, w for the columns, and c for any other. Or it is VECTOR.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from cleanrl_utils.base.errors import UsageError

VECTOR = "vector"
SHORTEST_SIDE = 5
SHORTEST_SIDE_OF_FLOATS = 16  # with only two axes, where a small one is more often a matrix


def has_axes(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) and len(space.shape) >= 2


def layout_with_rows_at(axis: int, axes: int) -> str:
    return "c" * axis + "hw" + "c" * (axes - axis - 2)


def likely_layouts(space: Any) -> list[str]:
    """Several if the space does not tell.

    The rows and columns are neighbouring axes, neither of them far shorter than another pair's. A square pair wins.
    """
    if not has_axes(space):
        return [VECTOR]
    shape = space.shape
    if len(shape) == 2:
        return _image_or_table(space)
    sides = [min(shape[axis : axis + 2]) for axis in range(len(shape) - 1)]
    axes = [axis for axis, side in enumerate(sides) if side >= max(SHORTEST_SIDE, max(sides) / 4)]
    square = [axis for axis in axes if shape[axis] == shape[axis + 1]]
    return [layout_with_rows_at(axis, len(shape)) for axis in square or axes] or [VECTOR]


def _image_or_table(space: Any) -> list[str]:
    """An image's pixels share one range. A table's columns each have their own, or none."""
    rows, columns = space.shape
    is_float = space.dtype.kind == "f"
    if min(rows, columns) < (SHORTEST_SIDE_OF_FLOATS if is_float else SHORTEST_SIDE):
        return [VECTOR]
    if isinstance(space, gym.spaces.Box):
        low, high = float(space.low.min()), float(space.high.max())
        if not (high - low < 1e6 and low == space.low.max() and high == space.high.min()):
            return [VECTOR]
    return ["hw", VECTOR] if is_float and rows != columns else ["hw"]


def given_layouts(entries: Mapping[str, Any], read_as: Sequence[str]) -> dict[str, str]:
    """What --read-as says. A layout with no name is for each entry that it fits, unless that has one of its own."""
    shapes = {name: space.shape for name, space in entries.items() if has_axes(space)}
    layouts: dict[str, str] = {}
    for word in sorted(read_as, key=lambda word: "=" in word):
        entry, _, layout = word.rpartition("=")
        layout = layout.lower()
        if not re.fullmatch(f"c*hwc*|{VECTOR}", layout):
            raise UsageError(
                f"--read-as {word}: give vector, or a letter for each axis, as in hwc or chw: h for the rows, "
                "then w for the columns, and c for any other."
            )
        named = [name for name in shapes if entry in ("", name)]
        if not (fitting := [name for name in named if layout == VECTOR or len(layout) == len(shapes[name])]):
            known = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "none"
            raise UsageError(f"--read-as {word} fits no entry. Those with two axes or more are: {known}.")
        layouts |= dict.fromkeys(fitting, layout)
    return layouts


def layout_of(name: str, space: Any, given: Mapping[str, str]) -> str:
    first, *others = [given[name]] if name in given else likely_layouts(space)
    if others:
        flags = " or ".join(f"--read-as {name}={layout}" for layout in (first, *others))
        raise UsageError(
            f"{name}, of the shape {space.shape}, can be read in more than one way. Give {flags} "
            "(h: rows, w: columns, c: channels, vector: no image)."
        )
    return first
