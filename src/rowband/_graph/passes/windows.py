"""Sliding windows take in the pointwise operators before and after them.

They then read and write the arrays beyond those by regions, and what lies between is never whole.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Axes, C, Sizes, reshaped, trimmed
from rowband._graph.ops.elementwise import Cast
from rowband._graph.ops.movement import Reshape, Transpose
from rowband._graph.passes.pointwise import ELEMENTWISE, Pointwise, is_pointwise
from rowband._graph.values import FLOAT32, Op, Value, in_order
from rowband.machine.records import record
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan


class Ends(NamedTuple):
    """The axes say which of the batch, the channels and the spatial axes each of an array's is."""

    source_axes: Axes
    head: Pointwise
    tail: Pointwise
    result_axes: Sequence[Axes]


class Windows(Op):
    """From images to images of the same rank, with the batch first and the channels second."""

    in_numpy, is_quiet = False, True

    def between(self, ends: Ends) -> "Windows":
        raise NotImplementedError

    def runner(self, plan: WholePlan, shape: Sizes, under: Conditions) -> Callable[..., None]:
        """It is given the source, the results to fill, a progress or None, and a limit in bytes."""
        raise NotImplementedError


@record
class Result(Op):
    """One of the arrays that windows fill."""

    place: int


def _upright(value: Value) -> Axes:
    return trimmed(range(value.rank), value.shape)


def _relabelled(value: Value, axes: Axes, forward: bool) -> Axes | None:
    """Of a value from its input's, or the other way, if it is only another view of that."""
    if isinstance(value.op, Transpose):
        return tuple(axes[i] for i in value.op.order) if forward else value.op.backward(value, axes)
    if not isinstance(value.op, Reshape):
        return None
    shapes = value.inputs[0].shape, value.shape
    return reshaped(axes, *shapes[:: 1 if forward else -1])


def _channels(value: Value, axes: Axes) -> int:
    return int(value.shape[axes.index(C)]) if C in axes else 1


def _is_in_any_order(value: Value) -> bool:
    """Whether it is a function of one value, whatever its axes mean."""
    if not isinstance(value.op, ELEMENTWISE) or not is_pointwise(value):
        return False
    x, *others = sorted(value.inputs, key=lambda each: each.is_fixed)
    return all(each is x or (each.is_fixed and each.size == 1) for each in others)


def _head(x: Value) -> tuple[Value, Axes, Pointwise]:
    """The array that the windows read, its axes, and the way from it to `x`."""
    rank, axes = x.rank, _upright(x)
    chain: list[tuple[Value, Value, int | None]] = []  # with its input, and channels if it computes
    while len(sources := {each for each in x.inputs if not each.is_fixed}) == 1:
        (source,), channels = sources, None
        if (moved := _relabelled(x, axes, False)) is not None:
            axes = moved
        elif x.dtype != FLOAT32:
            break
        elif not isinstance(x.op, Cast):
            channels, is_upright = _channels(x, axes), x.rank == rank and axes == _upright(x)
            if source.dtype != FLOAT32:
                break
            if is_upright and is_pointwise(x):
                axes = _upright(source)
            elif not _is_in_any_order(x):
                break
        chain.append((x, source, channels))
        x = source
    head, place = Pointwise(_channels(x, axes)), 0
    for value, source, channels in reversed(chain):
        place = place if channels is None else head.add(value, {source: place}, channels)
    head.results = [place]
    return x, axes, head


def _tail(
    scores: Value, order: Sequence[Value], outputs: Sequence[Value]
) -> tuple[dict[Value, Axes], Pointwise]:
    """The values that follow from each pixel's scores and are needed whole, with their axes."""
    tail, places, axes = Pointwise(int(scores.shape[C])), {scores: 0}, {scores: _upright(scores)}
    for value in order:
        sources = [x for x in value.inputs if not x.is_fixed]
        if not sources or not all(x in places for x in sources):
            continue
        own = axes[sources[0]]
        if (moved := _relabelled(value, own, True)) is not None:
            places[value], axes[value] = places[sources[0]], moved
            continue
        is_upright = all(x.rank == scores.rank and axes[x] == _upright(x) for x in sources)
        if is_upright and is_pointwise(value):
            own = _upright(value)
        elif not _is_in_any_order(value):
            continue
        places[value], axes[value] = tail.add(value, places, _channels(value, own)), own
    read = [*outputs, *(x for value in order if value not in places for x in value.inputs)]
    results = {x: axes[x] for x in read if x in places}
    tail.results = [places[x] for x in results]
    return results, tail


def _widened(scores: Value, order: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, Value]:
    """What takes the place of each value that changes. The graph stays as it is, for a fork."""
    source, source_axes, head = _head(scores.inputs[0])
    results, tail = _tail(scores, order, outputs)
    op: Any = scores.op
    op = op.between(Ends(source_axes, head, tail, list(results.values())))
    maker = Value(op, (source,), (len(results),), np.dtype(object), name=scores.name)
    new = {
        y: Value(Result(place), (maker,), y.shape, y.dtype, name=y.name)
        for place, y in enumerate(results)
    }
    for value in order:
        if value not in new and any(x in new for x in value.inputs):
            inputs = tuple(new.get(x, x) for x in value.inputs)
            new[value] = dataclasses.replace(value, inputs=inputs)
    return new


def with_wide_windows(outputs: Mapping[str, Value]) -> dict[str, Value]:
    while True:
        order = in_order(outputs.values(), lambda value: value.inputs)
        bare = (y for y in order if isinstance(y.op, Windows) and y.dtype == FLOAT32)
        if (scores := next(bare, None)) is None:
            return dict(outputs)
        new = _widened(scores, order, list(outputs.values()))
        outputs = {name: new.get(y, y) for name, y in outputs.items()}
