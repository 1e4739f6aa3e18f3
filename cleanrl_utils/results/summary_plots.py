"""The interval plot and the performance profile of Agarwal et al. 2021 (arXiv 2108.13264)."""

from functools import partial
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from cleanrl_utils.results import aggregates
from cleanrl_utils.results.look import LookArgs, fitted, legend_layout, line_style, style_of
from cleanrl_utils.results.ranking import Ranking

TITLES = {"median": "Median", "interquartile mean": "IQM", "mean": "Mean", "optimality gap": "Optimality gap"}
THRESHOLDS = 101


def _save(figure: Figure, path: Path, ranking: Ranking, look: LookArgs) -> None:
    """A figure is written even with nothing to show, so that an earlier one of that name is not taken for it."""
    if not ranking.scores:
        figure.clear()
        figure.text(0.5, 0.5, "No environment has runs of every curve.", ha="center")
    figure.savefig(path, dpi=look.dpi or 110)


def plot_intervals(ranking: Ranking, path: Path, look: LookArgs) -> None:
    """A panel for each statistic, and in it a bar for each curve."""
    width = look.size[0] if look.size else 9.0
    rows = {label: row for row, label in enumerate(ranking.scores)}
    texts = [fitted(label, 0.3 * width, look) for label in rows]
    lines = max((text.count("\n") + 1 for text in texts), default=1)
    height = (7 + len(rows) * (1 + 1.2 * lines)) * look.font_size / 72
    with mpl.rc_context(style_of(look)):
        figure = Figure((width, height), layout="constrained")
        panels = dict(zip(TITLES, figure.subplots(1, len(TITLES), sharey=True)))
        for estimate in ranking.summaries:
            axes = panels[estimate.statistic]
            row = rows[estimate.label]
            color = line_style(ranking.comparison.labels.index(estimate.label))["color"]
            if interval := aggregates.usable_interval(estimate):
                axes.barh(row, interval[1] - interval[0], 0.6, interval[0], color=color, alpha=0.75)
                axes.vlines(estimate.value, row - 0.3, row + 0.3, color="black", linewidth=1)
            else:
                axes.plot(estimate.value, row, "o", color=color, markersize=4)
        for statistic, axes in panels.items():
            axes.set_title(TITLES[statistic])
            axes.set_yticks(list(rows.values()), texts)
            axes.set_ylim(len(rows) - 0.5, -0.6)
            axes.use_sticky_edges = False
            axes.margins(x=0.1)
            axes.locator_params(axis="x", nbins=3)
            axes.tick_params(axis="y", length=0)
            axes.grid(False, axis="y")
            axes.spines["left"].set_visible(False)
        has_intervals = all(map(aggregates.usable_interval, ranking.summaries))
        caveat = "" if has_intervals else " (a dot: too few seeds for an interval)"
        figure.supxlabel(fitted(f"Normalised {ranking.name_of(ranking.kind)}{caveat}", width, look))
        _save(figure, path, ranking, look)


def plot_profiles(ranking: Ranking, path: Path, look: LookArgs) -> None:
    """For each curve, the share of its runs that score above each threshold."""
    width = min(look.size[0], 6.0) if look.size else 6.0
    texts, columns, legend_height = legend_layout(list(ranking.scores) or [""], width, look)
    pooled = np.concatenate([[0, 1], *(seeds for scores in ranking.scores.values() for seeds in scores)])
    margin = 0.02 * np.ptp(pooled)
    thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, THRESHOLDS)
    profile = partial(aggregates.performance_profile, thresholds=thresholds)
    with mpl.rc_context(style_of(look)):
        figure = Figure((width, max(2.0, 0.5 * width) + legend_height), layout="constrained")
        axes = figure.add_subplot()
        handles = []
        for label, scores in ranking.scores.items():
            style = line_style(ranking.comparison.labels.index(label))
            handles += axes.step(thresholds, profile(scores), where="mid", **style)
            if aggregates.has_enough_seeds(scores):
                low, high = aggregates.resampled_range(profile, scores)
                axes.fill_between(thresholds, low, high, step="mid", color=style["color"], alpha=0.18, linewidth=0)
        has_bands = all(map(aggregates.has_enough_seeds, ranking.scores.values()))
        caveat = "" if has_bands else " (no band: too few seeds)"
        axes.set_xlabel(fitted(f"Normalised {ranking.name_of(ranking.kind)}, τ{caveat}", 0.85 * width, look))
        axes.set_ylabel("Share of runs with score > τ")
        axes.set_ylim(-0.03, 1.03)
        if handles:
            figure.legend(handles, texts, loc="outside upper center", ncols=columns, frameon=False)
        _save(figure, path, ranking, look)
