"""What the two registries share: an importer's signature lists the attributes that it reads."""

import inspect
from collections.abc import Callable, Container
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def attributes_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the keyword-only parameters of `function`, by name."""
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def forwards(
    target: Callable[..., Any], *, without: Container[str] = ()
) -> Callable[[Function], Function]:
    """Declares that a function's `**` parameter takes the attributes of `target`.

    They replace that parameter in its signature, but for those in `without` and those that the
    function names itself. So a family of operators spells out its attributes once.
    """

    def declare(function: Function) -> Function:
        *own, _ = (parameters := inspect.signature(function).parameters).values()
        offered = attributes_of(target).values()
        taken = [p for p in offered if p.name not in without and p.name not in parameters]
        vars(function)["__signature__"] = inspect.Signature([*own, *taken])
        return function

    return declare
