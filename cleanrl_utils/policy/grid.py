"""A policy's return and success over a grid of the environment's arguments, as a table and a picture."""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.base.files import replacing
from cleanrl_utils.base.progress import figure
from cleanrl_utils.config.values import convert_value
from cleanrl_utils.policy.evaluation import Evaluation

MOST_POINTS = 1000
Axes = dict[str, list[Any]]


def _values(text: str) -> list[Any]:
    """JSON or Python values with commas between them, or else bare words."""
    try:
        return convert_value(f'{{"values": [{text}]}}', dict)["values"]
    except ValueError:
        words = [word.strip() for word in text.split(",") if word.strip()]
        if re.search(r"""[][{}()"'\s]""", "".join(words)):
            raise
        return [_values(word)[0] for word in words] if "," in text else words


def read_axes(words: Sequence[str]) -> Axes:
    """From `friction=0.4,1 mass=1,1.5`. Spaces around a comma or the sign change nothing."""
    axes: Axes = {}
    for text in re.split(r"\s+(?=[A-Za-z_][\w.]*\s*=)", " ".join(words).strip()):
        name, _, values = (part.strip() for part in text.partition("="))
        if name in axes:
            raise UsageError(f"--grid names {name} twice. Give all its values at once.")
        with suppress(ValueError):
            axes[name] = _values(values)
        if not (name and axes.get(name)):
            raise UsageError(f"--grid takes NAME=VALUE,VALUE, such as friction=0.4,1, and not {text!r:.200}.")
    if (count := np.prod([len(values) for values in axes.values()], dtype=float)) > MOST_POINTS:
        raise UsageError(f"--grid has {count:,.0f} points, and takes up to {MOST_POINTS:,}. Give fewer values.")
    return axes


def points_of(axes: Axes) -> list[dict[str, Any]]:
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def as_kwargs(point: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each axis. A dotted name is an entry of a dict."""
    nested = []
    for name, value in point.items():
        for key in reversed(name.split(".")):
            value = {key: value}
        nested.append(value)
    return nested


def _shown(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def table(axes: Axes, results: Sequence[Evaluation]) -> str:
    has_success = any(result.success_rate is not None for result in results)
    rows = [[*axes, "return", "+-", *["success"] * has_success]]
    for point, result in zip(points_of(axes), results):
        success = [f"{result.success_rate or 0:.0%}"] * has_success
        rows.append([*map(_shown, point.values()), figure(result.mean), figure(result.std), *success])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths)) for row in rows)


def draw(axes: Axes, results: Sequence[Evaluation], path: Path) -> None:
    """The last argument runs across, and the others down."""
    import matplotlib
    from matplotlib.figure import Figure

    *down, across = axes
    rows = [", ".join(map(_shown, point.values())) for point in points_of({name: axes[name] for name in down})]
    shape = len(rows), len(axes[across])
    panels: dict[str, Any] = {"Return": ([result.mean for result in results], figure, {})}
    if any(result.success_rate is not None for result in results):
        panels["Success"] = [result.success_rate or 0 for result in results], "{:.0%}".format, {"vmin": 0, "vmax": 1}
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        size = len(panels) * min(25, 1.3 + 0.75 * shape[1]), min(50, 1.1 + 0.45 * shape[0])
        picture = Figure(size, layout="constrained")
        for plot, (title, (values, as_text, scale)) in zip(
            picture.subplots(1, len(panels), squeeze=False)[0], panels.items()
        ):
            cells = plot.imshow(np.reshape(values, shape), aspect="auto", **scale)
            for (row, column), value in zip(np.ndindex(shape), values):
                colour = "black" if cells.norm(value) > 0.6 else "white"
                plot.text(column, row, as_text(value), ha="center", va="center", color=colour)
            plot.set_xticks(range(shape[1]), list(map(_shown, axes[across])))
            plot.set_yticks(range(shape[0]), rows)
            plot.set(title=title, xlabel=across, ylabel=", ".join(down))
        with replacing(path) as temporary:
            picture.savefig(temporary, dpi=150, format=path.suffix[1:].lower())
