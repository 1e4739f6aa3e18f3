"""A grid of learning curves: the mean over seeds, in a band that shows their spread."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from cleanrl_utils.results import look as looks
from cleanrl_utils.results.aggregates import has_enough_seeds, resampled_range
from cleanrl_utils.results.look import LookArgs, line_style
from cleanrl_utils.results.records import CURVE_POINTS, Curve
from cleanrl_utils.results.reference import Reference
from cleanrl_utils.results.selection import Comparison
from cleanrl_utils.results.tables import to_csv

PANEL = 3.4, 2.6  # inches
MANY_PANELS = 12
AXIS_NAMES = {"steps": "Environment steps", "seconds": "Wall time (seconds)"}
# What a panel may hold besides the curves, as the legend shows it.
MARKS: dict[str, dict[str, Any]] = {
    "published": {"color": "0.35", "linestyle": ":", "linewidth": 1},
    "last value held": {"color": "0.35", "linestyle": (0, (2, 2)), "linewidth": 1},
    "final evaluation": {"color": "0.35", "linestyle": "", "marker": "D", "markersize": 4, "fillstyle": "none"},
}


class Line(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    edges: np.ndarray | None  # [2, points]  of the band


def _smoothed(x: np.ndarray, values: np.ndarray, share: float) -> np.ndarray:
    """A moving average that is centred, so that it does not lag. Its window narrows towards the ends."""
    if not share:
        return values
    reach = np.minimum(share * x[-1] / 2, np.minimum(x - x[0], x[-1] - x))
    inside = np.abs(x[:, None] - x) <= reach[:, None] * (1 + 1e-9)
    return np.where(inside, values, 0).sum(1) / inside.sum(1)


def _values_on(grid: np.ndarray, curves: Sequence[Curve], axis: str, look: LookArgs) -> np.ndarray:  # [seeds, points]
    xs = [getattr(curve, axis) for curve in curves]
    return np.array([np.interp(grid, x, _smoothed(x, curve.values, look.smooth)) for x, curve in zip(xs, curves)])


def _edges(values: np.ndarray, kind: str) -> np.ndarray | None:  # [seeds, points] -> [2, points]
    seeds = np.arange(len(values))
    if kind == "none" or len(seeds) < 2 or (kind == "ci" and not has_enough_seeds([seeds])):
        return None
    if kind == "range":
        return np.array([values.min(0), values.max(0)])
    if kind == "ci":
        return resampled_range(lambda drawn: np.array([values[chosen].mean(0) for chosen in drawn[0]]), [seeds])
    reach = values.std(0, ddof=1) / (math.sqrt(len(seeds)) if kind == "sem" else 1)
    return values.mean(0) + np.array([-reach, reach])


def line_of(curves: Sequence[Curve], axis: str, look: LookArgs) -> Line:
    """Over the range that all seeds cover, so that the mean never jumps as some drop out."""
    xs = [getattr(curve, axis) for curve in curves]
    end = min(x[-1] for x in xs)
    start = min(end, max(x[0] for x in xs))
    grid = xs[0] if len(curves) == 1 else np.unique(np.linspace(start, end, CURVE_POINTS))
    values = _values_on(grid, curves, axis, look)
    return Line(grid, values.mean(0), _edges(values, look.band))


def curves_csv(comparison: Comparison, look: LookArgs) -> str:
    """The points of the figure against steps, as drawn."""
    rows: list[Sequence[object]] = [("env_id", "label", "step", "mean", "low", "high", "n")]
    for (env_id, label), curves in comparison.cells.items():
        line = line_of(curves, "steps", look)
        edges = [(None, None)] * len(line.x) if line.edges is None else line.edges.T.tolist()
        points = zip(line.x.tolist(), line.mean.tolist(), edges)
        rows += [(env_id, label, step, mean, low, high, len(curves)) for step, mean, (low, high) in points]
    return to_csv(rows)


def _end_of(curve: Curve, axis: str) -> float:
    """Where the run ended. Its time is scaled from that of its last episode."""
    steps = max(curve.end, curve.steps[-1])
    return steps if axis == "steps" else curve.seconds[-1] * steps / max(1, curve.steps[-1])


def _draw_curve(axes: Any, curves: Sequence[Curve], axis: str, look: LookArgs, style: dict[str, Any]) -> set[str]:
    line = line_of(curves, axis, look)
    axes.plot(line.x, line.mean, marker="o" if len(line.x) == 1 else None, **style)
    if line.edges is not None:
        axes.fill_between(line.x, *line.edges, color=style["color"], alpha=0.18, linewidth=0)
    ends = [_end_of(curve, axis) for curve in curves]
    shortest = min(curve.steps[-1] for curve in curves)
    if np.mean(ends) <= line.x[-1] or shortest > 0.9 * max(_end_of(curve, "steps") for curve in curves):
        return set()
    # Some seed ended no more episodes, or stopped early. It keeps its last value, and the others go on.
    rest = np.linspace(line.x[-1], max(ends), CURVE_POINTS // 4)
    held = _values_on(rest, curves, axis, look).mean(0)
    axes.plot(rest, held, **MARKS["last value held"] | {"color": style["color"]})
    return {"last value held"}


def _draw_panel(
    axes: Any, comparison: Comparison, env_id: str, axis: str, references: Sequence[Reference], look: LookArgs
) -> set[str]:
    """Returns the names of the marks that were drawn."""
    marks: set[str] = set()
    missing = [label for label in comparison.labels if (env_id, label) not in comparison.cells]
    has_stale = any(comparison.is_stale(env_id, label) for label in comparison.labels)
    steps = 0.0
    for index, label in enumerate(comparison.labels):
        if label in missing:
            continue
        curves = comparison.cells[env_id, label]
        style = line_style(index)
        marks |= _draw_curve(axes, curves, axis, look, style)
        if has_stale and (evaluations := comparison.scores(env_id, label, "evaluation")):
            end = np.mean([_end_of(curve, axis) for curve in curves])
            axes.plot(end, np.mean(evaluations), clip_on=False, **MARKS["final evaluation"] | {"color": style["color"]})
            marks.add("final evaluation")
        steps = max(steps, _end_of(curves[0], "steps"))
    for reference in references:
        if reference.env_id == env_id and (not reference.steps or 0.8 < steps / reference.steps < 1.25):
            axes.axhline(reference.score, **MARKS["published"])
            marks.add("published")
    if missing:
        text = f"missing: {missing[0][:30]}" if len(missing) == 1 else f"{len(missing)} curves missing"
        axes.text(0.98, 0.03, text, transform=axes.transAxes, ha="right", color="0.4", size="small", parse_math=False)
    axes.locator_params(nbins=4)
    axes.set_xlim(left=0)
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return marks


def _lay_out(figure: Figure, legend_height: float, look: LookArgs) -> None:
    if len(figure.axes) <= MANY_PANELS:
        figure.set_layout_engine("constrained")
        return
    # Fixed margins: a layout engine takes many seconds over 50 panels.
    width, height = figure.get_size_inches()
    unit = look.font_size / 9
    top = 1 - (0.45 * unit + legend_height) / height
    figure.subplots_adjust(0.85 * unit / width, 0.6 * unit / height, 1 - 0.25 / width, top, wspace=0.25, hspace=0.35)


def plot(comparison: Comparison, path: Path, axis: str, references: Sequence[Reference], look: LookArgs) -> None:
    count = len(comparison.env_ids)
    columns = min(count, look.columns or (count if count <= 3 else math.ceil(math.sqrt(count))))
    rows = math.ceil(count / columns)
    width = look.size[0] if look.size else max(6.0, PANEL[0] * columns)
    with mpl.rc_context(looks.style_of(look)):
        figure = Figure()
        marks: set[str] = set()
        for index, (env_id, title) in enumerate(zip(comparison.env_ids, look.titles or comparison.env_ids)):
            axes = figure.add_subplot(rows, columns, index + 1)
            axes.set_title(title, y=1)
            marks |= _draw_panel(axes, comparison, env_id, axis, references, look)

        names = [name for name in MARKS if name in marks]
        styles = [*map(line_style, range(len(comparison.labels))), *(MARKS[name] for name in names)]
        texts, legend_columns, legend_height = looks.legend_layout([*comparison.labels, *names], width, look)
        height = look.size[1] if look.size else max(3.6, PANEL[1] * rows) + 0.45 + legend_height
        figure.set_size_inches(width, height)
        _lay_out(figure, legend_height, look)
        handles = [Line2D([], [], **style) for style in styles]
        figure.legend(handles, texts, loc="outside upper center", ncols=legend_columns, frameon=False)
        xlabel = look.xlabel if axis == "steps" and look.xlabel is not None else AXIS_NAMES[axis]
        ylabel = looks.metric_name(comparison.metric) if look.ylabel is None else look.ylabel
        if rows == 1:
            figure.axes[0].set_ylabel(ylabel)
        else:
            figure.supylabel(ylabel, x=0.1 / width if count > MANY_PANELS else None)
        if count == 1:
            figure.axes[0].set_xlabel(xlabel)
        else:
            figure.supxlabel(xlabel, y=0.1 / height if count > MANY_PANELS else None)
        figure.savefig(path, dpi=look.dpi or (110 if count <= MANY_PANELS else 80))
