"""The script that is tuned: the flags that it takes, and the command that gives it values."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from cleanrl_utils.base.errors import UsageError, did_you_mean
from cleanrl_utils.config.config_file import read_config

Flags = dict[str, Any]  # by their names on a command line, less the two hyphens
SET_BY_THE_TUNER = {"env-id": "--env-ids", "seed": "--start-seed", "exp-name": "--study-name", "resume": "--study-name"}


def hyphenated(flags: Mapping[str, Any]) -> Flags:
    return {name.lstrip("-").replace("_", "-"): value for name, value in flags.items()}


def typed(word: str) -> Any:
    """A number, truth value or object if it is spelt as JSON would spell it, so that no text changes."""
    with suppress(ValueError):
        value = json.loads(word)
        if isinstance(value, dict) or (isinstance(value, int | float) and json.dumps(value) == word):
            return value
    return {"True": True, "False": False}.get(word, word)


def flags_of(words: Sequence[str]) -> Flags:
    """From a command line. The values of its --config come first."""
    found: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, *attached = word.split("=", 1)
            found[name] = values = attached
        elif found:
            values.append(word)
        else:
            raise UsageError(f"{word!r} belongs to no flag. After --, write the script's flags as --name VALUE.")
    flags: Flags = {}
    for name, values in hyphenated(found).items():
        if values:
            flags[name] = typed(values[0]) if len(values) == 1 else list(map(typed, values))
        else:
            flags[name.removeprefix("no-")] = not name.startswith("no-")
    if "config" not in flags:
        return flags
    stored = hyphenated(read_config(str(flags.pop("config"))))
    automatic = hyphenated(stored.pop("automatic", None) or {})
    stored |= {name: None for name, became in automatic.items() if stored.get(name) == became}
    return {name: value for name, value in stored.items() if name not in (*SET_BY_THE_TUNER, "config")} | flags


class Script:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_file():
            raise UsageError(f"there is no script {path}. Give its file, such as cleanrl/ppo_continuous_action.py.")

    @cached_property
    def flags(self) -> set[str]:
        """Those in its --help, which any script has, whatever parses its command line."""
        command = [sys.executable, str(self.path), "--help"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise UsageError(f"{self.path} --help fails, so the script cannot run:\n{result.stderr.strip()}")
        text = re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
        listed = re.findall(r"^[^\w\n]{0,4}?(--\w[\w-]*(?:, --[\w-]+)*)", text, re.MULTILINE)
        return set(hyphenated(dict.fromkeys(name for names in listed for name in names.split(", "))))

    def check(self, flags: Mapping[str, Any]) -> None:
        for name in flags:
            if name in SET_BY_THE_TUNER:
                raise UsageError(f"the tuner sets --{name} itself. Use its {SET_BY_THE_TUNER[name]}.")
            if name not in self.flags:
                raise UsageError(f"{self.path} has no flag --{name}.{did_you_mean(name, self.flags)}")

    def action_kinds(self, flags: Mapping[str, Any], env_ids: Sequence[str]) -> set[str]:
        """Which of "continuous" and "discrete" the tasks' actions are. Only a script that takes both is asked."""
        if "init-logstd" not in self.flags:
            return {"discrete"}
        if not self.flags & {"rnn", "ignore-keys", "self-play"}:
            return {"continuous"}
        from cleanrl_utils.tuning.actions import kinds_in  # it imports torch

        words = self.command({name: value for name, value in flags.items() if name != "device"})[2:]  # on a login node
        return {kind for env_id in env_ids for kind in kinds_in(self.path, [*words, "--env-id", env_id])}

    def command(self, flags: Mapping[str, Any], name: str = "", runs_dir: Path | None = None) -> tuple[str, ...]:
        self.check(flags)
        place = {"exp-name": name, "runs-dir": runs_dir}
        flags = {**flags, **{flag: value for flag, value in place.items() if value and flag in self.flags}}
        return "python", str(self.path), *(word for flag, value in flags.items() for word in self._words(flag, value))

    def _words(self, name: str, value: Any) -> list[str]:
        if isinstance(value, bool) and f"no-{name}" in self.flags:
            return [f"--{name}" if value else f"--no-{name}"]
        if isinstance(value, list | tuple):
            return [f"--{name}", *map(str, value)]
        return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]
