"""The table of operators.

An operator is a function from values to values. Its keywords are the attributes that it supports,
and `opset` and `outputs` (how many) if it needs them. What is an attribute in one opset and an
input in another is one parameter.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    attributes: frozenset[str]
    choices: Mapping[str, Collection[Any]]  # for the attributes of which only some values work


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **choices: Collection[Any]) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        attributes = frozenset(inspect.signature(function).parameters)
        OPERATORS.update(dict.fromkeys(names, Operator(function, attributes, choices)))
        return function

    return register
