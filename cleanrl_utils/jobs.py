"""What the launcher and the scripts agree on. It imports no heavy package, so that the launcher starts at once."""

import os

JOB_VARIABLE = "CLEANRL_JOB_ID"  # set by the launcher: a hash of the job's command, environment and seed


def job_id() -> str | None:
    return os.environ.get(JOB_VARIABLE) or None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
