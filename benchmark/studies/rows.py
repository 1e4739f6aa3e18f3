"""The CSV files in benchmark/results."""

import csv
from pathlib import Path
from typing import Any

from cleanrl_utils.base.files import replacing

BENCHMARK = Path(__file__).resolve().parent.parent
RESULTS = BENCHMARK / "results"
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def write_rows(path: Path, rows: list[Row]) -> None:
    columns = dict.fromkeys(column for row in rows for column in row)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def key_of(row: Row) -> tuple[str, str, int]:
    return row["label"], row["env_id"], int(row["seed"])
