"""The weights of linear layers that are merged. Each gives None if float32 cannot hold them."""

from typing import Any

import numpy as np

from rowband._graph.values import FLOAT32
from rowband.engine.weights import Parameters
from rowband.planner.ops.convolution import ConvTranspose, Filter

IDENTITY = Parameters(np.ones(1, FLOAT32), np.zeros(1, FLOAT32))

# A filter whose largest weight is smaller would lose its others to underflow.
_LEAST_FILTER = 1e-30
# A mean of more than so many times the spread is subtracted before anything else.
FAR_MEAN = 16


def _bias(conv: Any) -> Any:
    return 0.0 if conv.bias is None else conv.bias.astype(np.float64)


def takes_off_mean(conv: Any) -> bool:
    """Whether its bias suggests inputs so far from 0 that mixing them first would lose digits."""
    if conv.bias is None or abs(conv.bias).max(initial=0) <= FAR_MEAN:
        return False
    return bool(np.square(_bias(conv)).sum() > FAR_MEAN**2 * np.square(conv.weight).sum())


def _if_finite(weight: Any, bias: Any, last: Any) -> Parameters | None:
    weight, bias = weight.astype(FLOAT32), np.broadcast_to(bias, len(weight)).astype(FLOAT32)
    is_finite = np.isfinite(weight).all() and np.isfinite(bias).all()
    return Parameters(weight, bias, last.activation) if is_finite else None


class _Scaled(Parameters):
    """Another's weight times some factors. The product is made only for as long as it is read."""

    def __init__(self, of: Any, bias: Any, scale: Any) -> None:
        self._of, self._scale = of, scale
        super().__init__(bias=bias)

    @property
    def weight(self) -> Any:
        return self._of.weight * self._scale


def scaled(op: Filter, conv: Any, affine: Any) -> Parameters | None:
    """A convolution followed by a scale and shift."""
    scale = np.broadcast_to(affine.weight, op.out_channels)
    if op.integers:
        has_factors = np.ndim(conv.factors) > 0
        if conv.shifts is not None or (has_factors and (scale != 1).any()):
            return None
        factors, shifts = conv.factors if has_factors else scale, affine.bias
        return Parameters(
            conv.weight, conv.bias, factors=factors, shifts=shifts if shifts.any() else None
        )
    bias = (_bias(conv) * scale.astype(np.float64) + affine.bias).astype(FLOAT32)
    if (scale == 1).all() and type(conv) is Parameters:
        return Parameters(conv.weight, bias)
    ones = (1,) * op.spatial_axes
    if isinstance(op, ConvTranspose):
        factors = scale.reshape(op.groups, -1).repeat(op.in_channels // op.groups, 0)
        both = _Scaled(conv, bias, factors.reshape(*factors.shape, *ones))
    else:
        both = _Scaled(conv, bias, scale.reshape(-1, 1, *ones))
    return both if scale.all() and np.isfinite(both.weight).all() else None


def composed(first: Any, second: Any) -> Parameters | None:
    """A convolution followed by a 1x1 one. It avoids BLAS, whose bits vary with the CPU."""
    mixing = second.weight.reshape(second.weight.shape[:2]).astype(np.float64)
    weight = np.einsum("om,mk->ok", mixing, first.weight.reshape(len(first.weight), -1))
    largest = abs(weight).max(1)
    if ((largest > 0) & (largest < _LEAST_FILTER)).any():
        return None
    bias = (mixing * _bias(first)).sum(1) + _bias(second)
    return _if_finite(weight.reshape(-1, *first.weight.shape[1:]), bias, second)


def diagonal(affine: Any, channels: int, group_channels: int, axes: int) -> Parameters:
    """A scale and shift as a 1x1 convolution."""
    weight, places = np.zeros((channels, group_channels), FLOAT32), np.arange(channels)
    weight[places, places % group_channels] = affine.weight
    return Parameters(weight.reshape(*weight.shape, *(1,) * axes), affine.bias)


def summed(outer: Any, inner: Any, corner: tuple[int, ...]) -> Parameters | None:
    """Two convolutions of one image, of which the inner begins at this tap of the outer."""
    weight, sizes = np.array(outer.weight, FLOAT32, order="C"), inner.weight.shape[2:]
    weight[:, :, *(slice(at, at + n) for at, n in zip(corner, sizes, strict=True))] += inner.weight
    return _if_finite(weight, _bias(outer) + _bias(inner), outer)
