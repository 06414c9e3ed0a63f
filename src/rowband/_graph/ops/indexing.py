"""Looking values up by their places, and assigning them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import cast
from rowband._graph.ops.movement import (
    Concat,
    Expand,
    Reshape,
    Slice,
    Span,
    Take,
    Transpose,
    concatenate,
    reshape,
    sliced,
    take,
)
from rowband._graph.patchworks import Patchwork, patchwork
from rowband._graph.tables import LONGEST_TABLE
from rowband._graph.values import INT64, Array, Op, Value, computed_by, known
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.sizes import derived, items

SCATTERS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _are_inside(places: Array, size: int) -> int:
    return int(-size <= places.min() and places.max() < size)


def _from_the_front(places: Array, size: int) -> Any:
    return places.ravel().astype(INT64) % size


def gather(x: Value, indices: Value, axis: int) -> Value:
    axis = x.axis(axis)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    is_contiguous = x.data is not None and x.data.flags.c_contiguous  # or else NumPy copies it
    spare = {"temporaries": 0, "extra_bytes": 8 * indices.size + x.size_bytes * (not is_contiguous)}
    by_data = computed_by(
        "gather", lambda x, i: x.take(i, axis), (x, indices), shape, x.dtype, picks=True, **spare
    )
    if not indices.is_fixed:
        return by_data
    if indices.data is None and indices.size > 1:
        if not derived(_are_inside, indices.contents, size):
            raise GeometryError(f"an index is outside axis {axis} of {x.shape}")
        if x.is_fixed:
            return by_data
        op = Take(derived(_from_the_front, indices.contents, size), axis)
        return reshape(Value(op, (x,), x.resized({axis: indices.size}), x.dtype), shape)
    places = known(indices).ravel().astype(INT64)
    low, high = (int(places.min()), int(places.max())) if places.size else (0, -1)
    if low < -size or high >= size:
        place = low if low < -size else high
        raise GeometryError(f"index {place} is outside axis {axis} of {x.shape}")
    if places.size == 1:
        return reshape(sliced(x, {axis: Span(low + size * (low < 0), 1)}), shape)
    return reshape(take(x, places % int(size) if low < 0 else places, axis), shape)


@record
class Patches(Op):
    """A tensor that follows from the sizes, and is constant in boxes."""

    patchwork: Patchwork  # or a symbol of one
    is_quiet = True

    def compute(self, *arrays: Any) -> Any:
        return self.patchwork.whole()


def _patchwork_of(value: Value) -> Any:
    """It or a symbol of it, if the value only moves constants. Nothing large is computed."""
    moves = []
    while isinstance(value.op, Expand | Reshape | Transpose | Slice):
        moves.append(value)
        value = value.inputs[0]
    if isinstance(value.op, Patches):
        own = value.op.patchwork
    elif value.is_fixed:
        own = derived(patchwork, value.contents)
    else:
        return None
    for move in reversed(moves):
        own = None if own is None else _moved(own, move)
    return own


def _moved(own: Any, value: Value) -> Any:
    """The patchwork of a value, from that of its input."""
    op, (x,) = value.op, value.inputs
    if isinstance(op, Transpose):
        return derived(Patchwork.transpose, own, op.order)
    if isinstance(op, Slice):
        return derived(Patchwork.take, own, derived(Slice.key, op))
    if isinstance(op, Expand):
        return derived(Patchwork.expand, own, value.shape)
    if [size for size in x.shape if size != 1] != [size for size in value.shape if size != 1]:
        return None
    return derived(Patchwork.reshape, own, value.shape)


def _box(shape: Sizes, *parts: Patchwork) -> tuple[int, ...]:
    """Whether some indices are all those of a box, in order; then its start, length and step along
    each axis that they index. The parts are joined along their last axis."""
    numbers, first_free, count = [], 0, sum(len(part.places[-1]) for part in parts)
    lines = ((part, place) for part in parts for place in part.places[-1])
    for size, (part, place) in zip(shape, lines, strict=False):
        *others, _ = part.places
        kinds = [np.unique(each) for each in others]
        values = part.core[..., place][np.ix_(*kinds)]
        varying = [i for i in range(values.ndim) if np.ptp(values, i).any()]
        if varying[1:] or min(varying, default=first_free) < first_free:
            return (0,) * (3 * count + 1)
        key: Any = tuple(own if i in varying else own[0] for i, own in enumerate(others))
        line = np.atleast_1d(part.core[..., place][key]).astype(INT64)
        line += size * (line < 0)
        step = int(line[1] - line[0]) if len(line) > 1 else 1
        if step < 1 or (np.diff(line) != step).any() or line[0] < 0 or line[-1] >= size:
            return (0,) * (3 * count + 1)
        numbers += [int(line[0]), len(line), step]
        first_free = varying[0] + 1 if varying else first_free
    points = math.prod(len(own) for own in parts[0].places[:-1])
    return int(points == math.prod(numbers[1::3])), *numbers


def _ranges(spans: Sequence[Span]) -> list[range]:
    return [range(start, start + length * step, step) for start, length, step in spans]


def _assignment(x: Value, indices: Value, updates: Value) -> Value | None:
    """A scatter that is an assignment to a slice, in operators that have a form on bands."""
    joined = isinstance(indices.op, Concat) and indices.op.axis == indices.rank - 1
    if any(size > LONGEST_TABLE for size in (*x.shape, *indices.shape)):
        return None
    parts = list(map(_patchwork_of, indices.inputs if joined else [indices]))
    count = indices.shape[-1]
    if None in parts or indices.is_empty:
        return None
    is_box, *numbers = items(derived(_box, x.shape, *parts), 3 * int(count) + 1)
    if not is_box or updates.shape != (*indices.shape[:-1], *x.shape[count:]):
        return None
    spans = [Span(*numbers[i : i + 3]) for i in range(0, len(numbers), 3)]
    spans += [Span(0, size) for size in x.shape[count:]]
    cut = [axis for axis, size in enumerate(x.shape) if spans[axis].length != size]
    updates = reshape(updates, x.resized({axis: spans[axis].length for axis in cut}))
    if not cut:
        return cast(updates, x.dtype)
    old, new = _patchwork_of(x), _patchwork_of(updates)
    if old is not None and new is not None:
        made = derived(Patchwork.assign, old, derived(_ranges, spans), new)
        return Value(Patches(made), (), x.shape, x.dtype)
    axis, (start, length, step) = cut[0], spans[cut[0]]
    if cut[1:] or step != 1:
        return None
    if type(x.shape[axis]) is int:
        start, length = int(start), int(length)
        updates = reshape(updates, x.resized({axis: length}))
    before, after = Span(0, start), Span(start + length, x.shape[axis] - start - length)
    return concatenate([sliced(x, {axis: before}), updates, sliced(x, {axis: after})], axis)


def scatter(x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    """As ONNX's ScatterND."""
    count = indices.shape[-1] if indices.rank else 0
    if not 0 < count <= x.rank:
        raise GeometryError(f"indices of shape {indices.shape} name no place in {x.shape}")
    folds = x.is_fixed and indices.is_fixed and updates.is_fixed
    if reduction == "none" and not folds and (found := _assignment(x, indices, updates)):
        return found

    def function(x: Any, indices: Any, updates: Any) -> Any:
        y, key = np.array(x), tuple(np.moveaxis(indices, -1, 0))
        if reduction == "mean":
            totals, counts = x.astype(np.longdouble), np.ones(x.shape, INT64)
            np.add.at(totals, key, updates)
            np.add.at(counts, key, 1)
            y[...] = totals / counts if x.dtype.kind == "f" else totals // counts
        elif (combine := SCATTERS[reduction]) is None:
            y[key] = updates
        else:
            combine.at(y, key, updates)
        return y

    extra = 40 * x.size * (reduction == "mean")
    return computed_by(
        "scatter", function, (x, indices, updates), x.shape, x.dtype, extra_bytes=extra
    )
