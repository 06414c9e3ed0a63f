"""Pools over windows, and over the whole image."""

import operator
from collections.abc import Mapping, Sequence

from rowband.machine.records import record
from rowband.planner.geometry import Shape, Window, ceil_div
from rowband.planner.kernels.specs import CONCAT, ONLY_INTERLEAVED, TOTAL, Kernel, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering, check_fit
from rowband.planner.sizes import derived, least

_MAX = Kernel("max_pool", ONLY_INTERLEAVED, 0, reads_window=True, per_channel=True)
_MEAN = Kernel("avg_pool", ONLY_INTERLEAVED, 2, reads_window=True, per_channel=True)
_MOMENTS = Kernel("moments", ONLY_INTERLEAVED, 0, reads_window=True, whole_pixels=True)
_MOMENT_TERMS = Kernel("moment_terms", ONLY_INTERLEAVED, 2, whole_pixels=True)

# A global mean adds cells of this size, anchored to the image, and then totals them exactly.
# A global maximum stores the maxima of its cells, and then reads them whole. Both are by the number
# of axes. A mean's cell has 8 runs of neighbouring pixels, as in engine/kernels/sampling.pxd.
_MEAN_CELLS = {2: (8, 32), 3: (2, 4, 32)}
_MAX_CELLS = {2: (16, 64), 3: (4, 8, 32)}
# An image of few pixels is a single cell.
_SINGLE_CELL_PIXELS = 1024


@record
class Pool(BandOp):
    mode: str  # "max", "sum", "mean_with_padding" or "mean_of_pixels"
    windows: tuple[Window, ...]
    same: bool = False
    ceil_mode: bool = False

    @property
    def spatial_axes(self) -> int:
        return len(self.windows)

    def _window(self, axis: int, extent: int) -> Window:
        return self.windows[axis].padded_to_same(extent) if self.same else self.windows[axis]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        window = self._window(axis, inputs[0])
        if not self.ceil_mode or self.same:
            check_fit(window, axis, inputs[0])
            return window.outputs(inputs[0])
        extended = window._replace(after=window.after + window.stride - 1)
        check_fit(extended, axis, inputs[0])
        # No window may start past the image.
        starts = ceil_div(inputs[0] + window.before, window.stride)
        return least(extended.outputs(inputs[0]), starts)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        given = into.steps[sources[0]].shape.extents
        windows = [self._window(axis, given[axis]) for axis in range(len(self.windows))]
        kernel, mode = (_MAX, "") if self.mode == "max" else (_MEAN, self.mode)
        return into.add_windowed(step, sources[0], windows, kernel=kernel, mode=mode)


def _add_cells(
    step: StepSpec, source: int, cells: Mapping[int, Sequence[int]], into: Lowering
) -> int:
    given = into.steps[source].shape
    cell = cells[2 if given.length == 1 else 3]
    shape = Shape(step.shape.channels, *map(ceil_div, given.extents, cell))
    windows = [Window(size, size) for size in cell]
    return into.add_windowed(step, source, windows, name=f"{step.name} cells", shape=shape)


def _add_whole(step: StepSpec, source: int, into: Lowering) -> int:
    windows = [Window(size, size) for size in into.steps[source].shape.extents]
    return into.add_windowed(step, source, windows)


def add_total(step: StepSpec, source: int, into: Lowering, factor: float = 0.0) -> int:
    """The exact sum of an image's pixels, times any factor. It is slow, and so is given cells."""
    total = into.add(StepSpec(TOTAL, f"{step.name} total", step.shape, (Operand(source),)))
    return into.add(step, inputs=(Operand(total),), fill=factor)


def add_extreme(step: StepSpec, last: Kernel, source: int, into: Lowering) -> int:
    """Over a whole image by the `last` kernel: if it is large, over the step's result on cells."""
    if into.steps[source].shape.pixels > _SINGLE_CELL_PIXELS:
        source = _add_cells(step, source, _MAX_CELLS, into)
        step = step._replace(
            starts_stage=True, input_channels=step.input_channels and step.shape.channels
        )
    return _add_whole(step._replace(kernel=last), source, into)


@record
class GlobalPool(BandOp):
    mode: str  # "mean", "sum" or "max"

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return 1

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        (source,) = sources
        pixels = into.steps[source].shape.pixels
        large = pixels > _SINGLE_CELL_PIXELS
        if self.mode == "max":
            return add_extreme(step._replace(kernel=_MAX), _MAX, source, into)
        is_sum = self.mode == "sum"
        if not large:
            mode = "sum" if is_sum else "mean_of_pixels"
            return _add_whole(step._replace(kernel=_MEAN, mode=mode), source, into)
        cells = _add_cells(step._replace(kernel=_MEAN, mode="sum"), source, _MEAN_CELLS, into)
        return add_total(step, cells, into, 0.0 if is_sum else derived(operator.truediv, 1, pixels))


@record
class Moments(BandOp):
    """The mean of every channel and then the variance of every one, in one pass over the image.

    That pass leaves the mean and the variance of each cell. The image's variance is then the cells'
    own, plus that of their means, so no sum of squares has to cancel.
    """

    def channels(self, inputs: Sequence[int]) -> int:
        return 2 * inputs[0]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return 1

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        channels = into.steps[sources[0]].shape.channels
        cells = step._replace(kernel=_MOMENTS, shape=Shape(2 * channels + 1, 1, 1))
        source = _add_cells(cells, sources[0], _MEAN_CELLS, into)
        shape = into.steps[source].shape._replace(channels=channels)
        terms = StepSpec(_MOMENT_TERMS, f"{step.name} terms", shape, (Operand(source),))
        pixel = step._replace(shape=Shape(channels, 1, 1))
        mean = add_total(pixel, into.add(terms), into)
        variance = add_total(pixel, into.add(terms, lookup=mean), into)
        return into.add(step, kernel=CONCAT, inputs=(Operand(mean), Operand(variance)))
