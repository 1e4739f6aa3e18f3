"""Write files so that a crash or a full disk leaves the old one whole."""

import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any


def file_name(text: str) -> str:
    return re.sub(r'[/:\\*?"<>|]', "_", text)


def _replace(source: Path, path: Path) -> None:
    """Windows refuses while a reader, such as a virus scanner, has the file open."""
    for pause in (0.01, 0.1, 0.5, 1.5):
        with suppress(PermissionError):
            source.replace(path)
            return
        time.sleep(pause)
    source.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    temporary = path.with_name(f".partial-{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(temporary, path)
    except OSError as error:
        if error.errno and error.filename is None:  # a write that fails does not name its file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, default=str) + "\n").encode())


def write_json_somehow(path: Path, value: Any) -> None:
    """With no room for a new file, it goes over the old one. If that fails too, nothing is raised."""
    try:
        write_json(path, value)
    except OSError:
        with suppress(OSError), path.open("r+") as file:
            json.dump(value, file, default=str)
            file.truncate()


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file is missing or unreadable."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def cache_folder() -> Path:
    """Where compiled updates and the 3D viewer's packages are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cleanrl-ppo"


def import_file(path: Path) -> ModuleType:
    """Import a Python file, once for each version of it. As when it is run, it may import its neighbours."""
    path = path.resolve()
    name = f"users_file_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
