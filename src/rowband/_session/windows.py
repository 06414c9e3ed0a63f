"""Sliding windows in the graph. Their networks, and the pointwise operators on either side of
them, are models of their own, each of which runs at one size."""

import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rowband._graph.axes import C, Sizes
from rowband._graph.bodies import Body, Port
from rowband._graph.passes.folding import Builder
from rowband._graph.passes.partition import Partition
from rowband._graph.passes.pointwise import Pointwise
from rowband._graph.passes.windows import Ends, Windows
from rowband._graph.values import FLOAT32, Value
from rowband._session.blending import buffer_elements
from rowband._session.boxes import upright
from rowband._session.compiler import Compiler, Signature
from rowband._session.runner import Runner
from rowband._session.session import Session
from rowband._session.sized import Sized
from rowband._session.sliding import Sliding, Style
from rowband.machine.caching import LRU
from rowband.machine.errors import CapacityError, GeometryError, UnsupportedError
from rowband.machine.records import record
from rowband.planner.geometry import ceil_div
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.sizes import derived
from rowband.planner.wholes import WholePlan
from rowband.planner.window_plans import Blending, WindowsPlan, plan_windows
from rowband.planner.windows import Axis, result_extent

_MOST_PLANS = 16
_TAIL_COLUMNS = 256
_CHUNKS_SHARE = 8  # one part of the limit in so many is left for the chunks of sliced arrays


class _Fixed:
    """A model at one shape."""

    def __init__(self, session: Session, shape: Sizes) -> None:
        # In a context of its own, so that a graph that is being built has no say in it.
        at, signature = session.compiler.at, Signature((shape,), (FLOAT32,), False)
        found, slots = contextvars.Context().run(at, signature)
        if not isinstance(found, Partition):
            raise UnsupportedError("the shapes or branches of its net depend on the values")
        self.shape, self._session, self._sized = shape, session, Sized(found, slots)
        self.result_shapes = list(self._sized.shapes(found.outputs).values())
        self._plans = LRU[Hashable, Plan](_MOST_PLANS)

    def plan(self, under: Conditions, streams: bool = False) -> Plan:
        key = under, streams
        return self._plans.find(key) or self._plans.keep(
            key, self._sized.plan(under, streams, True, "thorough")
        )

    def runner(self, plan: Plan) -> Runner:
        return Runner(self._sized, plan, self._session.program, ())


class _PointwiseBody(Body):
    def __init__(self, run: Pointwise) -> None:
        self._run, self.inputs = run, [Port("input", [None] * 4)]
        self.output_names = [str(place) for place in range(len(run.results))]

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        return self._run.build(inputs[0], builder)


def _pointwise(run: Pointwise, rows: int, columns: int) -> _Fixed | None:
    shape = 1, run.channels[0], rows, columns
    return _Fixed(Session(Compiler(_PointwiseBody(run))), shape) if run.steps else None


def _alone(under: Conditions) -> Conditions:
    """For the head and the tail, whose small workspaces must not follow from the ceilings."""
    return Conditions(1, None, under.machine, under.costs, precision=under.precision)


class _Planned(NamedTuple):
    job: Blending
    plan: WindowsPlan
    sides: list[Plan | None]  # of the head and the tail


