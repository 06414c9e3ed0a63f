"""The band operators that take an image from one layout to another, or broadcast it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import SPATIAL, C, H, N, Sizes, W, Z
from rowband._graph.images import Band, applied, band_op, extents
from rowband._graph.layouts import Factor, Layout, along, image_axes, image_shape, paired, size_of
from rowband._graph.patchworks import Patchwork, runs
from rowband._graph.tables import check_tables, narrowest_reach, table_offsets
from rowband._graph.values import FLOAT32, Array, Value
from rowband.engine.weights import Parameters
from rowband.machine.records import record
from rowband.planner.geometry import Reach, Shape, three
from rowband.planner.ops import lookup, resizing
from rowband.planner.ops.channels import MOST_SELECTED_INPUTS, Concat, Select
from rowband.planner.sizes import Symbol, derived, items, pinned

# Rows that lie within so many of their place are taken from the bands, and not from a stored image.
_MOST_LOCAL_ROWS = 32
_MOST_REPEATS = 64
_MOST_CHANNELS = 1 << 22


class Places(NamedTuple):
    """For each of `made` places along an axis, the one that it copies. The table repeats."""

    table: Any
    length: int
    made: int


@record
class _Remapped(Band):
    places: tuple[Places | None, ...] = ()
    stored: bool = False


def _table(places: Places | None, given: int) -> Array:
    return np.arange(given) if places is None else np.resize(places.table, places.made)


def _local_reach(table: Array, given: int) -> tuple[int, ...]:
    offsets = functools.partial(table_offsets, table)
    num, den, low, high = reach = narrowest_reach(given, len(table), offsets)
    return int(max(high - low, num) <= _MOST_LOCAL_ROWS * den and den <= _MOST_REPEATS), *reach


def _lookup_parameters(weight: Array | None, *tables: Array) -> Parameters:
    return Parameters(weight, places=np.concatenate(three(tables, np.zeros(1))).astype(np.int32))


def _composed(first: Array, second: Array) -> Any:
    return first[second % len(first)]


def remapped(name: str, x: Value, places: Iterable[Places | None], stored: bool = False) -> Value:
    """Each axis by a table. It reads the `stored` image if asked to, or if they reach far."""
    tabled = three(tuple(places), None)
    if not any(tabled):
        return x
    if isinstance(x.op, _Remapped):
        tabled = tuple(
            new._replace(table=derived(_composed, old.table, new.table))
            if old and new
            else new or old
            for old, new in zip(x.op.places, tabled, strict=True)
        )
        stored, x = stored or x.op.stored, x.inputs[0]
    sides = list(zip(tabled, extents(x, 3 if tabled[2] else x.rank - H), strict=False))
    made = tuple(own.made if own else given for own, given in sides)
    check_tables(*(given for own, given in sides if not own), *(() if stored else made))
    tables = [] if stored else [derived(_table, *side) for side in sides]
    facts = [
        items(derived(_local_reach, t, n), 5) for t, n in zip(tables, x.shape[H:Z], strict=False)
    ]
    op: Any
    if facts and all(is_local for is_local, *_ in facts):
        reaches = tuple(Reach(*reach) for _, *reach in facts)
        op = resizing.Resample(made, (1,) * len(made), reaches, copies=True)
    else:
        full = [own or Places(derived(np.arange, n), n, n) for own, n in sides]
        op, tables = lookup.Remap(made, tuple(p.length for p in full)), [p.table for p in full]
    band = _Remapped(op, derived(_lookup_parameters, None, *tables), tabled, stored)
    return Value(band, (x,), (*x.shape[:H], *made), FLOAT32, name=name)


def _is_selection(x: Value) -> bool:
    band: Any = x.op
    return isinstance(band_op(x), Select) and not isinstance(band.parameters, Symbol)


def _may_join(parts: Sequence[Value]) -> bool:
    return len(parts) <= MOST_SELECTED_INPUTS and all(type(x.shape[C]) is int for x in parts)


def _starts(parts: Sequence[Value]) -> Array:
    return np.cumsum([0, *(int(x.shape[C]) for x in parts)])


def _selection(name: str, parts: Sequence[Value], table: Array) -> Value:
    """Of channels that are numbered through all the parts. It reads past the selections that made
    those, unless one is so small that its input had better not be kept."""
    starts = _starts(parts)
    owners = np.searchsorted(starts, table, "right") - 1
    if parts[1:] and (owners == owners[0]).all():
        return selected(name, parts[owners[0]], table - starts[owners[0]])
    for number, x in enumerate(parts):
        band: Any = x.op
        rest, own = [*parts[:number], *parts[number + 1 :]], owners == number
        later = table - int(x.shape[C]) * (owners > number)
        if not own.any():
            return _selection(name, rest, later)
        may_pass = _is_selection(x) and _may_join([*rest, *x.inputs])
        if may_pass and 2 * x.shape[C] >= _starts(x.inputs)[-1]:
            later[own] = _starts(rest)[-1] + band.parameters.places[table[own] - starts[number]]
            return _selection(name, [*rest, *x.inputs], later)
    first = int(table[0]) if len(parts) == 1 and (np.diff(table) == 1).all() else None
    parameters = Parameters(places=table.astype(np.int32), starts=tuple(starts[:-1]))
    return applied(
        Select(int(starts[-1]), len(table), first), *parts, parameters=parameters, name=name
    )


def selected(name: str, x: Value, places: Array | Sequence[int]) -> Value:
    """Some channels. The choice joins a choice or a concatenation before it, and comes before a
    remapping if it can."""
    table, channels = np.array(places, np.int32), int(x.shape[C])
    if len(table) == channels and np.array_equal(table, np.arange(channels)):
        return x
    if isinstance(x.op, _Remapped) and len(table) < channels:
        return remapped(name, selected(name, x.inputs[0], table), x.op.places, x.op.stored)
    earlier: Any = x.op
    if _is_selection(x) and not x.inputs[1:]:
        return selected(name, x.inputs[0], earlier.parameters.places[table])
    if _is_selection(x):
        return _selection(name, x.inputs, earlier.parameters.places[table])
    is_join = isinstance(band_op(x), Concat) and _may_join(x.inputs)
    return _selection(name, x.inputs if is_join and x.inputs[1:] else [x], table)


def joined(name: str, parts: Sequence[Value]) -> Value:
    """Along the channels. Parts that are selections are not copied twice."""
    if any(map(_is_selection, parts)) and _may_join(parts):
        return _selection(name, parts, np.arange(_starts(parts)[-1]))
    return applied(Concat(), *parts, name=name)


def _taken(sizes: Sizes, place: int, places: Array) -> Array:
    return np.arange(math.prod(sizes)).reshape(sizes).take(places, place).ravel()


def taken(name: str, x: Value, layout: Layout, factor: Factor, places: Any, count: int) -> Value:
    """`count` places along one factor of any axis but the batch."""
    factors = along(layout, factor.axis)
    place = [each.rank for each in factors].index(factor.rank)
    sizes = tuple(each.size for each in factors)
    made = math.prod((*sizes[:place], count, *sizes[place + 1 :]))
    check_tables(math.prod(sizes), made)
    if factor.axis == C:
        chosen = pinned(places, np.array_equal)
        return selected(name, x, _taken(tuple(map(int, sizes)), place, chosen))
    own = Places(derived(_taken, sizes, place, places), made, made)
    return remapped(name, x, (own if axis == factor.axis else None for axis in SPATIAL))


def _permutation(sizes: Sizes, order: Sizes) -> Array:
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()


def rearranged(name: str, x: Value, source: Layout, target: Layout, anywhere: bool) -> Value | None:
    """None if no band operators can do it. Only with `anywhere` may all the rows or all the columns
    go into the channels, which ties the trace to their number."""
    pairs: list[tuple[Factor, Factor]] = []
    for both in map(paired, source, target):
        if both is None:
            return None
        pairs += both
    if any(a.axis != b.axis and {a.axis, b.axis} not in ({C, H}, {C, W}) for a, b in pairs):
        return None

    def order(side: int, axis: int, other: int | None = None) -> list[int]:
        """The pairs that lie along an axis of the source or the target, and along the other's."""
        found = [i for i, pair in enumerate(pairs) if pair[side].axis == axis]
        found = [i for i in found if other in (None, pairs[i][1 - side].axis)]
        return sorted(found, key=lambda i: pairs[i][side].rank)

    def size(members: Sequence[int]) -> int:
        return size_of(pairs[i][0] for i in members)

    def reordering(old: list[int], new: list[int]) -> Places | None:
        sizes, steps = tuple(pairs[i][0].size for i in old), tuple(map(old.index, new))
        if old == new:
            return None
        check_tables(size(old))
        return Places(derived(_permutation, sizes, steps), *[size(old)] * 2)

    kept = {axis: order(1, axis, axis) for axis in (H, W)}
    leaving, arriving = ({axis: order(side, axis, C) for axis in (H, W)} for side in (0, 1))
    if order(0, N) != order(1, N) or any(leaving[i] and not (kept[i] or anywhere) for i in (H, W)):
        return None
    old, new = leaving[H] + leaving[W] + order(0, C), arriving[H] + arriving[W] + order(1, C)
    if size(old) > _MOST_CHANNELS:
        return None
    lines = reordering(order(0, Z), order(1, Z))
    x = remapped(name, x, [*(reordering(order(0, i), kept[i] + leaving[i]) for i in (H, W)), lines])
    if leaving[H] or leaving[W]:
        window = int(size(leaving[H])), int(size(leaving[W]))
        x = applied(resizing.SpaceToDepth(window), x, name=name)
    if channels := reordering(old, new):
        x = selected(name, x, pinned(channels.table, np.array_equal))
    if arriving[H] or arriving[W]:
        window = int(size(arriving[H])), int(size(arriving[W]))
        x = applied(resizing.DepthToSpace(window), x, name=name)
    return remapped(name, x, (reordering(kept[i] + arriving[i], order(1, i)) for i in (H, W)))


