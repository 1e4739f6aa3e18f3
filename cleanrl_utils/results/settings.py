"""What tells runs apart: their flags and their code. Runs that differ in those are not seeds of one curve."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from cleanrl_utils.config.run_args import BOOKKEEPING
from cleanrl_utils.results.records import Record
from cleanrl_utils.store.migrate import BEFORE_THE_FLAG, HAD_A_RULE

NOT_SETTINGS = BOOKKEEPING | {"env_id", "exp_name", "seed", "total_timesteps", "num_iterations", "automatic"}
# In labels and filters, the keys of a run's hashes: of its script, and of a user's own environment and wrappers.
CODES = {"code": "The code", "env_code": "The environment's code"}

Key = TypeVar("Key", bound=Hashable)
Group = tuple[str, list[Record]]  # a curve's label, and its runs


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def plain(value: Any) -> str:
    """One spelling for a config value, whether it was stored as JSON, logged as text or typed in a filter."""
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, separators=(",", ":"))
    return _plain_text(str(value))


@cache
def _plain_text(text: str) -> str:
    words = []
    for word in re.split(r"[\s,]+", text.strip("[]()").replace("'", "").strip(", ")):
        try:
            words.append(f"{float(word):.12g}")
        except ValueError:
            words.append(word.lower() if word.lower() in ("true", "false", "none") else word)
    return ",".join(words)


def _automatic(record: Record) -> dict[str, Any]:
    return record.config.get("automatic") or {}


def setting(record: Record, key: str) -> str | None:
    """What the run was asked to use, or None if that is not known."""
    if key in _automatic(record):
        return "auto"
    if key in record.config:
        return plain(record.config[key])
    if key in CODES:
        return getattr(record, key)
    return plain(BEFORE_THE_FLAG[key]) if key in BEFORE_THE_FLAG and "runs_dir" in record.config else None


def spellings(record: Record, key: str) -> set[str]:
    """What a filter may give for the key to match this run: an automatic flag is both `auto` and its value."""
    if key in _automatic(record):
        return {"auto", plain(_automatic(record)[key])}
    return set() if (value := setting(record, key)) is None else {value}


def _sweeps_length(records: Sequence[Record]) -> bool:
    """Whether the launcher ran the same seeds for several lengths. Other short runs are trials, and are left out."""
    lengths = grouped(records, lambda record: setting(record, "total_timesteps")).values()
    seeds = {frozenset(run.seed for run in runs) for runs in lengths}
    return len(seeds) == 1 and all(record.summary.get("job_id") for record in records)


def setting_keys(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for run in records for key in run.config if key not in NOT_SETTINGS))


def varies(records: Iterable[Record], key: str) -> bool:
    return len({setting(run, key) for run in records} - {None}) > 1


def env_was_edited(records: Iterable[Record]) -> bool:
    """Other wrappers are other code too, but no edit."""
    tasks = grouped(records, lambda run: (run.env_id, *(run.config.get("wrappers") or ())))
    return any(varies(runs, "env_code") for runs in tasks.values())


def differing(records: Sequence[Record], ignore: Collection[str] = ()) -> list[str]:
    """The keys in which runs on one environment differ."""
    keys = []
    for runs in grouped(records, lambda record: record.env_id).values():
        candidates = [*setting_keys(runs), "exp_name", *(["total_timesteps"] if _sweeps_length(runs) else []), "code"]
        keys += [key for key in candidates if varies(runs, key)] + ["env_code"] * env_was_edited(runs)
    return sorted((key for key in dict.fromkeys(keys) if key not in ignore), key=lambda key: key in CODES)


def natural_order(values: Iterable[str]) -> list[tuple[int, float, str]]:
    order = []
    for value in values:
        try:
            order.append((1, float(value), ""))
        except ValueError:
            order.append((0 if value == "auto" else 2, 0.0, value))
    return order


def split(label: str, records: Sequence[Record], ignore: Collection[str], notes: list[str]) -> list[Group]:
    """A group for each setting, labelled by as few keys as tell the groups apart."""
    if not env_was_edited(run for run in records if run.status == "finished"):  # a crash, then a fix, is one curve
        ignore = {*ignore, "env_code"}
    keys = differing(records, ignore)
    if not keys:
        return [(label, list(records))]
    groups = grouped(records, lambda run: tuple("?" if (v := setting(run, key)) is None else v for key in keys))
    for key in filter(CODES.__contains__, keys):
        examples = {setting(run, key): run.name for run in records}
        listing = ", ".join(f"{code} (as in {name})" for code, name in examples.items() if code)
        notes.append(
            f"{CODES[key]} differs among the runs of {label}: {listing}. To average them, give --ignore {key}."
        )

    def distinct(indices: list[int]) -> int:
        return len({tuple(values[index] for index in indices) for values in groups})

    shown: list[int] = []
    for index in range(len(keys)):
        if distinct([*shown, index]) > distinct(shown):
            shown.append(index)
    more = ", ..." if len(shown) < len(keys) else ""
    return [
        (f"{label} ({', '.join(f'{keys[index]}={values[index]}' for index in shown)}{more})", groups[values])
        for values in sorted(groups, key=natural_order)
    ]


def _values_by_rule(records: Sequence[Record], key: str) -> dict[str, str | None]:
    """For each environment, the value that a rule seems to have given the flag there.

    A newer run says so. Otherwise a value that all environments share was typed, and if that leaves each of them
    one more, those came from a rule.
    """
    if told := {run.env_id: plain(_automatic(run)[key]) for run in records if key in _automatic(run)}:
        return dict(told)
    by_env = grouped(records, lambda record: record.env_id)
    values = {env_id: {setting(run, key) for run in runs} for env_id, runs in by_env.items()}
    shared = set.intersection(*values.values())
    if all(len(own - shared) == 1 for own in values.values()):
        return {env_id: (own - shared).pop() for env_id, own in values.items()}
    return {}


def infer_automatic(records: Sequence[Record], notes: list[str]) -> None:
    """Older configs hold only what an automatic flag became. Where that would split curves, mark it as newer do."""
    for name, runs in grouped(records, lambda record: record.exp_name).items():
        older = [run for run in runs if "automatic" not in run.config]
        for key in sorted(HAD_A_RULE.keys() & differing(runs)) if older else ():
            by_rule = _values_by_rule(runs, key)
            candidates = [run for run in older if {key, HAD_A_RULE[key]} <= run.config.keys()]
            if matches := [run for run in candidates if by_rule.get(run.env_id) == setting(run, key)]:
                for run in matches:
                    run.config["automatic"] = _automatic(run) | {key: run.config[key]}
                values = ", ".join(f"{value} on {env_id}" for env_id, value in by_rule.items())
                notes.append(f"Older runs of {name} do not say whether {key} was automatic. Taken as auto: {values}.")
