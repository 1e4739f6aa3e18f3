"""Read run folders: ours, and the TensorBoard folders of upstream CleanRL."""

import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.base.files import read_json
from cleanrl_utils.results.records import RETURN, Record, Rows
from cleanrl_utils.store.events import FINAL_RETURNS, event_files, read_events
from cleanrl_utils.store.migrate import complete_summary


def read_rows(folder: Path, metric: str) -> Rows:
    """Each event file's clock starts where the one before it stopped, so a pause before a resume does not count."""
    rows: Rows = []
    for path in event_files(folder):
        origin = None
        for _, event in read_events(path, metric.encode()):
            if origin is None:
                origin = event.wall_time - (rows[-1][1] if rows else 0.0)
            for value in event.summary.value:
                if value.tag == metric and value.HasField("simple_value"):
                    rows.append((event.step, event.wall_time - origin, value.simple_value))
    return rows


def _list_metrics(folder: Path) -> set[str]:
    values = (value for path in event_files(folder) for _, event in read_events(path) for value in event.summary.value)
    return {value.tag for value in values if value.HasField("simple_value")}


def _upstream_config(folder: Path, root: Path) -> dict[str, Any]:
    """CleanRL logs its flags as a Markdown table. Failing that, the folder's name has three of them."""
    name = folder.name if folder == root else folder.relative_to(root).as_posix()  # an id with / makes two folders
    match = re.fullmatch(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\d+", name)
    config: dict[str, Any] = match.groupdict() if match else {}
    for _, event in read_events(event_files(folder)[0], b"hyperparameters"):
        for value in event.summary.value:
            if value.tag.startswith("hyperparameters") and value.tensor.string_val:
                table = value.tensor.string_val[0].decode(errors="replace")
                return config | dict(re.findall(r"^\|(\w+)\|(.*)\|$", table, re.MULTILINE)[1:])
    return config


def _upstream_progress(folder: Path, config: dict[str, Any]) -> tuple[str, int]:
    """These folders have no status, so a run is finished if it came within a batch of its total."""
    rows = read_rows(folder, "charts/SPS") or read_rows(folder, RETURN)
    steps = int(rows[-1][0]) if rows else 0
    try:
        total = float(config.get("total_timesteps", steps))
        rollout = float(config.get("num_envs", 1)) * float(config.get("num_steps", 0))
        batch = float(config.get("batch_size", 0)) or rollout
    except ValueError:
        return "unfinished", steps
    return "finished" if steps > total - max(batch, 0.01 * total) else "unfinished", steps


def read_run(folder: Path, root: Path) -> Record | None:
    """The run in `folder`, which is `root` or lies under it."""
    config, summary = read_json(folder / "config.json"), read_json(folder / "summary.json")
    if "env_id" in config:
        status = summary.get("status", "running").replace("running", "unfinished")
        steps = summary.get("global_step", 0)
    elif event_files(folder):
        config = _upstream_config(folder, root)
        status, steps = _upstream_progress(folder, config)
        if returns := [value for _, _, value in read_rows(folder, FINAL_RETURNS)]:
            summary = {"eval_return": fmean(returns)}
    if not {"env_id", "exp_name"} <= config.keys():
        return None
    stamp = folder.name.rpartition("__")[2]
    created = float(stamp) if stamp.isdigit() else folder.stat().st_mtime
    tags = config["tags"] if isinstance(config.get("tags"), list) else []
    readers = partial(read_rows, folder), partial(_list_metrics, folder)
    return Record(str(folder), config, tags, status, steps, created, complete_summary(summary, folder), *readers)


def runs_in(folders: Iterable[str], notes: list[str]) -> list[Record]:
    """From the folders that a user has named."""
    records: list[Record] = []
    seen: set[Path] = set()
    for folder in folders:
        if not Path(folder).expanduser().is_dir():
            raise UsageError(f"there is no folder {folder}. Train something first, or give --runs-dir.")
        records += local_runs(Path(folder).expanduser(), notes, seen)
    return records


def local_runs(root: Path, notes: list[str], seen: set[Path] | None = None) -> list[Record]:
    """Links are followed. A folder is read once, and not at all if it is in `seen`, which gains those read.

    A hidden folder is skipped, unless it is named as a run is.
    """
    seen = set() if seen is None else seen
    records = []
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if (place := folder.resolve()) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(inner for inner in folders if not inner.startswith(".") or inner.count("__") >= 3)
        has_events = any(file.startswith("events.out.tfevents.") for file in files)
        if has_events or {"config.json", "summary.json"} <= set(files):
            folders.clear()
            try:
                if record := read_run(folder, root):
                    records.append(record)
                else:
                    notes.append(f"Left out {name}: nothing in it names its environment and experiment.")
            except OSError as error:
                notes.append(f"Left out {name}: {error.filename} cannot be read ({error.strerror}).")
        else:
            links = [folder / file for file in sorted(files) if (folder / file).is_symlink()]
            notes += [f"Left out {link}: it links to nothing." for link in links if not os.path.exists(link)]
    return records
