"""What became of a run that has not finished, and how to go on with it."""

import pickletools
import shlex
import time
import zipfile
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


def _script_in(checkpoint: Path) -> tuple[str, bool]:
    """Its name, and whether it is one of ours. The pickle is only scanned, which runs nothing and needs no torch."""
    found: dict[object, object] = {}
    with zipfile.ZipFile(checkpoint) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    key = None
    for operation, argument, _ in pickletools.genops(data):
        if key == "config":  # both come before it
            break
        if not operation.name.endswith("PUT"):
            found[key] = operation.name if argument is None else argument
            key = argument
    return str(found["script"]), found.get("script_is_builtin") != "NEWFALSE"


def resume_command(run: Record) -> str | None:
    """With the folder's present path. Older summaries have no command, but their checkpoints name the script."""
    checkpoint = Path(run.name, "checkpoint.pt")
    if not checkpoint.is_file():
        return None
    with suppress(OSError, ValueError, KeyError, StopIteration, zipfile.BadZipFile):
        if not (stored := run.summary.get("resume_command")):
            script, is_ours = _script_in(checkpoint)
            words = ["-m", f"cleanrl.{script}"] if is_ours else [str(Path(run.name, f"{script}.py"))]
            return shell_line(["python", *words, "--resume", run.name])
        if stored.startswith("train("):  # its environment was defined in the program that trained it
            return f"train(Args(resume={run.name!r}), env=...)"
        words = shlex.split(stored)
        words[words.index("--resume") + 1] = run.name
        return shell_line(words)
    return None
