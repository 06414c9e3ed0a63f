"""Convolutions and pools. They run only on bands: a 1-D signal is one row."""

import dataclasses
import math
from typing import TypeVar

from rowband._graph import images
from rowband._graph.ops.elementwise import cast
from rowband._graph.ops.movement import squeeze, unsqueeze
from rowband._graph.values import FLOAT32, Array, Value
from rowband.engine.weights import Parameters
from rowband.planner.geometry import Window
from rowband.planner.kernels.specs import FEWEST_SHORT_INPUTS, MOST_INTEGER_TERMS, Integers
from rowband.planner.ops.base import BandOp
from rowband.planner.ops.convolution import Conv, Filter

_Filter = TypeVar("_Filter", bound=Filter)
_FEWEST_STEM_TERMS = 64  # that repay the narrowing of a few channels


def planes(x: Value) -> Value:
    return unsqueeze(x, [2]) if x.rank == 3 else x


def windowed(
    op: BandOp, x: Value, parameters: Parameters = images.NO_PARAMETERS, *more: Value
) -> Value:
    """On a signal, a picture or a volume of any type."""
    y = images.applied(op, planes(cast(x, FLOAT32)), *more, parameters=parameters)
    return cast(squeeze(y, [2]) if x.rank == 3 else y, x.dtype)


def has_integer_kernel(op: Filter) -> bool:
    inputs, taps = op.in_channels // op.groups, math.prod(window.size for window in op.windows)
    is_stem = op.groups == 1 and inputs > 2 and inputs * taps >= _FEWEST_STEM_TERMS
    return (inputs >= FEWEST_SHORT_INPUTS or is_stem) and inputs * taps <= MOST_INTEGER_TERMS


def on_integers(op: _Filter, known: Integers) -> _Filter:
    """Without an integer kernel, float32 must hold the sums."""
    if has_integer_kernel(op):
        return dataclasses.replace(op, integers=known)
    return op.as_written()


def convolved(x: Value, weight: Array, windows: tuple[Window, ...]) -> Value:
    """With an OIHW weight, and as many groups as it implies."""
    channels = int(x.shape[1])
    op = Conv(channels, len(weight), channels // weight.shape[1], windows, may_round=False)
    return windowed(op, x, Parameters(weight))
