"""The rules that a flag carries in its annotation: its range, its group in --help, and what a resume may do with it.

`epochs: PositiveInt` is an `int` with a range, and `Addition[PositiveInt]` adds a group. A plain type has no rules.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
R = TypeVar("R", bound="Rule")


class Rule:
    """A marker for `Annotated`."""


@dataclass(frozen=True)
class Group(Rule):
    place: int
    title: str


@dataclass(frozen=True)
class Range(Rule):
    """What the value, or each item of a tuple, must be."""

    expected: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Check(Rule):
    """`problem(value, args)` gives a message if the value as a whole cannot work."""

    problem: Callable[[Any, Any], str | None]


@dataclass(frozen=True)
class Before(Rule):
    """The value that behaves as runs did before there was this flag. A stored config that lacks the flag gets it."""

    value: Any


@dataclass(frozen=True)
class Layers(Rule):
    """`widths(value, args)` gives the layers that the flag asks for, so that a network too large is refused."""

    widths: Callable[[Any, Any], list[int]]


@dataclass(frozen=True)
class Trait(Rule):
    name: str


FREE = Trait("leaves the learning problem alone: a resume may change it, and a comparison ignores it")
INHERITED = Trait("gives the weights their meaning, so --init-from takes it over")
AUTO = Trait("is text, but `auto` means None")

LEARNING = Group(0, "learning")  # where a flag with no group goes
NETWORK = Group(1, "networks")
ADDITION = Group(2, "additions to the paper")
VARIANT = Group(3, "variants, all off by default")
TASK = Group(4, "the task")
RUN = Group(5, "starting and stopping")
HARDWARE = Group(6, "hardware")
SAVING = Group(7, "evaluation and saving")
WATCHING = Group(8, "logs and videos")
RECORD = Group(9, "set by the run itself")

Network = Annotated[T, NETWORK, INHERITED]
Addition = Annotated[T, ADDITION]
NewAddition = Annotated[T, ADDITION, Before(0)]  # an addition that older runs lack: they open with it off
Variant = Annotated[T, VARIANT]
Inherited = Annotated[T, INHERITED]
Hardware = Annotated[T, HARDWARE, FREE]

AT_LEAST_ONE = Range("1 or more", lambda value: value >= 1)
POSITIVE = Range("above 0 and finite", lambda value: 0 < value < math.inf)
ABOVE_ZERO = Range("above 0", lambda value: value > 0)
NOT_NEGATIVE = Range("0 or more, and finite", lambda value: 0 <= value < math.inf)
FINITE = Range("finite", math.isfinite)
FRACTION = Range("from 0 to 1", lambda value: 0 <= value <= 1)
LOG_STD = Range("from -20 to 20", lambda value: -20 <= value <= 20)
FRAME_SIZE = Range("from 16 to 4096", lambda value: 16 <= value <= 4096)
SEED = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)

PositiveInt = Annotated[int, AT_LEAST_ONE]
NonNegativeInt = Annotated[int, NOT_NEGATIVE]
PositiveFloat = Annotated[float, POSITIVE]
NonNegativeFloat = Annotated[float, NOT_NEGATIVE]
FiniteFloat = Annotated[float, FINITE]
Fraction = Annotated[float, FRACTION]
Limit = Annotated[float, ABOVE_ZERO]  # inf is no limit
OptionalLimit = Annotated[float, Range("0 or more", lambda value: value >= 0)]  # and so is 0
LogStd = Annotated[float, LOG_STD]


def _needs_two_samples(wanted: bool, args: Any) -> str | None:
    if wanted and args.minibatch_size == 1:
        return f"needs 2 steps in a minibatch, and --num-minibatches {args.num_minibatches} leaves 1. Lower that"
    return None


def _each_once(names: tuple[str, ...], _args: Any) -> str | None:
    if not names or len(set(names)) < len(names) or ("none" in names and len(names) > 1):
        return "takes one or more of clip, kl and opt, each once, or none alone"
    return None


def _alpha_and_scale(pair: tuple[float, float], _args: Any) -> str | None:
    if pair[0] < math.inf and 0 < pair[1] < math.inf:
        return None
    return f"takes an alpha below inf and a finite c above 0, not {pair[0]} {pair[1]}"


Widths = Annotated[tuple[int, ...], AT_LEAST_ONE, Layers(lambda widths, _args: list(widths))]
MinibatchSwitch = Annotated[bool, Check(_needs_two_samples)]  # turns on a statistic of each minibatch
Constraints = Annotated[tuple[Literal["clip", "kl", "opt", "none"], ...], Check(_each_once)]
BarronShape = Annotated[tuple[float, float], Check(_alpha_and_scale)]


def markers(hint: Any) -> Iterator[Any]:
    """All that an annotation carries, the outermost first."""
    if get_origin(hint) is Annotated:
        yield from reversed(hint.__metadata__)
        yield from markers(hint.__origin__)
    else:
        for part in get_args(hint):
            yield from markers(part)


@functools.cache
def flag_rules(cls: type) -> dict[str, list[Rule]]:
    """Each field's rules. A subclass that gives a flag a new default keeps the rules that it had."""
    rules: dict[str, list[Rule]] = {field.name: [] for field in dataclasses.fields(cls)}
    for parent in filter(dataclasses.is_dataclass, cls.__mro__):
        for name, hint in get_type_hints(parent, include_extras=True).items():
            if name in rules:
                rules[name] += [rule for rule in markers(hint) if isinstance(rule, Rule) and rule not in rules[name]]
    return rules


def flags_with(cls: type, trait: Rule) -> set[str]:
    return {name for name, found in flag_rules(cls).items() if trait in found}


def rules_of_kind(cls: type, kind: type[R]) -> list[tuple[str, R]]:
    return [(name, rule) for name, found in flag_rules(cls).items() for rule in found if isinstance(rule, kind)]
