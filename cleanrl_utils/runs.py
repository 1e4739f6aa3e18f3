"""List runs: their status and scores, the flags in which they differ, and the command that resumes each unfinished one.

python -m cleanrl_utils.runs runs --sort score
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from cleanrl_utils.base.errors import UsageError, did_you_mean, exit_on_error, warn
from cleanrl_utils.base.progress import figure, say
from cleanrl_utils.config.flags import Positional, parse_flags
from cleanrl_utils.results import settings
from cleanrl_utils.results.local_runs import runs_in
from cleanrl_utils.results.records import Record
from cleanrl_utils.results.selection import apply_filter, environments_of
from cleanrl_utils.results.unfinished import resume_command, status_of

Status = Literal["finished", "running", "interrupted", "killed", "failed", "unfinished"]
Row = dict[str, Any]
HIGHEST_FIRST = ("score", "train_return", "eval_return", "success_rate", "steps")
MANY_FLAGS = 6


@dataclass(kw_only=True)
class Args:
    """List the runs in some folders, the oldest first."""

    runs_dir: Positional[tuple[str, ...]] = ("runs",)  # folders to search; the flag's name may be left out
    filters: tuple[str, ...] = ()  # keep the runs that match any of these: 'exp_name?tag=a&any_config_key=value'
    env_ids: tuple[str, ...] = ()  # keep the runs on these environments
    status: tuple[Status, ...] = ()  # keep the runs in these states; unfinished takes all but the finished
    sort: str = "started"  # score, steps or another key of --json, or any flag; scores and steps put the highest first
    reverse: bool = False  # turn the order round
    json: bool = False  # print {"runs": [...]} and nothing else


def _chosen(args: Args, records: list[Record]) -> dict[Record, str]:
    """Each with its status."""
    if args.filters and records:
        matching = {run for text in args.filters for run in apply_filter(text, records)[1]}
        records = [run for run in records if run in matching]
    environments_of(records, args.env_ids)
    statuses = {run: status_of(run) for run in records if not args.env_ids or run.env_id in args.env_ids}
    return {
        run: status
        for run, status in statuses.items()
        if not args.status or status in args.status or ("unfinished" in args.status and status != "finished")
    }


def _row(run: Record, status: str, keys: list[str]) -> Row:
    scores = {name: run.number(name) for name in ("train_return", "eval_return", "success_rate")}
    own = [key for key in keys if key in run.config or key in settings.CODES]  # and none of another script's
    spelt = {key: text for key in own if (text := settings.setting(run, key)) is not None}
    return {
        "run_dir": run.name,
        **{name: run.config.get(name) for name in ("env_id", "exp_name", "seed")},
        "started": run.created,
        "status": status,
        "steps": run.steps,
        "score": scores["train_return"] if scores["eval_return"] is None else scores["eval_return"],
        **scores,
        "flags": {key: text if text == "auto" else run.config.get(key, text) for key, text in spelt.items()},
        "resume_command": None if status in ("finished", "running") else resume_command(run),
    }


def _sorted(rows: dict[Record, Row], name: str, reverse: bool) -> list[Row]:
    """Runs that have no such value come last, in either order."""
    key = name.replace("-", "_")
    values = {run: row.get(key, run.config.get(key)) for run, row in rows.items()}
    known = {known for run, row in rows.items() for known in (*row, *run.config)}
    if rows and key not in known:
        raise UsageError(f"--sort {name}: no run has that.{did_you_mean(key, known)} Give score, steps or a flag.")
    ranked = [run for run in rows if values[run] is not None]
    ranked.sort(key=lambda run: settings.natural_order([str(values[run])]), reverse=reverse != (key in HIGHEST_FIRST))
    return [rows[run] for run in ranked] + [row for run, row in rows.items() if values[run] is None]


def list_runs(args: Args, notes: list[str]) -> list[Row]:
    chosen = _chosen(args, runs_in(args.runs_dir, notes))
    keys = [key for key in ("total_timesteps", *settings.setting_keys(chosen), "code") if settings.varies(chosen, key)]
    keys += ["env_code"] * settings.env_was_edited(chosen)
    return _sorted({run: _row(run, status, keys) for run, status in chosen.items()}, args.sort, args.reverse)


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in line)


def _flag_words(row: Row) -> list[str]:
    return [f"{key}={settings.plain(value) or 'none'}" for key, value in row["flags"].items()]


def _usual_words(rows: list[Row]) -> list[str]:
    """Where many flags differ, as among several scripts, the values that most runs have are said once."""
    counts = Counter(key for row in rows for key in row["flags"])
    words = Counter(word for row in rows for word in _flag_words(row)) if len(counts) > MANY_FLAGS else Counter()
    return [word for word, count in words.items() if 2 * count > counts[word.partition("=")[0]]]


def as_text(rows: list[Row]) -> str:
    """Padded by hand, since Rich takes a second for a thousand rows."""
    table = [["run", "status", "steps", "training", "evaluation", "flags that differ"]]
    usual = _usual_words(rows)
    for row in rows:
        scores = ["-" if row[name] is None else figure(row[name]) for name in ("train_return", "eval_return")]
        flags = " ".join(word for word in _flag_words(row) if word not in usual)
        table.append([row["run_dir"], row["status"], f"{row['steps']:,}", *scores, flags])
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths)) for row in table]
    if usual:
        lines += ["", f"Where not shown: {' '.join(usual)}"]
    if stopped := [row for row in rows if row["status"] not in ("finished", "running")]:
        lines += ["", "To resume:"]
        lines += [f"  {row['resume_command'] or '# no checkpoint in ' + row['run_dir']}" for row in stopped]
    return "\n".join(_printable(line.rstrip()) for line in lines)


def main(args: Args) -> None:
    notes: list[str] = []
    rows = list_runs(args, notes)
    for note in notes:
        warn(note)
    if args.json:
        say(json.dumps({"runs": rows}))
    else:
        say(as_text(rows) if rows else f"No such runs in {', '.join(args.runs_dir)}.")


if __name__ == "__main__":
    with exit_on_error():
        main(parse_flags(Args))
