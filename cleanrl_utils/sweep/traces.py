"""What a job read and what it left: the files that its command names, and its run folder."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from cleanrl_utils.base.sources import digest, model_files, named_files

OTHER_CODE = (".sh", ".yaml", ".yml", ".toml", ".json")
MENTION = re.compile(r"[\w./~-]+\.py\b|[A-Za-z_][\w.]*(?=[.:][A-Za-z_])")  # file.py, module:Name or module.Name


def _words(argv: Sequence[str]) -> list[str]:
    """With `--name=value` as two words."""
    return [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]


def _files_behind(argv: Sequence[str]) -> Iterator[Path]:
    for before, word in pairwise(["", *_words(argv)]):
        text = word
        if word.lower().endswith(OTHER_CODE) and os.path.isfile(path := os.path.expanduser(word)):
            yield Path(path).resolve()
            text = Path(path).read_text("utf-8", "replace")  # a config may name wrappers
        yield from model_files(text)
        source = word.rpartition(":")[0] or word
        yield from named_files([source] if before == "-m" or source.endswith(".py") else MENTION.findall(text))


def _hash(path: Path | str) -> str | None:
    with suppress(OSError):
        return digest([Path(path)])
    return None


def code_of(argv: Sequence[str]) -> dict[str, str | None]:
    """The SHA-256 of each script, config, environment and wrapper that a command names, and of what those import."""
    here = Path.cwd()
    return {
        str(path.relative_to(here) if path.is_relative_to(here) else path): _hash(path) for path in _files_behind(argv)
    }


def edited(code: Mapping[str, str | None]) -> list[str]:
    """Those of `code_of`'s files that now hold something else."""
    return [name for name, then in code.items() if _hash(name) not in (then, None)]


def folder_by_name(argv: Sequence[str], since: float) -> Path | None:
    """The newest folder that is named in CleanRL's way for this command, and was made after `since`."""
    flags = {name.replace("_", "-"): value for name, value in pairwise(_words(argv))}
    root = Path(os.path.expanduser(flags.get("--runs-dir", "runs")))
    env_id, exp_name, seed = (glob.escape(flags.get(flag, "")) for flag in ("--env-id", "--exp-name", "--seed"))
    pattern = f"{env_id}__{exp_name or '*'}__{seed}__*"
    stamps = {root / name: name.rpartition("__")[2] for name in glob.glob(pattern, root_dir=root)}
    recent = [folder for folder, stamp in stamps.items() if stamp.isdigit() and int(stamp) >= int(since)]
    return max(recent, key=stamps.__getitem__, default=None)
