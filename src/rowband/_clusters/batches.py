"""Splitting a model of several parts by batch, for a mesh or for Dask arrays.

A graph need not treat its samples apart, and its constants may follow from the batch size. So its
parts for the whole batch are compared with those for a share. They must be the same but for one
axis of each value, which every part carries through unmixed. What is not known to is not split.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowband._calls.arrays import is_dask
from rowband._calls.requests import conditions
from rowband._dask.batches import arriving_shares, lazy_by_batch
from rowband._dask.tasks import Limits
from rowband._graph.axes import H, N, W
from rowband._graph.ops import elementwise, movement, products, recurrence, reductions
from rowband._graph.passes.partition import Part, Partition, Whole
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import Value
from rowband._graph.weights import same_array
from rowband._session.compiler import Signature
from rowband._session.session import Session
from rowband._session.sized import Sized
from rowband.machine.errors import GeometryError
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.sharding import infer_forward
from rowband.planner.sharding.batches import Operand, shard_by_batch
from rowband.planner.sharding.mesh import box_shape, checked_mesh, even_split
from rowband.planner.sizes import resolved

_ELEMENTWISE = elementwise.Binary | elementwise.Activate | elementwise.Where
# These cannot keep the batch's size on an axis that they work along.
_KEEP_THE_REST = (
    movement.Transpose | movement.Concat | movement.Pad | movement.Copy | movement.Item
    | reductions.Reduce | elementwise.Cast
)  # fmt: skip


def _pointwise_methods(pipeline: Pipeline, sized: Sized, precision: str) -> list[Any] | None:
    """What fixes the bits of a pipeline that treats each pixel alone, as for a sequence's rows."""
    steps = pipeline.graph.network(sized.slots, 1, conditions(precision=precision)).steps
    links = [link for step in steps for link in step.rows.links + step.columns.links]
    if any((link.num, link.den, link.low, link.high) != (1, 1, 0, 0) for link in links):
        return None
    if len({step.shape.extents for step in steps}) > 1:
        return None
    methods = (step.method for step in steps if not step.spec.is_product)
    return [(m.name, m.tile, m.fold, m.arithmetic) for m in methods]


class _Comparison:
    """Of the whole batch and a share. Each pair has the one and then the other."""

    def __init__(self, whole: Sized, share: Sized, sizes: tuple[int, int], precision: str) -> None:
        self.precision = precision
        self.sides, self.sizes, self.axes = (whole, share), sizes, dict[Value, int | None]()

    def _resolved(self, pair: Sequence[Any]) -> list[Any]:
        return [resolved(each, side.slots) for each, side in zip(pair, self.sides, strict=True)]

    def value(self, *pair: Value) -> bool:
        """Notes the axis of its batch, if it has one."""
        whole, share = pair
        sizes = enumerate(zip(*self._resolved([whole.shape, share.shape]), strict=False))
        differing = {axis: both for axis, both in sizes if both[0] != both[1]}
        axis = self.axes[whole] = min(differing, default=None)
        if (whole.op.label, whole.rank) != (share.op.label, share.rank):
            return False
        if isinstance(whole.op, recurrence.Recurrence):
            return True
        if list(differing.values()) not in ([], [self.sizes]):
            return False
        partitions = (side.partition for side in self.sides)
        ours, theirs = self._resolved(
            [p.constants[p.place[x]] for p, x in zip(partitions, pair, strict=True)]
        )
        if axis is None or ours is None:
            return same_array(ours, theirs)
        first = ours.take([0], axis)
        return bool((ours == first).all() and (theirs == first).all())

    def _pipeline(self, *pair: Pipeline) -> bool:
        carrying = set()
        views = ([*each.entries, *each.exits] for each in pair)
        for (value, axes), (_, others) in zip(*views, strict=True):
            axis = self.axes[value]
            carrying.add(None if axis is None else axes[axis])
            if any(
                a != b for at, (a, b) in enumerate(zip(axes, others, strict=True)) if at != axis
            ):
                return False
        if carrying not in ({None}, {N}):
            ours, theirs = map(_pointwise_methods, pair, self.sides, [self.precision] * 2)
            if carrying not in ({H}, {W}) or ours is None or ours != theirs:
                return False
        nodes = self._resolved([[node[1:3] for node in each.graph.nodes] for each in pair])
        parameters = self._resolved([each.parameters for each in pair])
        return nodes[0] == nodes[1] and all(
            same_array(getattr(a, name), getattr(b, name))
            for a, b in zip(*parameters, strict=True)
            for name in ("weight", "bias", "places")
        )

    def _operator(self, whole: Whole, share: Whole) -> bool:
        (op, other), slots = self._resolved([whole.op, share.op]), self.sides[0].slots
        made, *operands = (
            Operand(resolved(x.shape, slots), self.axes[x]) for x in (whole.value, *whole.reads)
        )
        axis = made.axis
        if isinstance(op, recurrence.Recurrence):
            return operands[0].axis == 1
        if axis is None:
            return False
        if isinstance(op, movement.Slice):
            rest = [[*each.spans[:axis], *each.spans[axis + 1 :]] for each in (op, other)]
            every = operands[0].axis == axis and op.spans[axis] == (0, self.sizes[0], 1)
            return every and rest[0] == rest[1]
        if isinstance(op, movement.Reshape):
            shape, source = operands[0]
            return source is not None and math.prod(shape[:source]) == math.prod(made.shape[:axis])
        if isinstance(op, movement.Expand) or repr(op) != repr(other):
            return isinstance(op, movement.Expand)
        if isinstance(op, products.Product | _ELEMENTWISE):
            rule = "matmul" if isinstance(op, products.Product) else "elementwise"
            shapes, mappings = [each.shape for each in operands], [e.mapping(0) for e in operands]
            return infer_forward(rule, 2, shapes, mappings)[:3] == (mappings, made.mapping(0), [])
        return (
            op.axis != axis if isinstance(op, reductions.Across) else isinstance(op, _KEEP_THE_REST)
        )

    def part(self, whole: Part, share: Part) -> bool:
        ours, theirs = ([*each.reads, *each.writes] for each in (whole, share))
        if len(ours) != len(theirs) or not all(map(self.value, ours, theirs)):
            return False
        if isinstance(whole, Pipeline):
            return isinstance(share, Pipeline) and self._pipeline(whole, share)
        return isinstance(share, Whole) and self._operator(whole, share)


