"""Splitting a model of several parts by batch, for a mesh or for Dask arrays.

A graph need not treat its samples apart, and its constants may follow from the batch size. So its
parts for the whole batch are compared with those for a share. They must be the same but for one
axis of each value, which every part carries through unmixed. What is not known to is not split.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowband._dask import is_dask
from rowband._dask.batches import arriving_shares, lazy_by_batch
from rowband._dask.graphs import check_no_progress
from rowband._dask.tasks import Limits, task_threads
from rowband._network import Options
from rowband._onnx.axes import H, N, W
from rowband._onnx.parting import Part, Parts, reads_of, writes_of
from rowband._onnx.pipelines import Pipeline, same_array
from rowband._onnx.plan import PartsPlan
from rowband._onnx.specialising import Fork, Signature
from rowband._onnx.values import Value
from rowband._requests import Conditions, conditions, limit_bytes, make_request, thread_ceiling
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Reach
from rowband.planner.sharding import infer_forward
from rowband.planner.sharding.batches import Operand, shard_by_batch
from rowband.planner.sharding.mesh import box_shape, checked_mesh, even_split
from rowband.planner.sharding.pieces import splitting

_RULES = {
    "product": "matmul",
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "where", "activate"), "elementwise"),
}
# These cannot keep the batch's size on an axis that they work along.
_KEEP_THE_REST = (
    "transpose",
    "layout",
    "reduce",
    "concat",
    "pad",
    "cast",
    "copy",
    "expand",
    "item",
)


def _pointwise_steps(pipeline: Pipeline) -> list[Any] | None:
    """What fixes the bits of a pipeline that treats each pixel alone, as for a sequence's rows."""
    steps = splitting(pipeline.model._network.graph, make_request(pipeline.shapes)).network.steps
    reaches = {reach for step in steps for operand in step.inputs for reach in operand.reaches}
    if reaches != {Reach()} or len({step.shape.extents for step in steps}) > 1:
        return None
    return [(step.kernel, step.layout, step.method) for step in steps]


class _Comparison:
    def __init__(self, batch: int, share: int) -> None:
        self.sizes, self.axes = (batch, share), dict[Value, int | None]()

    def value(self, whole: Value, part: Value) -> bool:
        """Notes the axis of its batch, if it has one."""
        sizes = enumerate(zip(whole.shape, part.shape, strict=False))
        differing = {axis: pair for axis, pair in sizes if pair[0] != pair[1]}
        axis = self.axes[whole] = min(differing, default=None)
        if whole.op == part.op == "recurrent":
            return True
        if (whole.op, whole.rank) != (part.op, part.rank):
            return False
        if list(differing.values()) not in ([], [self.sizes]):
            return False
        if whole.data is None or part.data is None:
            return whole.data is part.data
        if axis is None:
            return same_array(whole.data, part.data)
        first = whole.data.take([0], axis)
        return bool((whole.data == first).all() and (part.data == first).all())

    def _pipeline(self, whole: Pipeline, part: Pipeline) -> bool:
        ours, theirs = whole.model._network, part.model._network
        doors = zip([*whole.entries, *whole.exits], [*part.entries, *part.exits], strict=True)
        carrying = set()
        for (value, axes), (_, others) in doors:
            axis = self.axes[value]
            carrying.add(None if axis is None else axes[axis])
            pairs = enumerate(zip(axes, others, strict=True))
            if any(a != b for at, (a, b) in pairs if at != axis):
                return False
        if carrying not in ({None}, {N}):
            steps = [_pointwise_steps(each) for each in (whole, part)]
            if carrying not in ({H}, {W}) or None in steps or steps[0] != steps[1]:
                return False
        return ours.graph == theirs.graph and all(
            same_array(getattr(a, name), getattr(b, name))
            for a, b in zip(ours.parameters, theirs.parameters, strict=True)
            for name in ("weight", "bias", "places")
        )

    def _primitive(self, whole: Value, part: Value) -> bool:
        axis, sources = self.axes[whole], [self.axes[each] for each in whole.inputs]
        operands = [Operand(each.shape, self.axes[each]) for each in whole.inputs]
        if whole.op == "recurrent":
            return sources[0] == 1
        if whole.op == "slice" and axis is not None:
            rest = ([*each.details[:axis], *each.details[axis + 1 :]] for each in (whole, part))
            every = sources == [axis] and whole.details[axis] == range(self.sizes[0])
            return every and next(rest) == next(rest)
        if axis is None or repr(whole.details) != repr(part.details):
            return False
        if whole.op in _RULES:
            shapes, mappings = [each.shape for each in operands], [e.mapping(0) for e in operands]
            found = infer_forward(_RULES[whole.op], 2, shapes, mappings)
            return found[:3] == (mappings, Operand(whole.shape, axis).mapping(0), [])
        if whole.op == "reshape":
            before = math.prod(operands[0].shape[: sources[0]])
            return sources[0] is not None and before == math.prod(whole.shape[:axis])
        if whole.op == "across":
            return bool(whole.details[1] != axis)
        return whole.op in _KEEP_THE_REST

    def part(self, whole: Part, part: Part) -> bool:
        ours, theirs = ([*reads_of(each), *writes_of(each)] for each in (whole, part))
        if len(ours) != len(theirs) or not all(map(self.value, ours, theirs)):
            return False
        if isinstance(whole, Pipeline):
            return isinstance(part, Pipeline) and self._pipeline(whole, part)
        return isinstance(part, Value) and self._primitive(whole, part)