def _positions(sizes: Sizes, own: Sequence[Any]) -> Array:
    """Along a broadcast axis with factors of these sizes. For each, `own` has None if the operand
    lacks it, or else its size there and the operand's place for each of the result's."""
    table = np.zeros(1, np.intp)
    for size, each in zip(sizes, own, strict=True):
        length, places = each or (1, np.zeros(size, np.intp))
        table = np.add.outer(table * length, np.arange(size) if places is None else places).ravel()
    return table


def _has(layout: Layout, factor: Factor) -> bool:
    return any(each[:2] == factor[:2] for own in layout for each in own)


def _from_first_own(factors: Sequence[Factor], own: Layout) -> Sequence[Factor]:
    return list(itertools.dropwhile(lambda factor: not _has(own, factor), factors))


def _broadcasting(factors: Sequence[Factor], own: Layout, repeats: bool) -> Places | None:
    """If the table `repeats`, it leaves out the outer factors that the operand lacks."""
    if all(_has(own, factor) for factor in factors):
        return None
    tabled = _from_first_own(factors, own) if repeats else factors
    sizes = tuple(factor.size for factor in tabled)
    check_tables(math.prod(sizes))
    held = tuple((factor.size, None) if _has(own, factor) else None for factor in tabled)
    return Places(derived(_positions, sizes, held), math.prod(sizes), size_of(factors))


