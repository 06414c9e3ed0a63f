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


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def axes_given(value: Any) -> int:
    """Of an argument for pictures or volumes. 1 stands for either."""
    return min(len(value), 3) or 1 if _is_sequence(value) else 1


def for_each_axis(value: Any, name: str, axes: int, forms: str = "") -> Sequence[Any]:
    if not _is_sequence(value):
        return (value,) * axes
    if len(value) not in (1, axes):
        forms = forms or "a number or (rows, columns)"
        forms = "a number, or an entry for each of depth, height and width" if axes == 3 else forms
        raise GeometryError(f"{name}={value!r} has {len(value)} entries; give {forms}")
    return tuple(value) * (axes // len(value))


def wholes(value: Any, name: str, axes: int, least: int = 1) -> tuple[int, ...]:
    return tuple([whole(each, name, least) for each in for_each_axis(value, name, axes)])


def sides(value: Any, name: str, axes: int) -> tuple[Pair, ...]:
    """The amounts before and after, along each axis."""
    forms = "a number, (rows, columns) or ((top, bottom), (left, right))"
    pairs = (wholes(each, name, 2, 0) for each in for_each_axis(value, name, axes, forms))
    return tuple([(before, after) for before, after in pairs])


def windows(
    layer: str, size: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> tuple[tuple[Window, ...], bool]:
    """A layer's windows, and whether its padding is "same", which depends on the input."""
    named = isinstance(padding, str) and one_of(padding, f"{layer}: padding", ("valid", "same"))
    amounts = sides(0 if named else padding, f"{layer}: padding", len(size))
    strides = wholes(stride, f"{layer}: stride", len(size))
    dilations = wholes(dilation, f"{layer}: dilation", len(size))
    fields = zip(size, strides, dilations, amounts, strict=True)
    return tuple(
        [Window(taps, step, gap, *pair) for taps, step, gap, pair in fields]
    ), named == "same"


def window_arguments(windows: Sequence[Window], same: bool) -> dict[str, Any]:
    """The arguments that give these windows again."""
    _, strides, dilations, *amounts = zip(*windows, strict=True)
    padding = "same" if same else tuple(zip(*amounts, strict=True))
    return {"stride": strides, "padding": padding, "dilation": dilations}
