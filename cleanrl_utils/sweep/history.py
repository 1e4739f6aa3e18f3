"""What earlier launches did: which jobs need not run again, and whether they ran the code that is here now."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cleanrl_utils.sweep.job import Job
from cleanrl_utils.sweep.traces import edited


def is_done(job: Job) -> bool:
    """It finished, and the run folder that it left, if any, is still there."""
    state = job.state()
    folder = state.get("run_dir")
    return state["status"] == "finished" and (not folder or any(Path(folder).glob("*")))


def code_warnings(jobs: Sequence[Job]) -> list[str]:
    """A line for each file that is not as it was when a finished job ran it."""
    versions = Counter(item for job in jobs if is_done(job) for item in job.state().get("code", {}).items())
    return [
        f"The code differs: {name} has changed since {count} of the finished jobs ran it. "
        "To run every job on the code as it is now, change the command, such as by --tags new."
        for (name, then), count in versions.items()
        if edited({name: then})
    ]
