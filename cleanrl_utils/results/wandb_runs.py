"""Read runs from Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from cleanrl_utils.base.errors import UsageError, first_line
from cleanrl_utils.results.records import Curve, Record, make_curve

PAGE_SIZE = 50
STATUS = {"finished": "finished", "failed": "failed", "crashed": "failed", "killed": "interrupted"}


@contextmanager
def _asking(project: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises ValueError and TypeError as well as its own
        raise UsageError(
            f"cannot read {project} from W&B ({first_line(error)}). Check the names, and WANDB_API_KEY."
        ) from None


def _read_curve(run: Any, metric: str) -> Curve | None:
    """Every row is read: a sampled history would not give the last 100 episodes."""
    if metric not in run.summary_metrics:
        return None
    with _asking(run.name):
        history = list(run.scan_history(keys=["global_step", "_runtime", metric], page_size=10_000))
    rows = [(row.get("global_step"), row.get("_runtime"), row.get(metric)) for row in history]
    return make_curve([row for row in rows if None not in row], metric, int(run.summary_metrics.get("global_step", 0)))


def _list_metrics(run: Any) -> set[str]:
    return {name for name in run.summary_metrics if "/" in name}


def wandb_runs(entity: str | None, project: str) -> list[Record]:
    import wandb

    path, records = f"{entity}/{project}" if entity else project, []
    with _asking(path):
        for run in wandb.Api().runs(path, per_page=PAGE_SIZE, lazy=False):
            if {"env_id", "exp_name"} <= run.config.keys():
                stopped = run.summary_metrics.get("status") == "interrupted"
                status = "interrupted" if stopped else STATUS.get(run.state, "unfinished")
                steps = int(run.summary_metrics.get("global_step", 0))
                created = datetime.fromisoformat(run.created_at).timestamp()
                readers = partial(_read_curve, run), partial(_list_metrics, run)
                config, summary = dict(run.config), dict(run.summary_metrics)
                records.append(Record(run.name, config, list(run.tags), status, steps, created, *readers, summary))
    return records
