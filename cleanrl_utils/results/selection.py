"""Choose the runs behind each curve, and say which were left out and why."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from cleanrl_utils.base.errors import UsageError, did_you_mean
from cleanrl_utils.results import settings
from cleanrl_utils.results.records import Curve, Record
from cleanrl_utils.results.settings import Group, grouped, plain

SHORTER = 0.95  # a run with under this share of the longest one's steps is shorter; batch sizes explain the rest
Kind = Literal["training", "evaluation"]


@dataclass
class Comparison:
    labels: list[str]
    env_ids: list[str]
    cells: dict[tuple[str, str], list[Curve]]  # (env_id, label) -> a curve for each seed; no key if there is none
    metric: str
    targets: dict[str, tuple[float, float]] = field(default_factory=dict)  # env_id -> the scores that count as 0 and 1

    @property
    def kinds(self) -> list[Kind]:
        has_evaluations = any(self.scores(*cell, "evaluation") for cell in self.cells)
        return ["training", "evaluation"] if has_evaluations else ["training"]

    def scores(self, env_id: str, label: str, kind: Kind) -> list[float]:
        curves = self.cells.get((env_id, label), ())
        values = (curve.score if kind == "training" else curve.evaluation for curve in curves)
        return [value for value in values if value is not None]

    def is_stale(self, env_id: str, label: str) -> bool:
        return any(curve.stale for curve in self.cells.get((env_id, label), ()))


def _listing(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values))) or "none"


def _terms(text: str) -> list[tuple[str, str]]:
    pairs = (term.partition("=") for term in text.partition("?")[2].split("&") if term)
    return [(unquote(key).replace("-", "_"), unquote(value)) for key, _, value in pairs]


def apply_filter(text: str, records: Sequence[Record]) -> tuple[str, list[Record]]:
    """`name?tag=a&learning_rate=3e-4&cl=Label` to its label and its runs."""
    name = text.partition("?")[0]
    chosen = [record for record in records if name in ("", record.exp_name)]
    if not chosen:
        raise UsageError(f"no run has the name {name}. The names are: {_listing(r.exp_name for r in records)}.")
    label = text
    for key, value in _terms(text):
        if key == "cl":
            label = value
            continue
        if key == "tag":
            found = [tag for record in chosen for tag in record.tags]
            chosen = [record for record in chosen if value in record.tags]
        elif found := [spelling for record in chosen for spelling in settings.spellings(record, key)]:
            wanted = {value, plain(value)}
            with suppress(ValueError):
                wanted.add(plain(json.loads(value)))
            chosen = [record for record in chosen if wanted & settings.spellings(record, key)]
        else:
            keys = _listing(key for record in chosen for key in record.config)
            raise UsageError(f"{text}: no run has the key {key}. The keys are: tag, cl, code, env_code, {keys}.")
        if not chosen:
            raise UsageError(f"{text}: no run has {key}={value}. The values of {key} are: {_listing(found)}.")
    return label, chosen


def environments_of(records: Iterable[Record], asked_for: Sequence[str]) -> list[str]:
    present = sorted({record.env_id for record in records})
    if present and asked_for and set(asked_for).isdisjoint(present):
        raise UsageError(f"no run is on {', '.join(asked_for)}. The environments are: {', '.join(present)}.")
    return present


def choose_groups(
    records: Sequence[Record], filters: Sequence[str], env_ids: Sequence[str], ignore: Sequence[str], notes: list[str]
) -> list[Group]:
    """A curve for each filter or else each name, split wherever it would mix settings on the environments shown."""
    settings.infer_automatic(records, notes)
    known = {*settings.CODES, *(key for record in records for key in record.config)}
    ignore = [name.replace("-", "_") for name in ignore]
    if unknown := [key for key in ignore if key not in known]:
        raise UsageError(f"--ignore {unknown[0]}: no run has that key.{did_you_mean(unknown[0], known)}")

    def shown(runs: Sequence[Record]) -> list[Record]:
        return [run for run in runs if run.env_id in env_ids] or list(runs)

    groups = []
    for text in filters:
        label, runs = apply_filter(text, records)
        parts = settings.split(label, shown(runs), {*ignore, *dict(_terms(text))}, notes)
        if len(parts) > 1:
            keys = ", ".join(settings.differing(shown(runs), ignore))
            notes.append(f"{text} is split into {len(parts)} curves, as its runs differ in {keys}. Filter by that too.")
        groups += parts
    names = sorted(grouped(shown(records), lambda record: record.exp_name).items())
    return groups or [group for name, runs in names for group in settings.split(name, runs, ignore, notes)]


def _choose(runs: list[Record], metric: str, unfinished: bool, notes: list[str]) -> dict[Record, Curve]:
    """One run for each seed: the newest of those that finished and went the whole way."""
    usable = {}
    for run in runs:
        if run.status != "finished" and not unfinished:
            notes.append(f"Left out {run.name}: {run.status} at step {run.steps:,}.")
        elif (curve := run.scored_curve(metric)) is None:
            notes.append(f"Left out {run.name}: it has no {metric}.")
        elif not math.isfinite(curve.score):
            notes.append(f"Left out {run.name}: its {metric} ends as {curve.score}.")
        else:
            usable[run] = curve
    longest = max((run.steps for run in usable), default=0)
    chosen: dict[str, Record] = {}
    for run in sorted(usable, key=lambda run: (run.status == "finished", run.created), reverse=True):
        is_shorter = run.steps < SHORTER * longest and not run.stopped_early
        if is_shorter and not unfinished:
            notes.append(f"Left out {run.name}: shorter, with {run.steps:,} steps against {longest:,}.")
        elif chosen.setdefault(run.seed, run) is not run:
            notes.append(f"Left out {run.name}: it repeats seed {run.seed} of {chosen[run.seed].name}.")
        elif run.stopped_early:
            notes.append(f"Included {run.name}, which {run.summary['stop_reason']} ended at step {run.steps:,}.")
        elif is_shorter or run.status != "finished":
            notes.append(f"Included {run.name}, which is {run.status} at step {run.steps:,}.")
    return {run: usable[run] for run in chosen.values()}


def _mixture_notes(label: str, runs: Sequence[Record]) -> list[str]:
    """What a curve's runs do not share: whatever was ignored, and code that changed between environments."""
    notes = []
    for env_id, same_env in grouped(runs, lambda run: run.env_id).items():
        if keys := settings.differing(same_env):
            notes.append(f"{label} on {env_id} averages runs that differ in {', '.join(keys)}.")
        known = settings.setting_keys(same_env)
        if keys := [key for key in known if any(settings.setting(run, key) is None for run in same_env)]:
            notes.append(f"{label} on {env_id} averages runs that may differ in {', '.join(keys)}: some do not say.")
    codes = {run.code for run in runs if run.code}
    if len(codes) > 1:
        notes.append(f"The code differs among the runs of {label}: {_listing(codes)}.")
    resumed = [run for run in runs if "+" in f"{run.code}{run.env_code}"]
    return notes + [f"The code differs within {run.name}: it was edited and resumed." for run in resumed]


