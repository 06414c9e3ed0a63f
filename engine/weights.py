"""A node's numbers, and their forms for the kernels, each made once on first use."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rowband.engine import _memory
from rowband.engine.kernel_set import kernels
from rowband.planner.geometry import round_up
from rowband.planner.kernels.specs import BYTES, ELEMENTWISE, FLOATS, INTEGERS, ROUNDED
from rowband.planner.kernels.steps import Step

Floats: TypeAlias = NDArray[np.float32]

# Fewer channels are quicker to copy one by one than as a vector.
_SHORTEST_RUN = 4


class Held(NamedTuple):
    """An address, with the object that keeps it valid."""

    address: int
    owner: Any


class UserActivation(NamedTuple):
    """The parts of an activation that the planner does not see."""

    slopes: Floats | None = None
    function: Callable[[Floats], NDArray[Any]] | None = None
    c_function: Held | None = None


class Attachment(NamedTuple):
    """What one step points at."""

    weights: Held | None = None
    raw_weights: Held | None = None
    bias: Held | None = None
    slopes: Held | None = None
    function: object = None
    c_function: Held | None = None
    coherence: Held | None = None
    shifts: Held | None = None
    totals: Held | None = None
    offsets: Held | None = None


def _hold(array: NDArray[Any]) -> Held:
    return Held(_memory.address_of(array), array)


def with_last_vector(values: Any, channels: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Padded, so that a kernel may load a whole vector from any channel."""
    padded = np.zeros(round_up(channels, kernels.lanes) + kernels.lanes, dtype)
    padded[:channels] = values
    return padded


def _per_channel(values: Any, channels: int, dtype: Any = np.float32) -> Held:
    return _hold(with_last_vector(values, channels, dtype))


def within_bytes(filters: NDArray[Any]) -> tuple[NDArray[Any], Any, Any]:
    """For filters that each span at most 255: the same less offsets that make them fit int8, the
    totals of those, and the offsets unless all are 0. See kernels/shorts.pxd."""
    terms, count = tuple(range(1, filters.ndim)), len(filters)
    highs, lows = (np.asarray(each(terms), np.int32) for each in (filters.max, filters.min))
    offsets = np.maximum(highs - 127, 0) + np.minimum(lows + 128, 0)
    if offsets.any():
        filters = filters - np.expand_dims(offsets, terms).astype(filters.dtype)
    totals = filters.sum(terms, np.float32 if filters.dtype.kind == "f" else np.int32)
    padded = [with_last_vector(each, count, np.int32) for each in (totals, offsets)]
    return filters, padded[0], padded[1] if offsets.any() else None


def _repairs(step: Step) -> bool:
    """Whether its kernel also reads the weights as they came."""
    method = step.method
    return method.arithmetic == ROUNDED or bool(method.tile and method.arithmetic == FLOATS)


def _selection(places: NDArray[np.int32], starts: Sequence[int]) -> NDArray[np.int32]:
    """The tables of the select kernel."""
    inputs = np.searchsorted(starts, places, "right") - 1

    def ends(breaks: NDArray[np.bool_]) -> Any:
        """Of the stretch that each place is in, given where one differs from the next."""
        starts = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
        return starts[1:].repeat(np.diff(starts)), np.diff(starts).repeat(np.diff(starts))

    run_ends, lengths = ends((np.diff(places) != 1) | (np.diff(inputs) != 0))
    long, here = lengths >= _SHORTEST_RUN, np.arange(len(places))
    scattered_ends, _ = ends(long[1:] != long[:-1])
    runs = np.where(long, run_ends - here, here - scattered_ends)
    return np.array([inputs, places - np.take(starts, inputs), runs], np.int32)


