"""Recognising attention, which exporters spell as two products with a softmax between them."""

import math
from typing import Any, NamedTuple

from rowband._graph import images, layouts
from rowband._graph.axes import C, H, W, padded
from rowband._graph.layouts import (
    Factor,
    Layout,
    along,
    last_in_channels,
    lies_in,
    size_of,
    window_of,
    windowed,
)
from rowband._graph.ops.elementwise import Binary
from rowband._graph.ops.movement import Expand, Reshape
from rowband._graph.ops.reductions import Across
from rowband._graph.values import Bands, Placed, Value, scalar
from rowband.planner.ops import lookup
from rowband.planner.ops.products import Attend

_MOST_ADDENDS = 3


class _Scores(NamedTuple):
    queries: Value
    keys: Value  # transposed
    scale: float
    path: list[tuple[Value, Value | None]]  # from the product on: reshapes, and sums with a term


def _unscaled(value: Value) -> tuple[Value, float]:
    """Without a last factor, if it has a constant one."""
    op = value.op
    if type(op) is Binary and op.mode in ("multiply", "divide"):
        for x, other in (value.inputs, value.inputs[::-1])[: 1 + (op.mode == "multiply")]:
            if (number := scalar(other)) and 1e-6 < abs(number) < 1e6 and x.shape == value.shape:
                return x, number if op.mode == "multiply" else 1 / number
    return value, 1.0


def _scores(value: Value, product: type, depth: int = 8) -> _Scores | None:
    inner, scale = _unscaled(value)
    if type(inner.op) is product:
        (queries, first), (keys, second) = map(_unscaled, inner.inputs)
        return _Scores(queries, keys, scale * first * second, [])
    ways: Any = []
    if type(value.op) is Reshape:
        ways = [(value.inputs[0], None)]
    elif type(value.op) is Binary and value.op.mode == "add":
        ways = [pair for pair in (value.inputs, value.inputs[::-1]) if pair[0].shape == value.shape]
    for source, term in ways if depth else ():
        if found := _scores(source, product, depth - 1):
            return found._replace(path=[*found.path, (value, term)])
    return None


def own_layout(x: Value, like: Value, bands: Bands) -> Layout | None:
    """Of an operand that is on bands, and is not broadcast."""
    if x not in bands.placed or padded(x.shape, like.rank)[:-2] != like.shape[:-2]:
        return None
    return ((),) * (like.rank - x.rank) + bands.placed[x].layout


def _innermost(factors: tuple[Factor, ...]) -> tuple[Factor, ...] | None:
    """As the pixels of a window, in reading order."""
    axes = [factor.axis for factor in factors]
    if not lies_in(factors, H, W) or axes != sorted(axes):
        return None
    return tuple(factor._replace(rank=(math.inf, i)) for i, factor in enumerate(factors))


def _addend(term: Value, name: str, layout: Layout, bands: Bands) -> Value:
    """One that is the same for every head has only a channel for each key, unless it is a table."""
    while isinstance(term.op, Expand):
        term = term.inputs[0]
    heads = along(layout[:-1], C)
    if heads and not along(layouts.fitted(layout, term.shape)[:-1], C) and not term.is_fixed:
        shared = tuple(tuple(f for f in own if f.axis != C) for own in layout[:-1])
        image = bands.shared(term, name, (*shared, layout[-1]))
        if not isinstance(images.band_op(image), lookup.Constant):
            return image
    return bands.operand(term, name, layout)


def _addends(scores: _Scores, layout: Layout, name: str, bands: Bands) -> list[Value] | None:
    found: list[Value] = []
    moved: Layout | None = layout
    for value, term in scores.path:
        if moved is not None and term is None:
            moved = layouts.reshaped(moved, value.shape)
        elif moved is not None and term is not None:
            found.append(_addend(term, name, moved, bands))
    return found if moved is not None and len(found) <= _MOST_ADDENDS else None


def attention(value: Value, bands: Bands) -> Placed | None:
    """For a product of a softmax with values, whose queries and keys are the pixels of windows."""
    weights, values = value.inputs
    op, rank = weights.op, value.rank
    if type(op) is not Across or (op.mode, op.axis, weights.rank) != ("softmax", rank - 1, rank):
        return None
    scores = _scores(weights.inputs[0], type(value.op))
    if scores is None or scores.queries.shape[-2:-1] != value.shape[-2:-1]:
        return None
    queries, keys, own = (own_layout(x, value, bands) for x in (*scores[:2], values))
    if not queries or not keys or not own or scores.keys.shape[-1] != weights.shape[-1]:
        return None
    if not queries[-2] or not lies_in(queries[-2], H, W) or not lies_in(queries[-1], C):
        return None
    *batch, rows, _ = windowed(queries, [rank - 2])
    if not (places := _innermost(keys[-1])):
        return None

    def with_channels(size: int, pixels: tuple[Factor, ...]) -> Layout:
        return last_in_channels((*batch, pixels, ()), rank - 1, size)

    depth, layout = scores.queries.shape[-1], with_channels(value.shape[-1], rows)
    terms = with_channels(depth, places)
    three: list[Any] = [
        bands.moved(scores.queries, with_channels(depth, rows)),
        bands.moved(scores.keys, (*batch, terms[-1], places)),
        bands.moved(values, with_channels(value.shape[-1], places)),
    ]
    if not all(three):
        return None
    addends = _addends(scores, with_channels(weights.shape[-1], rows), value.name, bands)
    if addends is None:
        return None
    heads, table, parameters = int(size_of(along(tuple(batch), C))), None, images.NO_PARAMETERS
    constants = [each for each in addends if isinstance(images.band_op(each), lookup.Constant)]
    if constants:
        addends.remove(constants[0])
        table, parameters = images.band_op(constants[0]), constants[0].op.parameters  # type: ignore[attr-defined]
    windows = None
    if along(tuple(batch), H) or along(tuple(batch), W):
        windows = window_of((rows,), [0]), window_of((places,), [0])
    band = Attend(heads, int(depth), int(value.shape[-1]), scores.scale, windows, table)
    inputs = bands.on_one_level([*three, *addends])
    return Placed(images.applied(band, *inputs, parameters=parameters, name=value.name), layout)
