"""A grid of learning curves: the mean over seeds, in a band of one standard deviation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from cleanrl_utils.results.records import CURVE_POINTS, Curve
from cleanrl_utils.results.reference import Reference
from cleanrl_utils.results.selection import Comparison

STYLE: Any = {
    "text.parse_math": False,  # a label may hold a dollar sign
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
PANEL = 3.4, 2.6  # inches


def band(curves: Sequence[Curve], axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Over the range that every seed covers, so that the mean never jumps as seeds come and go."""
    xs = [getattr(curve, axis) for curve in curves]
    if len(curves) == 1:
        return xs[0], curves[0].values, None
    end = min(x[-1] for x in xs)
    grid = np.unique(np.linspace(min(end, max(x[0] for x in xs)), end, CURVE_POINTS))
    values = np.array([np.interp(grid, x, curve.values) for x, curve in zip(xs, curves)])
    return grid, values.mean(0), values.std(0, ddof=1)


def _line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", "-."][index // 10 % 3], "linewidth": 1.4}


def _draw_panel(axes: Any, comparison: Comparison, env_id: str, axis: str, references: Sequence[Reference]) -> bool:
    """Returns whether a published score was drawn."""
    missing, steps = [], 0.0
    for index, label in enumerate(comparison.labels):
        if (curves := comparison.cells.get((env_id, label))) is None:
            missing.append(label)
            continue
        x, mean, std = band(curves, axis)
        axes.plot(x, mean, marker="o" if len(x) == 1 else None, **_line_style(index))
        if std is not None:
            axes.fill_between(x, mean - std, mean + std, color=_line_style(index)["color"], alpha=0.18, linewidth=0)
        steps = max(steps, curves[0].steps[-1])
    comparable = [r.score for r in references if r.env_id == env_id and (not r.steps or 0.8 < steps / r.steps < 1.25)]
    for score in comparable:
        axes.axhline(score, color="0.35", linestyle=":", linewidth=1)
    if missing:
        text = f"missing: {missing[0][:30]}" if len(missing) == 1 else f"{len(missing)} curves missing"
        axes.text(0.98, 0.03, text, transform=axes.transAxes, ha="right", color="0.4", fontsize=8)
    axes.set_title(env_id, fontsize=9, y=1)
    axes.locator_params(nbins=4)
    axes.set_xlim(left=0)
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return bool(comparable)


def plot(
    comparison: Comparison, path: Path, axis: Literal["steps", "seconds"], references: Sequence[Reference] = ()
) -> None:
    count = len(comparison.env_ids)
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    labels = [label if len(label) <= 80 else label[:77] + "..." for label in comparison.labels]
    width = max(6.0, PANEL[0] * columns)
    legend_columns = max(1, min(len(labels) + 1, int(width / (0.7 + 0.07 * max(map(len, labels))))))
    top = 0.45 + 0.2 * math.ceil((len(labels) + bool(references)) / legend_columns)
    height = max(3.6, PANEL[1] * rows) + top
    with mpl.rc_context(STYLE):
        figure = Figure((width, height))
        # Fixed margins: a layout engine takes many seconds over 50 panels.
        margins = {"left": 0.85 / width, "right": 1 - 0.25 / width, "bottom": 0.6 / height, "top": 1 - top / height}
        grid = figure.add_gridspec(rows, columns, wspace=0.25, hspace=0.35, **margins)
        handles = [Line2D([], [], **_line_style(index)) for index in range(len(labels))]
        drawn = [
            _draw_panel(figure.add_subplot(grid[index]), comparison, env_id, axis, references)
            for index, env_id in enumerate(comparison.env_ids)
        ]
        if any(drawn):
            handles.append(Line2D([], [], color="0.35", linestyle=":"))
            labels.append("published")
        figure.legend(handles, labels, loc="upper center", ncols=legend_columns, frameon=False)
        figure.supxlabel("environment steps" if axis == "steps" else "wall time (seconds)", y=0.1 / height, fontsize=10)
        figure.supylabel(comparison.metric, x=0.1 / width, fontsize=10)
        figure.savefig(path, dpi=110 if count <= 12 else 80)
