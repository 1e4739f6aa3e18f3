"""What became of a run that has not finished, and how to go on with it."""

import shlex
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cleanrl_utils.base.markup import shell_line
from cleanrl_utils.results.records import Record

QUIET_SECONDS = 120  # a live run saves every minute


def _is_in_use(folder: Path) -> bool:
    """A lock goes with its process, on any machine that shares the folder."""
    try:
        if (folder / ".lock").exists():
            with FileLock(folder / ".lock", timeout=0, fallback_to_soft=False):
                return False
        if not (folder / ".lease").exists():
            return False
    except Timeout:
        return True
    except OSError:  # another user's folder, or a file system without locks
        pass
    with suppress(OSError):
        return any(time.time() - path.stat().st_mtime < QUIET_SECONDS for path in folder.iterdir())
    return True  # a file came and went as we looked


def status_of(run: Record) -> str:
    """A killed run's summary still says that it is running."""
    if run.summary.get("status") != "running":
        return run.status
    return "running" if _is_in_use(Path(run.name)) else "killed"


def resume_command(run: Record) -> str | None:
    """With the folder's present path."""
    stored = run.summary.get("resume_command")
    if not stored or not Path(run.name, "checkpoint.pt").is_file():
        return None
    if stored.startswith("train("):  # its environment was defined in the program that trained it
        return f"train(Args(resume={run.name!r}), env=...)"
    with suppress(ValueError):
        words = shlex.split(stored)
        words[words.index("--resume") + 1] = run.name
        return shell_line(words)
    return None
