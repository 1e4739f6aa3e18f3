"""How the figures look: the flags that a paper's author sets, and the style that follows from them."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from matplotlib.mathtext import MathTextParser

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.config.rules import Fraction, PositiveInt, Range

STYLE: Any = {
    "text.parse_math": False,  # a label may hold a dollar sign
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType: conferences refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
SERIF = {"font.family": "STIXGeneral", "mathtext.fontset": "stix"}  # like Times, and part of Matplotlib
METRIC_NAMES = {
    "charts/SPS": "Steps per second",
    "charts/policy_std": "Deviation of the policy's noise",
    "losses/approx_kl": "KL divergence of an update",
    "losses/clipfrac": "Share of samples clipped",
    "losses/grad_norm": "Gradient norm",
    "eval/mean_return": "Evaluation return",
    "eval/episodic_return": "Evaluation return",
}
DOLLAR = re.compile(r"(?<!\\)\$")
Inches = Annotated[tuple[float, float], Range("in inches, from 1 to 50", lambda side: 1 <= side <= 50)]
Points = Annotated[float, Range("in points, from 3 to 40", lambda size: 3 <= size <= 40)]
Dots = Annotated[int, Range("from 30 to 1200", lambda dpi: 30 <= dpi <= 1200)]


@dataclass(kw_only=True)
class LookArgs:
    """The flags for the figures."""

    smooth: Fraction = 0.0  # width of a moving average over the curves, as a share of the run, such as 0.1
    band: Literal["std", "sem", "ci", "range", "none"] = "std"  # deviation, standard error, 95% interval, or all seeds
    size: Inches | None = None  # width and height of the curves' figure, in inches
    columns: PositiveInt | None = None  # panels in a row
    font: Literal["sans", "serif"] = "sans"  # serif is like Times
    font_size: Points = 9.0  # in points
    dpi: Dots | None = None  # dots to the inch of a .png
    labels: tuple[str, ...] = ()  # a label for each curve, in the table's order
    titles: tuple[str, ...] = ()  # a title for each environment, in the table's order
    xlabel: str | None = None  # in place of "Environment steps"
    ylabel: str | None = None  # in place of the metric's name
    math: bool = False  # read $...$ in labels and titles as mathematics


def check_math(texts: Iterable[str]) -> None:
    """Matplotlib knows only the commands of mathematics, so what passes here is also safe in a LaTeX table."""
    for text in texts:
        dollars = len(DOLLAR.findall(text))
        if dollars % 2:
            raise UsageError(f"--math: a $ in {text} has no partner. For a dollar sign, write \\$.")
        try:
            if dollars:
                MathTextParser("path").parse(text)
        except ValueError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UsageError(
                f"--math cannot draw {text} ({reason}). Matplotlib's mathtext lists what it can."
            ) from None


def style_of(look: LookArgs) -> Any:
    sizes = dict.fromkeys(["font.size", "axes.titlesize", "figure.labelsize"], look.font_size)
    return STYLE | sizes | {"text.parse_math": look.math} | (SERIF if look.font == "serif" else {})


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", "-."][index // 10 % 3], "linewidth": 1.4}


def metric_name(metric: str) -> str:
    words = metric.rpartition("/")[2].replace("_", " ")
    return METRIC_NAMES.get(metric, words[:1].upper() + words[1:])


def letter_width(look: LookArgs) -> float:
    """In inches, roughly."""
    return look.font_size * (0.5 if look.font == "serif" else 0.56) / 72


def fitted(text: str, inches: float, look: LookArgs) -> str:
    """Broken into lines of that width. Mathematics cannot be broken."""
    if look.math and DOLLAR.search(text):
        return text
    return textwrap.fill(text, max(12, int(inches / letter_width(look))), max_lines=4, placeholder="...")


def legend_layout(labels: Sequence[str], inches: float, look: LookArgs) -> tuple[list[str], int, float]:
    """The labels as they fit a figure of that width, the number of columns, and the legend's height in inches."""
    handle = 4.5 * look.font_size / 72
    texts = [fitted(label, inches - handle, look) for label in labels]
    as_drawn = [re.sub(r"\\[a-zA-Z]+", "x", text).replace("$", "") if look.math else text for text in texts]
    longest = max(len(line) for text in as_drawn for line in text.split("\n"))
    columns = max(1, min(len(texts), int(inches / (handle + longest * letter_width(look)))))
    lines = math.ceil(len(texts) / columns) * max(text.count("\n") + 1 for text in texts)
    return texts, columns, 1.6 * lines * look.font_size / 72