class _Split(NamedTuple):
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    shares: tuple[int, ...]
    parts: dict[int, Parts]  # by the size of a share


class Batching:
    def __init__(self, model: Any, whole: Parts, signature: Signature) -> None:
        self.model, self.whole, self.signature = model, whole, signature

    def _split(self, shares: tuple[int, ...], found: dict[int, Parts], axes: Any) -> _Split:
        inputs, outputs = (
            {name: Operand(value.shape, axes.get(value)) for name, value in side.items()}
            for side in (self.whole.inputs, self.whole.outputs)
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
                parts = found[size] = self.model._specialise(self.signature._replace(shapes=shapes))
            except GeometryError:
                return None
            comparison = _Comparison(batch, size)
            if isinstance(parts, Fork) or len(parts.parts) != len(self.whole.parts):
                return None
            if not all(map(comparison.part, self.whole.parts, parts.parts)):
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

    def plan(self, mesh: Any, under: Conditions, streamed: bool) -> PartsPlan:
        first, workers = self.signature.shapes[0], max(checked_mesh(mesh))
        split = self.choose(lambda axis: _even_shares(math.prod(first[axis : axis + 1]), workers))
        plans = {
            size: PartsPlan(each, under, streamed, False) for size, each in split.parts.items()
        }
        note = "splits by batch only: the model pools globally, recurs or reshapes its images"
        if len(split.shares) == 1:
            note += "; this batch is one sample, or its samples are not known to be independent"
        sharding, largest = shard_by_batch(
            mesh, *split[:2], lambda span: plans[span[1] - span[0]], note, len(split.shares)
        )
        plan = copy.copy(largest)
        vars(plan).update(_parts=self.whole, sharding=sharding)
        return plan

    def lazy(self, arrays: Sequence[Any], options: Options) -> list[Any]:
        check_no_progress(options)
        if options.plan is not None:
            raise GeometryError("for this model, plan= cannot go with a Dask array; leave it out")
        first = next(filter(is_dask, arrays))
        split = self.choose(
            lambda axis: arriving_shares(first, axis if axis < first.ndim else None)
        )
        for parts in split.parts.values():
            PartsPlan(parts, conditions(1, options.memory_limit), False, False)  # checks the limit
        limits = Limits(
            thread_ceiling(options.threads), limit_bytes(options.memory_limit), len(split.shares)
        )
        run = functools.partial(_run, limits, self.signature.channels_last)
        inputs = list(zip(arrays, split.inputs.values(), strict=True))
        outputs = [(split.outputs[name], y.dtype) for name, y in self.whole.outputs.items()]
        return lazy_by_batch(self.model, self.model, lambda _: run, split.shares, inputs, outputs)


def _even_shares(batch: int, most: int) -> tuple[int, ...]:
    return box_shape(even_split(batch, min(batch, most)))


def _run(limits: Limits, channels_last: bool, model: Any, *arrays: Any) -> Any:
    options = Options(task_threads(limits), limits.memory_limit, channels_last=channels_last)
    return model._results(dict(zip(model._input_names, arrays, strict=True)), options)
