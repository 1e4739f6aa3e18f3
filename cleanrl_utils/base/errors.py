"""The ways a command ends early, and the exit status of each."""

import errno
import gc
import importlib
import io
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from types import ModuleType

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class UsageError(ValueError):
    """The user's mistake. The message names the cause and the fix. Exit status 2."""


class RunError(RuntimeError):
    """Work that started and could not go on. Exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the process to stop. Exit status 128 + the signal's number."""

    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        super().__init__()
        self.signal_number = signal_number


def disk_error(error: OSError, place: object = "a file") -> RunError:
    return RunError(
        f"cannot write {error.filename or place}: {error.strerror}. Free some space, or fix the permissions."
    )


def warn(message: str) -> None:
    """Print to standard error, which may be a closed terminal or a file on a full disk."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn the errors above into a message and an exit status. Anything else is a bug and keeps its traceback."""
    gc.freeze()  # what the imports made lasts until the end, and need not be scanned for garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no error
    try:
        yield
    except UsageError as error:
        warn(f"error: {error}")
        sys.exit(2)
    except RunError as error:
        if error.__cause__ is not None:  # raised by the user's code, so they need to see where
            warn("".join(traceback.format_exception(error.__cause__)))
        warn(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        warn(f"error: {disk_error(error)}")
        sys.exit(1)
    except KeyboardInterrupt as error:
        sys.exit(128 + getattr(error, "signal_number", signal.SIGINT))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    matches = get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def first_line(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


@contextmanager
def raised_by_users_code(what: str) -> Iterator[None]:
    """Keep the traceback, and fail the run even if that code asks to exit with 0."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except (Exception, SystemExit) as error:
        wants_tuple = isinstance(error, TypeError) and "tuple" in str(error) and "list" in str(error)
        hint = """\nJSON has only lists. To pass a tuple, write a Python literal: "{'size': (3, 4)}".""" * wants_tuple
        raise RunError(f"{what} raised {first_line(error)}{hint}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs the '{extra}' extra ({error}). In the project's folder, run: pip install -e \".[{extra}]\"\n"
            f'If you installed a wheel or a git URL, run: pip install "cleanrl-ppo[{extra}]"'
        ) from None
