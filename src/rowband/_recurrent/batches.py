"""From an input's shape and its lengths to the sequences that it holds."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowband._calls.arguments import whole
from rowband._calls.arrays import as_array
from rowband.machine.errors import GeometryError
from rowband.planner.recurrent.geometry import Batch, Recurrence

# Each gives an array the three axes that the engine takes.
_ONE_STEP, _ONE_SAMPLE, _ONE_ROW = (..., None, slice(None)), (None,), (None, None)


class Form(NamedTuple):
    """How an array holds a batch."""

    shape: tuple[int, ...]
    batch: Batch
    batched: bool = True
    time_major: bool = False
    packed: bool = False

    @property
    def padded(self) -> bool:
        return self.batch.rows < math.prod(self.shape[:-1])

    @property
    def to_three_axes(self) -> tuple[Any, ...] | None:
        if len(self.shape) == 2:
            return _ONE_STEP if self.batched else _ONE_SAMPLE
        return _ONE_ROW if len(self.shape) == 1 else None

    def state_shape(self, net: Recurrence, size: int) -> tuple[int, ...]:
        samples = (self.batch.samples,) if self.batched else ()
        return (net.num_layers * net.directions, *samples, size)


class Ragged(NamedTuple):
    """`lengths` fall, and `order` has the user's number of each. None stands for the plain case."""

    lengths: NDArray[np.int64] | None = None
    order: NDArray[np.int64] | None = None


def _counts(label: str, values: Any, name: str) -> NDArray[Any]:
    counts = as_array(values, f"{label}: {name}")
    if counts.size and counts.dtype.kind not in "iu":
        raise TypeError(f"{label}: {name} must hold whole numbers, not {counts.dtype}")
    if counts.ndim > 1:
        raise GeometryError(f"{label}: {name} has shape {counts.shape}; it must be a list")
    return counts.reshape(-1)


def _check_range(label: str, counts: NDArray[Any], name: str, most: int, what: str) -> None:
    if (outside := np.flatnonzero((counts < 0) | (counts > most))).size:
        raise GeometryError(
            f"{label}: {name}[{outside[0]}]={counts[outside[0]]} must be from 0 to {most}, the "
            f"{what} of x"
        )


def _by_lengths(label: str, form: Form, given: Any) -> tuple[Form, Ragged]:
    steps, samples, _ = form.batch
    counts = _counts(label, given, "lengths")
    if len(counts) != samples:
        raise GeometryError(
            f"{label}: lengths has {len(counts)} entries, but x {form.shape} holds {samples} "
            f"sequences of {steps} steps"
        )
    _check_range(label, counts, "lengths", steps, "steps")
    lengths = counts.astype(np.int64)
    order = np.argsort(-lengths, kind="stable").astype(np.int64)
    batch = Batch(int(lengths.max(initial=0)), samples, int(lengths.sum()))
    return form._replace(batch=batch), Ragged(lengths[order], order)


def _by_batch_sizes(label: str, shape: tuple[int, ...], given: Any) -> tuple[Form, Ragged]:
    if len(shape) != 2:
        raise GeometryError(f"{label}: with batch_sizes, x must be (rows, features), not {shape}")
    counts = _counts(label, given, "batch_sizes")
    _check_range(label, counts, "batch_sizes", shape[0], "rows")
    sizes = counts.astype(np.int64)
    if (rises := np.flatnonzero(np.diff(sizes) > 0)).size:
        step = rises[0]
        raise GeometryError(
            f"{label}: batch_sizes must never rise, but go from {sizes[step]} to "
            f"{sizes[step + 1]} at step {step + 1}; sort the sequences, or give lengths"
        )
    if sizes.sum() != shape[0]:
        raise GeometryError(
            f"{label}: batch_sizes add up to {sizes.sum()}, but x has {shape[0]} rows"
        )
    samples = int(sizes.max(initial=0))
    lengths = np.searchsorted(-sizes, -np.arange(samples)).astype(np.int64)
    batch = Batch(int(np.count_nonzero(sizes)), samples, shape[0])
    return Form(shape, batch, packed=True), Ragged(lengths)


def _checked_shape(label: str, net: Recurrence, shape: Any, axes: str, rank: int) -> Any:
    """`rank` is that of a batch."""
    if isinstance(shape, str | bytes) or not hasattr(shape, "__len__"):
        raise TypeError(f"{label}: a shape must be a sequence of sizes, not {shape!r}")
    sizes = tuple(whole(size, f"{label}: a size in the shape", 0, math.inf) for size in shape)
    if len(sizes) not in (rank - 1, rank) or sizes[-1] != net.input_size:
        raise GeometryError(
            f"{label}: x has shape {sizes}, but must be ({axes}, {net.input_size}), with or "
            "without its batch axis"
        )
    return sizes


def sequence_form(
    label: str, net: Recurrence, shape: Any, batch_first: bool, lengths: Any, batch_sizes: Any
) -> tuple[Form, Ragged]:
    sizes = _checked_shape(label, net, shape, "batch, steps" if batch_first else "steps, batch", 3)
    if batch_sizes is not None:
        if lengths is not None:
            raise GeometryError(f"{label}: give lengths or batch_sizes, not both")
        return _by_batch_sizes(label, sizes, batch_sizes)
    if len(sizes) == 2:
        form = Form(sizes, Batch(sizes[0], 1, sizes[0]), batched=False)
    else:
        steps, samples = sizes[1::-1] if batch_first else sizes[:2]
        form = Form(sizes, Batch(steps, samples, steps * samples), time_major=not batch_first)
    return (form, Ragged()) if lengths is None else _by_lengths(label, form, lengths)


def step_form(label: str, net: Recurrence, shape: Any) -> Form:
    if net.bidirectional:
        raise GeometryError(
            f"{label}: step() cannot serve a bidirectional network, whose reverse half needs the "
            "whole sequence; call the layer on that"
        )
    sizes = _checked_shape(label, net, shape, "batch", 2)
    if len(sizes) == 1:
        return Form(sizes, Batch(1, 1, 1), batched=False)
    return Form(sizes, Batch(1, sizes[0], sizes[0]))