class Parameters:
    """`weight` is OIHW, IOHW for a transposed convolution, or a scale per channel. A
    convolution's may be any view, or integers: it is copied only for as long as a kernel needs.

    `places` are the channels or positions that a step reads, with `weight` as what they hold.
    Channels are numbered through all the inputs, each of which has one of `starts`.
    An integer convolution's sums, with their bias, are multiplied by its `factors`, and then
    moved by its `shifts`.
    """

    def __init__(
        self,
        weight: NDArray[Any] | None = None,
        bias: NDArray[Any] | None = None,
        activation: UserActivation | None = None,
        places: NDArray[np.int32] | None = None,
        factors: Floats | float = 1.0,
        starts: Sequence[int] = (0,),
        shifts: Floats | None = None,
    ) -> None:
        self._weight, self.bias, self.places, self.factors = weight, bias, places, factors
        self.activation, self.starts, self.shifts = activation or UserActivation(), starts, shifts
        self._prepared: dict[Hashable, Attachment] = {}

    @property
    def weight(self) -> Any:
        return self._weight

    @property
    def nbytes(self) -> int:
        return sum([each.nbytes for each in (self._weight, self.places) if each is not None])

    def _filters(self, step: Step) -> Floats:
        """OIHW, and contiguous unless it is the transpose of a matrix that can be read as it is.
        One phase of a transposed convolution takes some of its taps."""
        weight: Any = self.weight
        spec, method = step.spec, step.method
        if spec.taps is not None:
            taps = weight[:, :, *np.ix_(*spec.taps)]
            inputs, sizes = spec.input_channels // spec.groups, taps.shape[2:]
            grouped = taps.reshape(spec.groups, inputs, taps.shape[1], *sizes)
            weight = grouped.swapaxes(1, 2).reshape(step.channels, inputs, *sizes)
        if weight.ndim == 5 and not method.tile and not spec.is_product:
            weight = weight.swapaxes(3, 4)  # as in `kernel_rows`
        in_place = spec.is_product and spec.groups == 1 and method.arithmetic != ROUNDED
        order: Any = "F" if in_place and weight.flags.f_contiguous else "C"
        return np.asarray(weight, np.float32, order)

    def _prepare(self, step: Step) -> Attachment:
        channels = step.channels
        if self.places is not None and not step.spec.kernel.tabled:
            return Attachment(_hold(_selection(self.places, self.starts)))
        if self.places is not None:
            return Attachment(
                _hold(self.places), bias=None if self.weight is None else _hold(self.weight)
            )
        if not step.method.is_convolution:
            return Attachment(_per_channel(self.weight, channels), bias=self._bias(channels))
        return self._reordered(self._filters(step), step)

    def _bias(self, channels: int, dtype: Any = np.float32) -> Held:
        return _per_channel(0 if self.bias is None else self.bias, channels, dtype)

    def _spare(self, floats: int) -> Held:
        return _hold(np.empty(floats, np.float32))

    def _reordered(self, filters: Floats, step: Step) -> Attachment:
        method, channels, exact = step.method, step.channels, dict[str, Any]()
        factors = bias = self._bias(channels)
        if method.arithmetic in (INTEGERS, BYTES):
            factors, bias = _per_channel(self.factors, channels), self._bias(channels, np.int32)
            exact["shifts"] = _per_channel(0 if self.shifts is None else self.shifts, channels)
        if method.arithmetic == BYTES:
            filters, totals, offsets = within_bytes(filters)
            exact |= {
                "totals": _hold(totals),
                "offsets": None if offsets is None else _hold(offsets),
            }
        raw, packed = _hold(filters), _memory.weights.take(method.weight_bytes)
        spare = self._spare(method.spare_floats)
        addresses = packed.address, spare.address, factors.address
        reordering = kernels.Reordering(
            not filters.flags.c_contiguous, *addresses, filters.shape, step
        )
        reordering(raw.address)
        held, coherence = Held(packed.address, packed), Held(reordering.address, reordering)
        return Attachment(held, raw if _repairs(step) else None, bias, coherence=coherence, **exact)

    def prepared(self, step: Step) -> Attachment:
        # Racing threads do the work twice and keep one result. A lock could be held at a fork.
        method = step.method
        if not method.is_convolution:
            return self._prepare(step)
        order = (
            method.tiles,
            method.taps,
            method.panel_channels,
            method.fold,
            method.arithmetic,
        )
        strides = step.rows.stride, step.columns.stride, step.lines.stride
        key = method.name, order, step.spec.taps, strides
        return self._prepared.get(key) or self._prepared.setdefault(key, self._prepare(step))


class Refillable(Parameters):
    """Of a lone 2-D convolution, which takes other numbers of the same shapes for each call."""

    def __init__(self, of: Parameters) -> None:
        super().__init__(of.weight, of.bias, of.activation)
        self._forms: list[tuple[Any, Any, Any]] = []
        self._spares: list[Held] = []
        self.kept_bytes = 0

    def _spare(self, floats: int) -> Held:
        self._spares.append(super()._spare(floats))
        return self._spares[-1]

    def _reordered(self, filters: Floats, step: Step) -> Attachment:
        own = filters.copy() if _repairs(step) else None
        made: Any = super()._reordered(filters if own is None else own, step)
        self._forms.append((made.coherence.owner, own, made.bias.owner[: step.channels]))
        self.kept_bytes += step.method.weight_bytes + (0 if own is None else own.nbytes)
        return made  # type: ignore[no-any-return]

    def refill(self, weight: Any, bias: Any) -> None:
        """For the programs that it is in, none of which may be running. It holds the arrays until
        `let_go`."""
        weight = np.ascontiguousarray(weight, np.float32)
        self._weight, self.bias = weight if weight.flags.aligned else weight.copy(), bias
        for reordering, own, padded_bias in self._forms:
            if own is not None:
                own[...] = self._weight
            reordering(_memory.address_of(self._weight))
            if bias is not None:
                padded_bias[...] = bias

    def let_go(self) -> None:
        self._weight = self.bias = None


def attach(step: Step, own: Parameters | None, activating: Parameters | None) -> Attachment:
    """From the parameters of the nodes that give it its weights and its activation."""
    channels = step.channels
    attachment = Attachment()
    if own is not None:
        attachment = own.prepared(step)
    elif step.spec.kernel is ELEMENTWISE and step.fill:
        attachment = Attachment(
            _per_channel(step.fill, channels), bias=_per_channel(-0.0, channels)
        )
    if step.spec.activation is None or activating is None:
        return attachment
    slopes, function, c_function = activating.activation
    held = None if slopes is None else _per_channel(slopes, channels)
    return attachment._replace(slopes=held, function=function, c_function=c_function)
