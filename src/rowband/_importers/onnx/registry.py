"""The table of operators.

An operator is a function from values to values. Its keywords are the attributes that it supports,
and those of `EXTRAS` that it needs. What is an attribute in one opset and an input in another is
one parameter. One outside ONNX's own domain is named with its domain, and has no schema but its
signature.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rowband._graph.values import Value

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The node's opset; its number of outputs; its random numbers; and the maker of a loop's body.
EXTRAS = frozenset({"opset", "outputs", "stream", "as_body"})


class Operator(NamedTuple):
    function: Callable[..., Any]
    attributes: frozenset[str]
    choices: Mapping[str, Collection[Any]]  # for the attributes of which only some values work
    extras: frozenset[str]


class Deferred(NamedTuple):
    """An operator's answer if its result's size is among values that it has made itself.

    `finish` is called with those, in a later trace if need be, so it must hold no other value.
    """

    finish: Callable[..., Any]
    values: Sequence[Value]


OPERATORS: dict[str, Operator] = {}


def function_of(name: str) -> Callable[..., Any]:
    return OPERATORS[name].function


def operator(*names: str, **choices: Collection[Any]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        code = getattr(function, "func", function).__code__
        keywords = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        entry = Operator(function, keywords, choices, keywords & EXTRAS)
        OPERATORS.update(dict.fromkeys(names, entry))
        return function

    return register