class _Split(NamedTuple):
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    shares: tuple[int, ...]
    sized: dict[int, Sized]  # by the size of a share


class Batching:
    def __init__(
        self, session: Session, whole: Sized, signature: Signature, precision: str
    ) -> None:
        self.precision = precision
        self.session, self.whole, self.signature = session, whole, signature

    def _split(self, shares: tuple[int, ...], found: dict[int, Sized], axes: Any) -> _Split:
        inputs, outputs = (
            {
                name: Operand(shape, axes.get(side[name]))
                for name, shape in self.whole.shapes(side).items()
            }
            for side in (self.whole.partition.inputs, self.whole.partition.outputs)
        )
        return _Split(inputs, outputs, shares, found)

    def _along(self, axis: int, shares: tuple[int, ...]) -> _Split | None:
        batch, found = sum(shares), {}
        given = [
            Operand(shape, axis if shape[axis : axis + 1] == (batch,) else None)
            for shape in self.signature.shapes
        ]
        for size in set(shares):
            shapes = tuple(box_shape(each.box((0, size))) for each in given)
            try:
                share, slots = self.session.compiler.at(self.signature._replace(shapes=shapes))
            except GeometryError:
                return None
            parts = self.whole.partition.parts
            if not isinstance(share, Partition) or len(share.parts) != len(parts):
                return None
            found[size] = Sized(share, slots)
            comparison = _Comparison(self.whole, found[size], (batch, size), self.precision)
            if not all(map(comparison.part, parts, share.parts)):
                return None
        split = self._split(shares, found, comparison.axes)
        return None if None in (each.axis for each in split.outputs.values()) else split

    def choose(self, shares_along: Callable[[int], tuple[int, ...]]) -> _Split:
        """A batch is the first axis or, for sequences, the second. An axis of size 1 may be
        simplified away, so where single samples do not compare, pairs are tried."""
        for axis in (0, 1):
            wanted = shares_along(axis)
            pairs = _even_shares(sum(wanted), min(len(wanted), sum(wanted) // 2))
            for shares in (wanted, pairs) if 1 in wanted else (wanted,):
                if len(shares) > 1 and (split := self._along(axis, shares)):
                    return split
        return self._split((1,), {1: self.whole}, {})

    def plan(self, mesh: Any, under: Conditions, streamed: bool) -> Plan:
        first, workers = self.signature.shapes[0], max(checked_mesh(mesh))
        split = self.choose(lambda axis: _even_shares(math.prod(first[axis : axis + 1]), workers))
        plans = {
            size: each.plan(under, streamed, False, "explained")
            for size, each in split.sized.items()
        }
        note = "splits by batch only: the model has operators on whole arrays"
        if len(split.shares) == 1:
            note += "; this batch is one sample, or its samples are not known to be independent"
        sharding, largest = shard_by_batch(
            mesh, *split[:2], lambda span: plans[span[1] - span[0]], note, len(split.shares)
        )
        plan = self.whole.plan_of(largest._parts, largest._held_bytes, under)
        return dataclasses.replace(plan, sharding=sharding)

    def lazy(
        self,
        model: Any,
        arrays: Sequence[Any],
        threads: int | None,
        limit: int | None,
        scratch: str | None,
    ) -> list[Any]:
        first = next(filter(is_dask, arrays))
        split = self.choose(
            lambda axis: arriving_shares(first, axis if axis < first.ndim else None)
        )
        for sized in split.sized.values():
            under = conditions(1, limit, scratch=scratch, precision=self.precision)
            sized.plan(under.on_any_disk(), False, False, "quick", [])  # checks the limit
        limits = Limits(threads, limit, len(split.shares), scratch, self.precision)
        run = functools.partial(
            _run, self.session.input_names, limits, self.signature.channels_last
        )
        inputs = list(zip(arrays, split.inputs.values(), strict=True))
        outputs = [
            (split.outputs[name], y.dtype) for name, y in self.whole.partition.outputs.items()
        ]
        return lazy_by_batch(model, self.session, lambda _: run, split.shares, inputs, outputs)


def _even_shares(batch: int, most: int) -> tuple[int, ...]:
    return box_shape(even_split(batch, min(batch, most)))


def _run(
    names: Sequence[str], limits: Limits, channels_last: bool, model: Any, *arrays: Any
) -> Any:
    options = limits.options()._replace(channels_last=channels_last)
    return model._session.call(dict(zip(names, arrays, strict=True)), options)
