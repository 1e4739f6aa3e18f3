"""A robot's arguments are the annotated attributes of its class, and are converted and checked as flags are."""

import dataclasses
import inspect
from typing import Annotated, Any, dataclass_transform, get_type_hints

import numpy as np

from cleanrl_utils.base.errors import UsageError
from cleanrl_utils.config import rules
from cleanrl_utils.config.values import convert_value

IN_ORDER = rules.Check(lambda value, _: "takes the lower end first" if np.any(np.diff(np.ravel(value)) < 0) else None)
Factor = Annotated[float | tuple[float, float], rules.POSITIVE, IN_ORDER]  # a number, or a range to draw from
Amount = Annotated[float | tuple[float, float], rules.NOT_NEGATIVE, IN_ORDER]
ForEach = Annotated[float | tuple[float, ...] | None, rules.NOT_NEGATIVE]  # one for all actuators, or one for each


def _annotations(cls: type) -> dict[str, Any]:
    """Of its arguments. Those of Gymnasium's class above it cannot be evaluated."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field.type for field in fields}


@dataclass_transform(kw_only_default=True, eq_default=False)
class HasArguments:
    """Every subclass is a dataclass, so that its signature lists all that --env-kwargs may set."""

    def __init_subclass__(cls) -> None:
        given_a_default = {name: kind for name, kind in _annotations(cls).items() if name in vars(cls)}
        cls.__annotations__ = given_a_default | inspect.get_annotations(cls, eval_str=True)
        for name, kind in cls.__annotations__.items():
            if isinstance(default := vars(cls).get(name), list | dict | np.ndarray) and "ClassVar" not in str(kind):
                setattr(cls, name, dataclasses.field(default_factory=default.copy))
        dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)  # type: ignore[call-overload]

    def _check_arguments(self) -> None:
        annotations = _annotations(type(self))
        for name, kind in get_type_hints(type("Arguments", (), {"__annotations__": annotations})).items():
            if isinstance(value := getattr(self, name), str | int | float | list | tuple | dict):  # as JSON gives
                try:
                    setattr(self, name, value := convert_value(value, kind))
                except ValueError as expected:
                    raise self.refusal(name, f"takes {expected}") from None
            elif value is None and type(None) not in getattr(kind, "__args__", [type(None)] * (kind is Any)):
                raise self.refusal(name, "needs a value")
            for rule in rules.markers(annotations[name]) if value is not None else ():
                if isinstance(rule, rules.Range) and not all(map(rule.holds, np.ravel(value))):
                    raise self.refusal(name, f"must be {rule.expected}")
                if isinstance(rule, rules.Check) and (problem := rule.problem(value, self)):
                    raise self.refusal(name, problem)

    def refusal(self, name: str, problem: str) -> UsageError:
        return UsageError(f"{type(self).__name__}'s argument {name} {problem}, and is {getattr(self, name)!r:.200}.")
