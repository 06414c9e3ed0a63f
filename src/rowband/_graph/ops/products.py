"""Matrix products. One with a constant matrix is a convolution of single pixels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import broadcast, cast
from rowband._graph.ops.movement import squeeze, unsqueeze
from rowband._graph.ops.reductions import OnChannels
from rowband._graph.values import FLOAT32, Array, Value, computed_by, known
from rowband._products import matmul, numpy_matmul
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.ops.convolution import Conv
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan

if TYPE_CHECKING:
    from rowband._graph.passes.banding import Banding


class Product(OnChannels):
    is_quiet, in_numpy = True, False

    def scratch_bytes(self, value: Value) -> int:
        return value.inputs[0].size_bytes + 2 * value.inputs[1].size_bytes

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        vectors = math.prod(plan.shape[:-1]) * ceil_div(plan.shape[-1], under.machine.vectors.lanes)
        seconds = plan.predicted_seconds + vectors * shapes[0][-1] * under.costs.fma
        return plan._replace(algorithm="matrix product kernel", predicted_seconds=seconds)

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        return functools.partial(matmul, threads=threads)

    def channel_axis(self, value: Value) -> int | None:
        matrix = value.inputs[1]
        return value.rank - 1 if matrix.rank == 2 and matrix.is_fixed else None

    def image(self, value: Value, x: Value, bands: "Banding") -> Value:
        matrix = known(value.inputs[1])
        depth, columns = matrix.shape
        weight = bands.store.made_from(
            [matrix], "transposed", lambda: np.ascontiguousarray(matrix.T)[:, :, None, None]
        )
        op = Conv(depth, columns, 1, (Window(), Window()))
        return images.applied(op, x, parameters=Parameters(weight), name=value.name)


def _in_numpy(a: Array, b: Array) -> Any:
    """The order of NumPy's sums follows the layout."""
    return numpy_matmul(np.asarray(a, order="C"), np.asarray(b, order="C"))


def product(a: Value, b: Value) -> Value:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise GeometryError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if b.rank == 1:
        return squeeze(product(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(product(unsqueeze(a, [0]), b), [-2])
    shape = *broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]
    if a.dtype != FLOAT32 or a.is_empty or (a.is_fixed and b.is_fixed):
        return computed_by("matmul", _in_numpy, (a, cast(b, a.dtype)), shape, a.dtype)
    return Value(Product(), (a, cast(b, FLOAT32)), shape, FLOAT32)
