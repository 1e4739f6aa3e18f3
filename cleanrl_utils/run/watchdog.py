"""A thread that acts when the training loop cannot: its environment hangs, or swallows Ctrl-C."""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from cleanrl_utils.base.errors import warn
from cleanrl_utils.base.signals import STOP_SIGNALS, kill_descendants
from cleanrl_utils.envs.vector import Envs
from cleanrl_utils.hardware import ranks

HANG_SECONDS = 30  # in one call to the simulator, or one wait for the other processes
GRACE_SECONDS = 10  # for the loop to obey SIGTERM by itself
BEAT_SECONDS = 1.0

if hasattr(os, "register_at_fork"):  # a signal to a forked child is not one to the run
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def watchdog(envs: Envs, save: Callable[[], None], give_up: Callable[[], None]) -> Iterator[None]:
    """`save()` writes the last good update, and `give_up()` also marks the run as interrupted."""
    ear, mouth = socket.socketpair()
    mouth.setblocking(False)
    thread = threading.Thread(target=_watch, args=(ear, envs, save, give_up), name="watchdog", daemon=True)
    with ear, mouth, ExitStack() as stack:
        thread.start()
        stack.callback(thread.join)
        stack.callback(mouth.send, b"\0")
        if threading.current_thread() is threading.main_thread():
            # Python's handlers wait for the main thread. This descriptor is written to as soon as a signal arrives.
            previous = signal.set_wakeup_fd(mouth.fileno())
            stack.callback(signal.set_wakeup_fd, previous)
        yield


def _watch(ear: socket.socket, envs: Envs, save: Callable[[], None], give_up: Callable[[], None]) -> None:
    received: list[int] = []
    beats_since_signal, reported = 0, None
    while True:
        if select.select([ear], [], [], BEAT_SECONDS)[0]:
            numbers = ear.recv(64)
            if 0 in numbers:
                return
            received += [number for number in numbers if number in STOP_SIGNALS]
        elif received == [signal.SIGINT]:  # one alone must not end a notebook's kernel
            beats_since_signal += 1
            if beats_since_signal == 2:
                warn("The run has not stopped yet. Ctrl-C again saves the last update and ends it by force.")
        elif received:
            beats_since_signal += 1
            if len(received) > 1 or beats_since_signal * BEAT_SECONDS >= GRACE_SECONDS:
                try:
                    give_up()
                finally:
                    kill_descendants(os.getpid())
                    os._exit(128 + received[0])
        what, since = "The environment", envs.busy_since
        if since is None and (share := ranks.share):
            what, since = "Another process", share.channel.waiting_since
        if since is not None and since != reported and time.monotonic() - since > HANG_SECONDS:
            reported = since
            save()
            warn(
                f"{what} has not answered for {HANG_SECONDS} seconds, and may hang. "
                "The last update is saved, and Ctrl-C ends the run."
            )
