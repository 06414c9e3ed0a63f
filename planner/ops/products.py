"""Products of two images, in groups of channels, and attention."""

from collections.abc import Sequence

from rowband.machine.records import record
from rowband.planner.geometry import AXES, Pair, Reach, Shape, Window, ceil_div
from rowband.planner.kernels.specs import (
    ATTENTION,
    CONCAT,
    ONLY_INTERLEAVED,
    Kernel,
    Operand,
    StepSpec,
)
from rowband.planner.ops.base import Lowering, OnPictures
from rowband.planner.ops.lookup import Constant
from rowband.planner.ops.pooling import add_total

_MIX = Kernel("mix", ONLY_INTERLEAVED, whole_pixels=True, multiplies=True, label="matrix product")
_GRAM = _MIX._replace(name="gram", label="product over pixels")

# A sum over the whole image adds cells of this size, and then totals them exactly.
_CELL = (8, 64)


@record
class Mix(OnPictures):
    """Each pixel of the first image, times the matrices of its window: one for each group.

    They are a pixel of the second image, [group][term][column]. That may have only one pixel.
    """

    groups: int
    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[1] * self.groups // inputs[0]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        pixels, matrices = sources
        channels = into.steps[pixels].shape.channels
        step = step._replace(kernel=_MIX, groups=self.groups, input_channels=channels)
        if into.steps[matrices].shape.is_pixel:
            return into.add(step, inputs=(Operand(pixels),), lookup=into.storable(matrices))
        rows, columns = (Reach(1, size) for size in self.window)
        inputs = Operand(pixels), Operand(matrices, (rows, columns))
        return into.add(step, inputs=inputs, windows=tuple(Window(stride=n) for n in self.window))


@record
class Gram(OnPictures):
    """For each window and group: the sum over its pixels of the outer product of two images."""

    groups: int
    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0] * inputs[1] // self.groups

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] // self.window[axis]

    def _add_cells(self, step: StepSpec, sources: Sequence[int], cell: Pair, into: Lowering) -> int:
        rows, columns = (Window(size, size) for size in cell)
        inputs = tuple(Operand(source, (rows.reach, columns.reach)) for source in sources)
        fields = {"groups": self.groups, "input_channels": self.groups, "windows": (rows, columns)}
        return into.add(step, kernel=_GRAM, inputs=inputs, **fields)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        if not step.shape.is_pixel or self.window[0] * self.window[1] <= _CELL[0] * _CELL[1]:
            return self._add_cells(step, sources, self.window, into)
        shape = Shape(step.shape.channels, *map(ceil_div, self.window, _CELL))
        cells = step._replace(name=f"{step.name} cells", shape=shape)
        return add_total(step, self._add_cells(cells, sources, _CELL, into), into)


@record
class Attend(OnPictures):
    """softmax(scale * queries . keys + addends) . values, for each head.

    Its inputs are those three, and then the addends: each has a channel for every key, or for every
    head and key. The `table` is one more, whose parameters are this operator's.
    """

    heads: int
    depth: int  # of a head's queries and keys
    width: int  # of its values
    scale: float
    windows: tuple[Pair, Pair] | None  # of the queries and of the keys; None for whole images
    table: Constant | None

    def channels(self, inputs: Sequence[int]) -> int:
        return self.heads * self.width

    def _stored_keys(
        self, step: StepSpec, pair: Sequence[int], into: Lowering
    ) -> tuple[int, tuple[int, int]]:
        """One image with the keys and the values, and the first channel of each."""
        (keys, first), (values, second) = map(into.unselected, pair)
        if keys == values:
            return into.storable(keys), (first, second)
        shape = into.steps[keys].shape._replace(channels=self.heads * (self.depth + self.width))
        fields = {"name": f"{step.name} keys", "shape": shape, "inputs": tuple(map(Operand, pair))}
        return into.add(step, kernel=CONCAT, **fields), (0, self.heads * self.depth)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        read, firsts = zip(*map(into.unselected, sources[:3]), strict=True)
        inputs, stored = [Operand(read[0])], -1
        queries, keys = self.windows or ((1, 1), into.steps[read[1]].shape.extents[:2])
        if self.windows:
            rows, columns = (Reach(keys[i], queries[i], 0, keys[i] - 1) for i in AXES)
            inputs += [Operand(source, (rows, columns)) for source in read[1:]]
        else:
            stored, later = self._stored_keys(step, sources[1:3], into)
            firsts = firsts[0], *later
        lengths, width = (self.table.lengths, self.table.width) if self.table else ((1, 1), 0)
        return into.add(
            step,
            kernel=ATTENTION,
            inputs=(*inputs, *map(Operand, sources[3:])),
            windows=tuple(Window(keys[i], queries[i], lengths[i], 0, width) for i in AXES),
            fill=self.scale,
            groups=self.heads,
            input_channels=2 * self.heads,
            depth=self.depth,
            first_channels=firsts,
            lookup=stored,
            weights_node=into.node if self.table else -1,
        )
