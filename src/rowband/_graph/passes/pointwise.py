"""Runs of operators that treat each pixel alone, and so can be built again for any pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rowband._graph import images
from rowband._graph.axes import C, padded
from rowband._graph.ops import elementwise, movement, reductions
from rowband._graph.passes.folding import Builder
from rowband._graph.values import Array, Op, Value, constant, known
from rowband.planner.ops import base, channels
from rowband.planner.ops import elementwise as band_elementwise
from rowband.planner.sizes import slots_in

ELEMENTWISE = (
    elementwise.Activate | elementwise.Binary | elementwise.Cast | elementwise.Mapped
    | elementwise.PRelu | elementwise.Where | movement.Copy
)  # fmt: skip
_ON_BANDS = (
    band_elementwise.Activate | band_elementwise.Affine | band_elementwise.Arithmetic
    | band_elementwise.Where | channels.Across | channels.Concat | channels.Select | base.Same
)  # fmt: skip


def _is_per_channel(value: Value, rank: int) -> bool:
    sizes = padded(value.shape, rank)
    return value.data is not None and all(n == 1 for i, n in enumerate(sizes) if i != C)


def is_pointwise(value: Value) -> bool:
    """Given that its inputs are constants, or images of one size with their channels second."""
    op: Any = value.op
    fixed = [x for x in value.inputs if x.is_fixed]
    if slots_in(op) or any(x.rank != value.rank for x in value.inputs if not x.is_fixed):
        return False
    if isinstance(op, ELEMENTWISE):
        return all(_is_per_channel(x, value.rank) for x in fixed)
    if isinstance(op, reductions.Reduce):
        return op.axes == (C,)
    if isinstance(op, reductions.Across | reductions.PlaceOfExtreme | movement.Concat):
        return op.axis == C and not fixed
    return isinstance(images.band_op(value), _ON_BANDS) and not fixed


class _Step(NamedTuple):
    op: Op
    inputs: list[int | Array]  # the places of earlier results, and constants
    channels: int
    dtype: Any
    name: str


class Pointwise:
    """From one NCHW image. Its results are known by their places, the input's being 0."""

    def __init__(self, channels: int) -> None:
        self.channels = [channels]
        self.steps: list[_Step] = []
        self.results: Sequence[int] = ()

    def add(self, value: Value, places: dict[Value, int], channels: int) -> int:
        """`places` has those of its inputs that are not constants."""
        inputs: list[int | Array] = [
            known(x).reshape(1, -1, 1, 1) if x.is_fixed else places[x] for x in value.inputs
        ]
        self.steps.append(_Step(value.op, inputs, channels, value.dtype, value.name))
        self.channels.append(channels)
        return len(self.steps)

    def build(self, x: Value, builder: Builder) -> list[Value]:
        x.shape = x.resized({C: self.channels[0]})
        made = [images.applied(base.Same(), x, name=x.name)]  # so that all stays on bands
        for op, sources, count, dtype, name in self.steps:
            given = tuple(made[i] if isinstance(i, int) else constant(i) for i in sources)
            made.append(Value(op, given, x.resized({C: count}), dtype))
            builder.settle(made[-1:], name)
        return [made[place] for place in self.results]
