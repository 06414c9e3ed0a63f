"""Images: float32 NCHW or NCDHW values that band operators make, and their arithmetic."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rowband._graph.axes import NCHWZ, Axes, C, H, N, Sizes, W
from rowband._graph.layouts import along, layout_of, upright
from rowband._graph.values import FLOAT32, Array, Bands, OffBandsError, Op, Placed, Value
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Shape, Window
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops.base import BandOp
from rowband.planner.ops.convolution import Conv, Filter
from rowband.planner.ops.elementwise import Activate, Affine
from rowband.planner.ops.pooling import Pool
from rowband.planner.sizes import always_equal

NO_PARAMETERS = Parameters()
_LAID_DOWN = N, C, W, None


@record
class Band(Op):
    """A band operator in the graph. Its `parameters` may be a symbol, as tables for a size are."""

    op: BandOp
    parameters: Parameters = NO_PARAMETERS
    in_numpy = False

    def _is_on_column(self, value: Value) -> bool:
        """Whether it is a window down an image of one column, as TensorFlow spells a signal's."""
        op, x = self.op, value.inputs[0]
        if not isinstance(op, Conv | Pool) or len(op.windows) != 2 or value.inputs[1:]:
            return False
        has_weight = (
            isinstance(op, Conv) and not op.activation and self.parameters.weight is not None
        )
        is_column = always_equal(x.shape[W], 1) and not always_equal(x.shape[H], 1)
        return is_column and op.windows[1] == Window() and (has_weight or isinstance(op, Pool))

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        if self._is_on_column(value):
            return [(value.inputs[0], _LAID_DOWN)]
        return [(each, NCHWZ[: each.rank]) for each in value.inputs]

    def _laid_down(self) -> "Band":
        """The same along a row, which is what the kernels' vectors and tiles are for."""
        op: Any = self.op
        own = turned = self.parameters
        if isinstance(op, Conv):
            turned = Parameters(own.weight.swapaxes(2, 3), own.bias)
        return Band(replace(op, windows=op.windows[::-1]), turned)

    def on_bands(self, value: Value, bands: Bands) -> Placed:
        x, op = value.inputs[0], self
        if isinstance(self.op, Filter) and value in bands.strict:
            op = Band(self.op.as_written(), self.parameters)
        elif isinstance(self.op, Filter) and x in bands.data:
            op = Band(replace(self.op, may_round=False), self.parameters)
        if self._is_on_column(value) and not (
            x in bands.placed and along(bands.placed[x].layout, H)
        ):
            row, layout = (layout_of(_LAID_DOWN, each.shape) for each in (x, value))
            shape = *value.shape[:H], 1, value.shape[H]
            image = Value(op._laid_down(), (bands.image(x, row),), shape, FLOAT32)
            image.name = value.name
            return Placed(image, layout)
        inputs = bands.on_one_level([bands.upright(each) for each in value.inputs])
        image = Value(op, tuple(inputs), value.shape, FLOAT32, name=value.name)
        return Placed(image, upright(value.shape))


def band_op(value: Value) -> Any:
    return value.op.op if isinstance(value.op, Band) else None


def extents(image: Value, axes: int = 3) -> Sizes:
    """A picture is also a volume whose lines are one pixel long."""
    return (*image.shape[H:], 1)[:axes]


def applied(op: BandOp, *inputs: Value, parameters: Any = NO_PARAMETERS, name: str = "") -> Value:
    for each in inputs:
        if each.rank not in (4, 5) or each.shape[N] != inputs[0].shape[N]:
            raise GeometryError(f"its input has shape {each.shape}; it must be NCHW, of one batch")
        if op.spatial_axes == 2 and extents(each)[2] != 1:
            raise OffBandsError(f"its input has shape {each.shape}; it takes pictures, not volumes")
    axes = op.spatial_axes or max([each.rank for each in inputs]) - H
    op = op.over(axes)
    shape = op.shape([Shape(*each.shape[C:]) for each in inputs], axes)[: 1 + axes]
    return Value(Band(op, parameters), inputs, (inputs[0].shape[N], *shape), FLOAT32, name=name)


def activated(name: str, x: Value, kind: str, **scalars: Any) -> Value:
    return applied(Activate(Activation(kind, kind, **scalars)), x, name=name)


def affine_op(scale: Array, shift: Array) -> Affine:
    length = max(scale.size, shift.size)
    return Affine(length if length > 1 else None)


def scaled(name: str, x: Value, scale: Array | float, shift: Array | float, merge: bool) -> Value:
    """With `merge`, it takes the place of a scale just before it. A shift stays where it is, since
    it may take off a mean that is far larger than what is left."""
    pair = [np.atleast_1d(each).astype(np.float64) for each in (scale, shift)]
    if merge and isinstance(x.op, Band) and isinstance(x.op.op, Affine):
        earlier: Any = x.op.parameters
        both = pair[0] * earlier.weight
        if not earlier.bias.any() and ((abs(both) > 1e-30) & (abs(both) < 1e30)).all():
            x, pair[0] = x.inputs[0], both
    weight, bias = (each.astype(FLOAT32) for each in pair)
    if (weight == 1).all() and not bias.any():
        return x
    op = affine_op(weight, bias)
    if op.length is None:
        op = Affine(None, (float(weight.flat[0]), float(bias.flat[0])))
    return applied(op, x, parameters=Parameters(weight, bias), name=name)
