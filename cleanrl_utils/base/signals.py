"""Turn Ctrl-C, SIGTERM and a closed terminal into an exception that can be put off while files are written."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psutil

from cleanrl_utils.base.errors import Interrupted

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends, however that ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.held = False  # while set, a signal is only noted
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)  # nohup keeps its meaning
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: object) -> None:
        self.received = number
        # Slurm and the launcher each send a SIGTERM, and the second must not cut short the save that the first began.
        is_echo = number == signal.SIGTERM and isinstance(sys.exception(), Interrupted)
        if not self.held and not is_echo:
            raise Interrupted(number)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Finish the block before stopping. This also stops a run whose environment swallowed the exception."""
        self.held = True
        try:
            yield
        finally:
            self.held = False
        if self.received is not None:
            raise Interrupted(self.received)
