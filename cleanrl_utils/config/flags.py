"""Turn a command line into a dataclass's fields. Config files go through the same conversion as flags."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

from cleanrl_utils.base.errors import UsageError, did_you_mean
from cleanrl_utils.config import descriptions
from cleanrl_utils.config.rules import AUTO, Range, Trait, flags_with, rules_of_kind
from cleanrl_utils.config.values import BOOLEANS, alternatives, convert_value, takes_many

T = TypeVar("T")
VALUE = "\0"  # goes before each value, or argparse would take -1e-3 and -inf for flags
POSITIONAL = Trait("may be given without its name")
Positional = Annotated[T, POSITIONAL]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@functools.cache
def field_types(cls: type) -> Mapping[str, Any]:
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def convert(cls: type, values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """Check names and types against the dataclass `cls`. `source` names the file that the values came from."""
    types, automatic, converted = field_types(cls), flags_with(cls, AUTO), {}
    for name, value in values.items():
        label = f"{source}: {name}" if source else flag(name)
        if name not in types:
            hint = did_you_mean(name, types) if source else did_you_mean(flag(name), map(flag, types))
            raise UsageError(f"{label} is not a known flag.{hint} --help lists them all.")
        try:
            converted[name] = convert_value(value, types[name], takes_auto=name in automatic)
        except ValueError as expected:
            raise UsageError(f"{label} takes {expected}, not {value!r:.200}.") from None
    return converted


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        name, _, problem = message.removeprefix("argument ").partition(": ")
        raise UsageError(f"{name} needs a value." if problem == "expected one argument" else message)


def _is_switch(kind: Any) -> bool:
    return alternatives(kind) == [bool]


def _parser(cls: type, with_help: bool) -> _Parser:
    types, positionals, groups = field_types(cls), flags_with(cls, POSITIONAL), descriptions.grouped(cls)
    meanings = descriptions.meanings(cls) if with_help else {}
    parser = _Parser(
        usage=" ".join(["%(prog)s", *map(str.upper, sorted(positionals)), "[--flag VALUE ...]"]),
        description=(cls.__doc__ or "").replace("%", "%%"),
        epilog="--no-NAME turns a switch off.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    for group, fields in groups.items():
        section = parser.add_argument_group(group.title if len(groups) > 1 else "flags")
        for field in fields:
            name, kind, default = field.name, types[field.name], descriptions.default_of(field)
            note = "required" if default is dataclasses.MISSING else f"default: {descriptions.as_typed(default)}"
            options: dict[str, Any] = {"nargs": "*"} if takes_many(kind) else {}
            if _is_switch(kind):
                options = {"nargs": "?", "const": True}
                if f"no_{name}" not in types:
                    section.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
            section.add_argument(
                flag(name),
                type=lambda word: word.removeprefix(VALUE),
                metavar=name.upper() if name in positionals else descriptions.placeholder(kind),
                help=f"{meanings.get(name, '')} ({note})".replace("%", "%%"),
                **options,
            )
    return parser


def _spelt_for_argparse(words: Sequence[str], cls: type) -> Iterator[str]:
    """Flags with hyphens, and values marked. After a switch, a word is its value unless a positional is awaited."""
    types, awaited = field_types(cls), sorted(flags_with(cls, POSITIONAL))
    open_flag = None  # the type of the flag that the next word may belong to
    for word in words:
        if word.startswith("--"):
            name, equals, attached = word[2:].partition("=")
            open_flag = types.get(name.replace("-", "_"))
            yield flag(name)
            if not equals:
                continue
            word = attached
        elif awaited and (open_flag is None or (_is_switch(open_flag) and word.lower() not in BOOLEANS)):
            open_flag = None
            yield flag(awaited.pop(0))
        yield VALUE + word
        open_flag = open_flag if open_flag and takes_many(open_flag) else None


def read_flags(cls: type, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The fields of `cls` that the command line sets. Of two mentions of a flag, the last wins."""
    words = list(sys.argv[1:] if argv is None else argv)
    if "-h" in words or "--help" in words:
        _parser(cls, with_help=True).print_help()
        raise SystemExit(0)
    given, strays = _parser(cls, with_help=False).parse_known_args(list(_spelt_for_argparse(words, cls)))
    if strays and strays[0].startswith(VALUE):
        raise UsageError(
            f"{strays[0][1:]!r} belongs to no flag. Write --name VALUE, and quote a value that has spaces."
        )
    return convert(cls, dict.fromkeys(word[2:].replace("-", "_") for word in strays[:1]) | vars(given))


def parse_flags(cls: type[T], argv: Sequence[str] | None = None) -> T:
    """Build a command's dataclass from its command line."""
    args = cls(**with_required(cls, read_flags(cls, argv)))
    check_ranges(args)
    return args


def check_ranges(args: object) -> None:
    for name, rule in rules_of_kind(type(args), Range):
        value = getattr(args, name)
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, int | float) and not rule.holds(item):
                raise UsageError(f"{flag(name)} must be {rule.expected}, not {item}.")


def with_required(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    for field in dataclasses.fields(cls):
        if field.init and field.name not in given and descriptions.default_of(field) is dataclasses.MISSING:
            label = field.name.upper() if field.name in flags_with(cls, POSITIONAL) else flag(field.name)
            raise UsageError(f"{label} is missing. --help describes it.")
    return given
