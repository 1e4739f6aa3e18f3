"""The arms of a sweep: each command, with each combination of --grid's values."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from cleanrl_utils.base.errors import UsageError

SET_ELSEWHERE = {"env-id": "--env-ids", "seed": "--start-seed and --num-seeds"}
Words = tuple[str, ...]


def split_words(text: str, flag: str) -> Words:
    """As a shell would, except that on Windows a backslash is part of a path."""
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = "" if os.name == "nt" else "\\"
    try:
        return tuple(lexer)
    except ValueError as error:
        raise UsageError(f"{flag} cannot be split into words: {error}. Check its quotes.") from None


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets and double quotes."""
    values = [""]
    depth = 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (piece in "[{(") - (piece in "]})")
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    if depth:
        raise UsageError(f"the brackets in {text} do not pair up. Put the whole of NAME=VALUES in single quotes.")
    return list(dict.fromkeys(value.strip() for value in values))


def value_words(value: str) -> Words:
    """A list is several words, and anything else is one."""
    if value[0] in "[(":
        return tuple(value[1:-1].replace(",", " ").split())
    return (value[1:-1] if re.fullmatch('".*"', value) else value,)


def read_axes(entries: Sequence[str], flag: str) -> dict[str, list[str]]:
    """`learning-rate=3e-4,1e-3` to the flag's name, with hyphens, and its values."""
    axes: dict[str, list[str]] = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        name = name.strip().replace("_", "-")
        values = split_values(text)
        if not equals or not re.fullmatch(r"\w[\w.-]*", name) or "" in values:
            raise UsageError(f"{flag} takes NAME=VALUE,VALUE with no spaces, such as gamma=0.9,0.99, not {entry!r}.")
        if name in SET_ELSEWHERE:
            raise UsageError(f"{flag} cannot set {name}. Use {SET_ELSEWHERE[name]}.")
        if name in axes:
            raise UsageError(f"{flag} names {name} twice. Give all its values at once, with commas between them.")
        axes[name] = values
    return axes


def make_arms(commands: Sequence[Words], axes: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, Words]]:
    """Each command line after its label, which says what sets it apart from the others."""
    for number, command in enumerate(commands, 1):
        for values in product(*axes.values()):
            chosen = dict(zip(axes, values))
            labels = [f"command {number}"] if len(commands) > 1 else []
            labels += [f"{name}={value}" for name, value in chosen.items() if len(axes[name]) > 1]
            flags = [word for name, value in chosen.items() for word in (f"--{name}", *value_words(value))]
            yield " ".join(labels), (*command, *flags)
