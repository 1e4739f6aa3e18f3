"""What --help and the manual say of each flag, read from the dataclass that declares it."""

import ast
import dataclasses
import inspect
import json
import textwrap
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from cleanrl_utils.config.rules import LEARNING, Group, flag_rules
from cleanrl_utils.config.values import NAMED_OPTIONS, alternatives, takes_many


def _comments(cls: type) -> dict[str, str]:
    """The comment beside each field, or else the string below it or the comment above it."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines, found = source.splitlines(), {}
    for node, below in pairwise([*ast.parse(source).body[0].body, None]):  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            beside = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode().partition("#")[2]
            string = getattr(below.value, "value", "") if isinstance(below, ast.Expr) else ""
            above = lines[node.lineno - 2].strip()
            found[node.target.id] = (beside or str(string) or (above[1:] if above.startswith("#") else "")).strip()
    return found


def meanings(cls: type) -> dict[str, str]:
    found: dict[str, str] = {}
    for parent in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        with suppress(OSError, TypeError):  # a class typed at a prompt has no source
            found |= {name: text for name, text in _comments(parent).items() if text}  # type: ignore[arg-type]
    return found


def grouped(cls: type) -> dict[Group, list[dataclasses.Field]]:
    groups: dict[Group, list[dataclasses.Field]] = {}
    for field in dataclasses.fields(cls):
        group = next((rule for rule in flag_rules(cls)[field.name] if isinstance(rule, Group)), LEARNING)
        groups.setdefault(group, []).append(field)
    return {group: groups[group] for group in sorted(groups, key=lambda group: group.place)}


def default_of(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def as_typed(value: Any) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(str, value)) or "none"
    return json.dumps(value) if isinstance(value, dict) else str(value) or '""'


def placeholder(kind: Any) -> str:
    option = alternatives(kind)[0]
    if option == NAMED_OPTIONS:
        return "NAME"
    if takes_many(kind):
        return placeholder(next(iter(get_args(option)), str))
    if get_origin(option) is Literal:
        return "{" + ",".join(map(str, get_args(option))) + "}"
    if option is bool:
        return "True|False" + "|auto" * (kind is not bool)
    names = {int: "INT", float: "FLOAT", dict: "JSON"}
    return names.get(get_origin(option) or option, "TEXT")