def _repeats(factors: Sequence[Factor], own: Sequence[Factor]) -> int:
    """How often each position is given, if a few inner factors are all that is missing; or 0."""
    times = size_of(factors[len(own) :])
    is_start = [factor.rank for factor in own] == [factor.rank for factor in factors[: len(own)]]
    return times if is_start and type(times) is int and times <= _MOST_REPEATS else 0


def _select_parameters(table: Array) -> Parameters:
    return Parameters(places=table.astype(np.int32))


def spread(name: str, x: Value, own: Layout, layout: Layout, keep_pixel: bool = False) -> Value:
    """Broadcast, except along the batch. `own` has some of the layout's factors."""
    if channels := _broadcasting(along(layout, C), own, False):
        parameters = derived(_select_parameters, channels.table)
        x = applied(Select(x.shape[C], channels.made), x, parameters=parameters, name=name)
    if keep_pixel and not any(along(own, axis) for axis in SPATIAL):
        return x
    axes = SPATIAL if x.rank == 5 else image_axes(layout)[H:]
    times = tuple(_repeats(along(layout, axis), along(own, axis)) for axis in axes)
    if all(times):
        return x if max(times) == 1 else applied(resizing.Upsample(times), x, name=name)
    return remapped(name, x, (_broadcasting(along(layout, i), own, True) for i in axes), True)


def _constant_parameters(contents: Array | Patchwork, own: Layout, layout: Layout) -> Parameters:
    factors = [factor for each in own for factor in each]
    places: list[Any] = [None] * len(factors)
    if isinstance(contents, Patchwork):
        # Only rows and columns that differ from their neighbours are written out.
        keys = []
        for key, each in zip(contents.places, own, strict=True):
            key = key.reshape([factor.size for factor in each])
            for axis, factor in enumerate(each):
                if factor.axis != C:
                    key, places[factors.index(factor)] = runs(key, axis)
            keys.append(key)
        sizes = [size for key in keys for size in key.shape]
        contents = contents.core[np.ix_(*(key.ravel() for key in keys))]
    else:
        sizes = [factor.size for factor in factors]
    held = {factor[:2]: each for factor, *each in zip(factors, sizes, places, strict=True)}
    *sides, channels = (along(layout, axis) for axis in (*SPATIAL, C))
    pixels = [factor for side in sides for factor in side]
    order = [list(held).index(f[:2]) for f in (*pixels, *channels) if f[:2] in held]
    shape = [held.get(factor[:2], [1])[0] for factor in (*pixels, *channels)]
    weight = np.empty([*shape[: len(pixels)], *(f.size for f in channels)], FLOAT32)
    weight[...] = contents.reshape(sizes).transpose(order).reshape(shape)
    written = [math.prod(held.get(f[:2], [1])[0] for f in side) for side in sides]
    tables = (
        _positions(tuple(f.size for f in side), [held.get(f[:2]) for f in side])
        for side in (_from_first_own(each, own) for each in sides)
    )
    return _lookup_parameters(weight.reshape(*written, size_of(channels)), *tables)


def _written(parameters: Any, axis: int) -> int:
    return int(parameters.weight.shape[axis - H])


def constant_image(name: str, contents: Any, own: Layout, layout: Layout, batch: int) -> Value:
    """An array, a patchwork or a symbol of one, broadcast to a layout. `own` has no batch."""
    lengths = tuple(size_of(_from_first_own(along(layout, axis), own)) for axis in SPATIAL)
    shape = image_shape(layout)[C:]
    check_tables(*lengths, shape[0])
    parameters = derived(_constant_parameters, contents, own, layout)
    length = derived(_written, parameters, Z) if along(layout, Z) else 1
    op = lookup.Constant(Shape(*shape), lengths, derived(_written, parameters, W), length)
    return Value(Band(op, parameters), (), (batch, *shape), FLOAT32, name=name)
