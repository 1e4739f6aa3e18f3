"""A comparison's tables, for the terminal, as Markdown and as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from cleanrl_utils.base.markup import csv_text, markdown_text
from cleanrl_utils.results.reference import Reference
from cleanrl_utils.results.selection import Comparison


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def spread_of(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the deviation if there are two values or more."""
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None


def plus_minus(mean: float, std: float | None) -> str:
    style = ".1f" if abs(mean) >= 10 else ".3g"
    return f"{mean:{style}}" + ("" if std is None else f" ± {std:{style}}")


def score_cell(scores: Sequence[float], stale: bool = False) -> str:
    return f"{plus_minus(*spread_of(scores))} (n={len(scores)}{', stale' * stale})" if scores else "missing"


def score_table(comparison: Comparison) -> Table:
    """Where there are final evaluations, each environment has a second row for them."""
    kinds = comparison.kinds
    rows = []
    for env_id in comparison.env_ids:
        for kind in kinds:
            row = [env_id, kind] if len(kinds) > 1 else [env_id]
            for label in comparison.labels:
                stale = kind == "training" and comparison.is_stale(env_id, label)
                row.append(score_cell(comparison.scores(env_id, label, kind), stale))
            rows.append(row)
    header = ["environment", "score"] if len(kinds) > 1 else ["environment"]
    return Table(f"{comparison.metric}: mean ± std over seeds", [*header, *comparison.labels], rows)


def reference_table(references: Sequence[Reference]) -> Table:
    rows = [
        [r.env_id, r.source, plus_minus(r.score, r.spread), f"{r.steps:,.0f}" if r.steps else ""] for r in references
    ]
    return Table("Published scores", ["environment", "source", "score", "steps"], rows)


def print_table(table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD)
    for name in table.header:
        shown.add_column(Text(name), overflow="fold")
    for row in table.rows:
        shown.add_row(*map(Text, row))
    console = Console()
    console.width = console.width if console.is_terminal else 10_000  # a pipe gets each row on one line
    console.print(Text(table.title), shown)


def markdown_table(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in [table.header, *table.rows])
    return "\n".join([header, "|" + "---|" * len(table.header), *rows]) + "\n"


def to_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = [f"## {markdown_text(table.title)}\n\n{markdown_table(table)}" for table in tables]
    if notes:
        parts.append("## Notes\n\n" + "".join(f"- {markdown_text(note)}\n" for note in notes))
    return "\n".join(parts)


def to_csv(rows: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def scores_csv(comparison: Comparison, references: Sequence[Reference]) -> str:
    def figures(scores: Sequence[float]) -> tuple[object, ...]:
        return (*spread_of(scores), len(scores)) if scores else (None, None, None)

    header = "env_id", "label", "mean", "std", "n", "status", "eval_mean", "eval_std", "eval_n", "stale"
    rows: list[Sequence[object]] = [header]
    for env_id in comparison.env_ids:
        for label in comparison.labels:
            training = comparison.scores(env_id, label, "training")
            evaluation = comparison.scores(env_id, label, "evaluation")
            status = "measured" if training else "missing"
            stale = comparison.is_stale(env_id, label) if training else None
            rows.append((env_id, label, *figures(training), status, *figures(evaluation), stale))
    rows += [(r.env_id, r.source, r.score, r.spread, None, "published", *figures(()), None) for r in references]
    return to_csv(rows)
