"""Checking the scalar arguments that users pass, and bringing them to one form."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair, Window

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int] | Sequence[Sequence[int]]

_LARGEST = 2**31 - 1


def whole(value: Any, name: str, least: int = 1, most: float = _LARGEST) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise GeometryError(f"{name}={number} must be at least {least}")
    if number > most:
        raise GeometryError(f"{name}={number} must be at most {most}")
    return number


def real(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if math.isnan(value):
        raise GeometryError(f"{name} must not be NaN")
    return float(value)


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise GeometryError(f"{name}={value!r} is unknown; use one of {', '.join(choices)}")
    return value


def two(value: Any, name: str, forms: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list) and not (isinstance(value, np.ndarray) and value.ndim):
        return value, value
    if len(value) not in (1, 2):
        raise GeometryError(f"{name}={value!r} has {len(value)} entries; give {forms}")
    return value[0], value[-1]


def pair(value: Any, name: str, least: int = 1) -> Pair:
    rows, columns = two(value, name, "a number or (rows, columns)")
    return whole(rows, name, least), whole(columns, name, least)


def sides(value: Any, name: str) -> tuple[Pair, Pair]:
    """((top, bottom), (left, right))."""
    forms = "a number, (rows, columns) or ((top, bottom), (left, right))"
    rows, columns = two(value, name, forms)
    return pair(rows, name, 0), pair(columns, name, 0)


def windows(
    layer: str, size: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> tuple[tuple[Window, Window], bool]:
    """A layer's windows, and whether its padding is "same", which depends on the input."""
    named = isinstance(padding, str) and one_of(padding, f"{layer}: padding", ("valid", "same"))
    amounts = sides(0 if named else padding, f"{layer}: padding")
    strides, dilations = pair(stride, f"{layer}: stride"), pair(dilation, f"{layer}: dilation")
    rows, columns = (Window(size[i], strides[i], dilations[i], *amounts[i]) for i in range(2))
    return (rows, columns), named == "same"


def window_arguments(pair: tuple[Window, Window], same: bool) -> dict[str, Any]:
    """The arguments that give these windows again."""
    rows, columns = pair
    amounts = (rows.before, rows.after), (columns.before, columns.after)
    return {
        "stride": (rows.stride, columns.stride),
        "padding": "same" if same else amounts,
        "dilation": (rows.dilation, columns.dilation),
    }
