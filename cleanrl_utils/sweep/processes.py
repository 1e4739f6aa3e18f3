"""Find a job's process again from another launcher, and end it with all that it started."""

import os
import platform
import signal
import time
from contextlib import suppress
from typing import Any

import psutil

GRACE_SECONDS = 15  # between SIGTERM, on which our scripts save a checkpoint, and SIGKILL


def identity(pid: int) -> dict[str, Any] | None:
    """What tells this process from a later one with the same number, or None if it has ended."""
    with suppress(psutil.Error):
        return {"host": platform.node(), "pid": pid, "created": psutil.Process(pid).create_time()}
    return None


def is_alive(known: dict[str, Any] | None) -> bool:
    """Whether the process with that identity still runs on this machine."""
    with suppress(psutil.Error):
        if known and known["host"] == platform.node():
            process = psutil.Process(known["pid"])
            is_same = abs(process.create_time() - known["created"]) < 2  # the time moves when the clock is set
            return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _runs_in_group(process: psutil.Process, group: int) -> bool:
    with suppress(OSError, psutil.Error):
        return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
    return False


def end_family(pid: int) -> None:
    """End the process that leads a group, and its descendants in that group or out of it."""
    family: list[psutil.Process] = []
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        family = [leader, *leader.children(recursive=True)]
    if hasattr(os, "killpg"):  # Windows has no gentle way
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECONDS
            while time.monotonic() < deadline and any(_runs_in_group(member, pid) for member in family):
                time.sleep(0.05)
            os.killpg(pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