def _doubts(comparison: Comparison, env_id: str, cells: dict[str, list[Record]]) -> list[str]:
    """What makes the curves on one environment hard to compare."""
    notes = []
    lengths = {label: max(run.steps for run in runs) for label, runs in cells.items()}
    if lengths and min(lengths.values()) < SHORTER * max(lengths.values()):
        steps = ", ".join(f"{label} {count:,}" for label, count in lengths.items())
        notes.append(f"On {env_id}, some curves are shorter than others: {steps} steps.")
    if stale := [label for label in cells if comparison.is_stale(env_id, label)]:
        notes.append(
            f"On {env_id}, the training score is stale for {', '.join(stale)}: the episodes that it counts are mostly "
            "from earlier in the run, and do not show how the policy ended."
        )
    everyone = [run for runs in cells.values() for run in runs]
    if settings.env_was_edited(everyone):
        codes = ", ".join(f"{label} {_listing(run.env_code or '?' for run in runs)}" for label, runs in cells.items())
        notes.append(
            f"On {env_id}, the environment's code differs, so these may be scores of different tasks: {codes}."
        )
    evaluated = [run for run in everyone if run.number("eval_return") is not None]
    if keys := [key for key in ("eval_max_steps", "eval_env_kwargs") if settings.varies(evaluated, key)]:
        notes.append(f"On {env_id}, the evaluations differ in {' and '.join(keys)}.")
    return notes


def build_comparison(
    groups: Sequence[Group], env_ids: Sequence[str], metric: str, unfinished: bool, notes: list[str]
) -> Comparison:
    labels, records = [label for label, _ in groups], [record for _, runs in groups for record in runs]
    if len(set(labels)) < len(labels):
        raise UsageError("two filters have one label. Give each its own with &cl=Label.")
    present = environments_of(records, env_ids)
    comparison = Comparison(labels, list(dict.fromkeys(env_ids)) or present, {}, metric)
    by_env = {label: grouped(runs, lambda record: record.env_id) for label, runs in groups}
    used: dict[str, list[Record]] = {label: [] for label in labels}
    for env_id in comparison.env_ids:
        if env_id not in present:
            notes.append(f"No run is on {env_id}. The environments are: {', '.join(present)}.")
        cells = {}
        for label in labels:
            if chosen := _choose(by_env[label].get(env_id, []), metric, unfinished, notes):
                comparison.cells[env_id, label] = list(chosen.values())
                cells[label] = list(chosen)
                used[label] += chosen
        notes += _doubts(comparison, env_id, cells)
    for label, runs in used.items():
        notes += _mixture_notes(label, runs)
    if not comparison.cells:
        metrics = set().union(*(record.list_metrics() for record in records[:20]))
        if metric not in metrics:
            raise UsageError(f"no run has the metric {metric}. The metrics are: {_listing(metrics)}.")
        raise UsageError("\n".join(["no run can be compared; --include-unfinished takes those too.", *notes]))
    return comparison
