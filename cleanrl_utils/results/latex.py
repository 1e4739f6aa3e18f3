"""A comparison's scores as a LaTeX tabular, with the rules of the booktabs package."""

import re
from collections.abc import Sequence

from cleanrl_utils.base.markup import latex_text
from cleanrl_utils.results.aggregates import Estimate, usable_interval
from cleanrl_utils.results.look import DOLLAR, LookArgs
from cleanrl_utils.results.ranking import Ranking
from cleanrl_utils.results.selection import Comparison, Kind
from cleanrl_utils.results.tables import plus_minus, spread_of

STALE = r"$^\dagger$"


def _label(text: str, look: LookArgs) -> str:
    """With --math, every second part lies between dollar signs, and has passed `check_math`."""
    if not look.math:
        return latex_text(text)
    parts = DOLLAR.split(text)
    parts[::2] = [latex_text(part.replace(r"\$", "$")) for part in parts[::2]]
    parts[1::2] = ["$" + re.sub(r"(?<!\\)[%#&]", r"\\\g<0>", part) + "$" for part in parts[1::2]]
    return "".join(parts)


def _score(comparison: Comparison, env_id: str, label: str, kind: Kind, with_count: bool) -> str:
    if not (scores := comparison.scores(env_id, label, kind)):
        return "--"
    figures = plus_minus(*spread_of(scores)).replace("±", r"\pm")
    figures = re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", figures)
    stale = kind == "training" and comparison.is_stale(env_id, label)
    return f"${figures}$" + STALE * stale + f" ({len(scores)})" * with_count


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "--"
    interval = usable_interval(estimate)
    return f"${estimate.value:.2f}$ " + ("$[{:.2f}, {:.2f}]$".format(*interval) if interval else "(too few seeds)")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def latex_table(comparison: Comparison, ranking: Ranking, look: LookArgs) -> str:
    labels = comparison.labels
    kinds = comparison.kinds
    counts = {len(comparison.scores(*cell, kind)) for cell in comparison.cells for kind in kinds} - {0}

    def first_cells(name: str, kind: str) -> list[str]:
        return [name, kind] if len(kinds) > 1 else [name]

    header = first_cells("Environment", "Score")
    lines = [rf"\begin{{tabular}}{{{'l' * len(header)}{'r' * len(labels)}}}", r"\toprule"]
    lines += [_row([*header, *(_label(label, look) for label in labels)]), r"\midrule"]
    for env_id, title in zip(comparison.env_ids, look.titles or comparison.env_ids):
        for kind in kinds:
            name = _label(title, look) if kind == kinds[0] else ""
            cells = [_score(comparison, env_id, label, kind, with_count=len(counts) > 1) for label in labels]
            lines.append(_row([*first_cells(name, kind), *cells]))
    means = {each.label: each for each in ranking.estimates[ranking.kind] if each.statistic == "interquartile mean"}
    if means:
        name = "Normalised IQM" + STALE * (ranking.stale and ranking.kind == "training")
        cells = [_estimate(means.get(label)) for label in labels]
        lines += [r"\midrule", _row([*first_cells(name, ranking.kind), *cells])]

    seeds = "(n) seeds" if len(counts) > 1 else "1 seed" if counts == {1} else f"{max(counts)} seeds"
    footnotes = [rf"Mean $\pm$ standard deviation over {seeds}."]
    if any(map(usable_interval, means.values())):
        footnotes[0] += r" In brackets, a 95\% bootstrap interval."
    if any(comparison.is_stale(*cell) for cell in comparison.cells):
        footnotes.append(f"{STALE}Stale: the last 100 episodes are mostly from earlier in training.")
    lines.append(r"\bottomrule")
    width = len(header) + len(labels)
    lines += [_row([rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {text}}}"]) for text in footnotes]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, r"\end{tabular}", ""])
