"""Read published scores from a CSV file."""

import csv
import io
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cleanrl_utils.base.errors import UsageError

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # 2.242: a decimal, or thousands as much of Europe writes them
DECIMAL = re.compile(r"[-+]?\d*\.\d+")


class Reference(NamedTuple):
    env_id: str
    source: str
    score: float
    spread: float | None = None
    steps: float | None = None


def read_references(path: str) -> list[Reference]:
    """The columns env_id and score are needed; source, spread and steps are used if they are there."""
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data)).lstrip()
        header = text.partition("\n")[0]
        delimiter = max(",;\t", key=header.count)
        reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)
        reader.fieldnames = [re.sub("[ -]", "_", name.strip().lower()) for name in reader.fieldnames or ()]
        rows = [(reader.line_num, row) for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UsageError(f"--reference {path} cannot be read ({error}). It must be a CSV file in UTF-8.") from None
    if not {"env_id", "score"} <= set(reader.fieldnames):
        raise UsageError(f"--reference {path} needs env_id and score in its first row, which is: {header[:200]}")

    # A spreadsheet that separates cells with commas uses decimal points. Any other file has to show that it does.
    numbers = [(row.get(name) or "").strip() for _, row in rows for name in ("score", "spread")]
    points_are_decimal = delimiter == "," or any(DECIMAL.fullmatch(n) and not GROUPED.fullmatch(n) for n in numbers)

    def number(line: int, column: str, text: str) -> float:
        if GROUPED.fullmatch(text) and (column == "steps" or not points_are_decimal):
            whole = text.replace(".", "")
            raise UsageError(
                f"--reference {path}, line {line}: {column} is {text}, which is ambiguous: the point may separate "
                f"thousands. Write {whole} if it does, and {text}0 if it does not."
            )
        with suppress(ValueError):
            if math.isfinite(value := float(text.replace("\N{MINUS SIGN}", "-"))):  # as copied from a paper
                return value
        raise UsageError(f"--reference {path}, line {line}: {column} is {text!r}. Write a number such as -1234.5.")

    references = []
    for line, row in rows:
        if any(row.pop(None, ())):
            raise UsageError(f"--reference {path}, line {line} has more cells than the first row. Quote its commas.")
        cells = {name: (text or "").strip() for name, text in row.items()}
        if any(cells.values()):
            given = {name: number(line, name, cells[name]) for name in ("spread", "steps") if cells.get(name)}
            score = number(line, "score", cells["score"])
            references.append(Reference(cells["env_id"], cells.get("source") or "published", score, **given))
    return references
