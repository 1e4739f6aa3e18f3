"""Read runs from Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Any

from cleanrl_utils.base.errors import UsageError, first_line
from cleanrl_utils.results.records import Record, Rows
from cleanrl_utils.store.migrate import complete_summary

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


def _read_rows(run: Any, metric: str) -> Rows:
    """Every row is read: a sampled history would not give the last 100 episodes."""
    keys = ["global_step", "_runtime", metric]
    with _asking(run.name):
        history = run.scan_history(keys=keys, page_size=10_000) if metric in run.summary_metrics else []
        return [itemgetter(*keys)(row) for row in history if None not in map(row.get, keys)]


def _record(run: Any) -> Record:
    summary = complete_summary(dict(run.summary_metrics))
    status = "interrupted" if summary.get("status") == "interrupted" else STATUS.get(run.state, "unfinished")
    steps = int(summary.get("global_step", 0))
    created = datetime.fromisoformat(run.created_at).timestamp()
    readers = partial(_read_rows, run), lambda: {name for name in summary if "/" in name}
    return Record(run.name, dict(run.config), list(run.tags), status, steps, created, summary, *readers)


def wandb_runs(entity: str | None, project: str) -> list[Record]:
    import wandb

    path = f"{entity}/{project}" if entity else project
    with _asking(path):
        runs = wandb.Api().runs(path, per_page=PAGE_SIZE, lazy=False)
        return [_record(run) for run in runs if {"env_id", "exp_name"} <= run.config.keys()]