@record
class Slide(Windows):
    style: Style
    nets: Sequence[_Fixed]
    ends: Any = None
    sides: Sequence[_Fixed | None] = ()  # the head and the tail, if they compute

    @property
    def label(self) -> str:
        return "sliding windows"

    @property
    def _result_shape(self) -> Sizes:
        return self.nets[0].result_shapes[0]

    def _axes(self, sizes: Sizes) -> list[Axis]:
        patch, overlap, _, _, convention = self.style
        each = zip(sizes, patch, self._result_shape[2:], overlap, strict=True)
        return [Axis(*numbers, convention) for numbers in each]

    @property
    def _buffer_elements(self) -> int:
        return buffer_elements(self._axes(self.style.patch), self._result_shape[C])

    @property
    def _tail_rows(self) -> int:
        """It takes whatever the sums give at a time."""
        return ceil_div(self._buffer_elements // (self._result_shape[C] + 1), _TAIL_COLUMNS)

    def between(self, ends: Ends) -> Windows:
        rows, *others = self.style.patch
        head = _pointwise(ends.head, rows, math.prod(others))
        tail = _pointwise(ends.tail, self._tail_rows, _TAIL_COLUMNS)
        return dataclasses.replace(self, ends=ends, sides=(head, tail))

    def _fixed_bytes(self, sides: Sequence[Plan | None]) -> int:
        """All that is not a network's, a window's result or the sums."""
        ends: Ends = self.ends
        (_, channels, *span), pixels = self._result_shape, math.prod(self.style.patch)
        # A patch is read, perhaps as doubles, and held as floats: raw, prepared and flipped.
        patches = (3 * ends.head.channels[0] + 2 * self.nets[0].shape[C]) * pixels
        # Finished pixels are gathered, and then rounded for the arrays that take them.
        staged = (channels + 2 * max(ends.tail.channels)) * self._tail_rows * _TAIL_COLUMNS
        elements = patches + math.prod(span) + 2 * self._buffer_elements + staged
        return 4 * elements + sum(p.workspace_bytes + p.output_bytes for p in sides if p)

    def _plan_nets(self, under: Conditions, streams: bool) -> list[Plan]:
        plans, needs = [], []
        for net in self.nets:
            try:
                plans.append(net.plan(under, streams))
            except CapacityError as error:
                needs.append(error)
        if needs:
            raise max(needs, key=lambda error: error.smallest_limit_bytes or math.inf)
        return plans

    def _planned(self, shape: Sizes, under: Conditions, streamed: bool) -> _Planned:
        images, _, *sizes = upright(shape, self.ends.source_axes, len(self._result_shape))
        sides = [side.plan(_alone(under)) if side else None for side in self.sides]
        axes, flips = self._axes(tuple(sizes)), 1 << len(self.style.mirror)
        job = Blending(axes, images, self._result_shape[C], flips, self._fixed_bytes(sides))
        if streamed:
            less = under._replace(
                memory_limit=under.limit_bytes - under.limit_bytes // _CHUNKS_SHARE
            )
            try:
                return _Planned(job, plan_windows(job, self._plan_nets, less), sides)
            except CapacityError:
                pass
        return _Planned(job, plan_windows(job, self._plan_nets, under), sides)

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        job, own, (head, tail) = self._planned(shapes[0], under, plan.streamed)
        pixels = job.images * math.prod(axis.extent for axis in job.axes)
        seconds = head.predicted_seconds * job.images * own.windows if head else 0
        seconds += tail.predicted_seconds * pixels / self._tail_rows / _TAIL_COLUMNS if tail else 0
        runs = len(self.nets) * job.flips
        notes = [f"{own.windows:,} window{'s' * (own.windows > 1)}"]
        notes += [f"in {own.blocks:,} blocks"] * (own.blocks > 1) + [f"× {runs} runs"] * (runs > 1)
        stores_nothing = not own.file_bytes and own.blocks > 1
        return plan._replace(
            algorithm=" ".join(notes),
            workspace_bytes=own.workspace_bytes,
            predicted_seconds=own.predicted_seconds + seconds,
            threads=max(own.threads, *(each.threads for each in own.nets)),
            weight_bytes=sum(net.weight_bytes for net in own.nets),
            precision=under.precision,
            scratch_bytes=own.scratch_bytes,
            blended_bytes=4 * job.channels * pixels,
            lacked_disk=under.scratch is not None and stores_nothing,
        )

    def runner(self, plan: WholePlan, shape: Sizes, under: Conditions) -> Callable[..., None]:
        job, own, sides = self._planned(shape, under, plan.streamed)
        nets = [net.runner(each) for net, each in zip(self.nets, own.nets, strict=True)]
        head, tail = (
            a.runner(b) if a and b else None for a, b in zip(self.sides, sides, strict=True)
        )
        staged = 1, job.channels, self._tail_rows, _TAIL_COLUMNS
        return Sliding(self.style, self.ends, job, own, nets, head, tail, staged, under.scratch)


def _checked_result(shapes: Sequence[Sizes], patch: Sizes) -> Sizes:
    first = shapes[0]
    if any(shape != first for shape in shapes):
        raise GeometryError(f"its nets must agree in their results' shapes, but give {shapes}")
    if len(first) != 2 + len(patch) or first[0] != 1 or 0 in first:
        raise GeometryError(f"its net gives {first} for one patch of {patch}, which is no image")
    if any(max(pair) % min(pair) for pair in zip(first[2:], patch, strict=True)):
        raise GeometryError(
            f"its net makes {first[2:]} of a patch of {patch}; it must keep the size, or scale it "
            "by a whole factor"
        )
    return first


def _extent(size: int, patch: int, span: int) -> int:
    if span % patch == 0:
        return size * (span // patch)
    if (extent := derived(result_extent, size, patch, span)) < 1:
        raise GeometryError(f"its net shrinks a side of {size} to nothing")
    return extent


def slid(x: Value, sessions: Sequence[Session], style: Style, kept: LRU[int, Any]) -> Value:
    """`kept` has the networks by their input's channels, for all the graphs that use them."""
    patch = style.patch
    if x.rank != 2 + len(patch):
        axes = "NC" + "DHW"[-len(patch) :]
        raise GeometryError(f"its input has shape {x.shape}; for patch={patch} it must be {axes}")
    shape = 1, int(x.shape[C]), *patch
    try:
        nets = kept.find(shape[C]) or kept.keep(shape[C], [_Fixed(s, shape) for s in sessions])
    except GeometryError as error:
        raise type(error)(f"its net does not take a patch of {shape}: {error}") from None
    _, channels, *span = _checked_result([net.result_shapes[0] for net in nets], patch)
    extents = itertools.starmap(_extent, zip(x.shape[2:], patch, span, strict=True))
    return Value(Slide(style, nets), (x,), (x.shape[0], channels, *extents), FLOAT32)
