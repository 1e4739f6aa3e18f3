"""Copies of a checkout's code, so that an edit during a long measurement cannot reach its later runs."""

import hashlib
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

PACKAGES = ("cleanrl", "cleanrl_utils")
CODE_SUFFIXES = (".py", ".yaml", ".html", ".js", ".xml")


def code_in(checkout: Path, folders: Sequence[str]) -> dict[str, bytes]:
    """The files of code under these folders, by their paths within the checkout."""
    paths = [path for folder in folders for path in (checkout / folder).rglob("*") if path.suffix in CODE_SUFFIXES]
    return {path.relative_to(checkout).as_posix(): path.read_bytes() for path in paths}


def commit_of(checkout: Path) -> str:
    """It ends in -dirty if the code differs from the commit's. New results and pages do not count."""

    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", checkout, *words], capture_output=True, text=True).stdout.strip()

    changes = git("status", "--porcelain", "--", *PACKAGES, "benchmark", ":!benchmark/results")
    return git("rev-parse", "--short=12", "HEAD") + "-dirty" * bool(changes)


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def freeze(files: Mapping[str, bytes], runs: Path) -> Path:
    """Write the files to a folder that is named after their contents. It is hidden from whatever reads `runs`."""
    copy = runs / ".code" / digest_of(sorted(files.items()))
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=copy.parent))
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.rename(copy)
    return copy


def importing_from(copy: Path) -> tuple[str, str]:
    """The words before a command that make it import the copy, and not the installed project."""
    return "env", f"PYTHONPATH={copy}"
