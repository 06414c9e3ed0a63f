"""Convolutions as plain functions, whose weights serve one call."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowband._calls.allocation import spare_holders
from rowband._calls.arguments import Ints, Padding
from rowband._layers.activations import ActivationLike
from rowband._layers.convolution import Conv2d, Conv3d
from rowband.engine._executor import exact_key
from rowband.engine.weights import Refillable
from rowband.machine.caching import LRU

# For more weights than this, the time to reorder them has a say in the algorithm.
_FEW_WEIGHTS = 1 << 16
_MOST_LAYERS, _MOST_KEPT_BYTES = 64, 32 << 20


class _Once2d(Conv2d):
    def _runs_once(self, weights: int) -> bool:
        return weights > _FEW_WEIGHTS


class _Once3d(Conv3d):
    _runs_once = _Once2d._runs_once


class _RecentLayers:
    """Their programs are given the numbers of the next like call. A layer is taken out while it is
    in use, so that no other thread changes those."""

    def __init__(self) -> None:
        self._layers = LRU[Hashable, Any](_MOST_LAYERS)
        self.pop, self.keep, self.clear = self._layers.pop, self._layers.keep, self._layers.clear
        spare_holders.add(self)

    def trim(self) -> None:
        room = _MOST_KEPT_BYTES
        for key, layer in reversed(list(self._layers.items())):
            if layer._parameters.kept_bytes > room:
                self.pop(key, None)
            else:
                room -= layer._parameters.kept_bytes


recent_layers = _RecentLayers()


def conv2d(
    x: Any,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    activation: ActivationLike = None,
    algorithm: str = "auto",
    channels_last: bool = False,
    threads: int | None = None,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """One convolution. For many calls use a `Conv2d`, which reorders its weight only once."""
    geometry = stride, padding, dilation, groups
    key = type(x) is type(weight) is np.ndarray and exact_key(
        (weight, bias, geometry, padding_mode, activation, algorithm)
    )
    if key and weight.size > _FEW_WEIGHTS:  # type: ignore[union-attr]
        key = key, x.shape, channels_last  # so that one form of them is refilled
    if key and (layer := recent_layers.pop(key, None)) is not None:
        layer._parameters.refill(weight, bias)
    else:
        named: Any = {"padding_mode": padding_mode, "activation": activation}
        layer = _Once2d(weight, bias, *geometry, **named, algorithm=algorithm)
        if not key:
            return layer(x, threads, None, out, channels_last, precision=precision)
        layer._parameters, layer._arguments = Refillable(layer._parameters), {}
    parameters = layer._parameters
    kept_bytes = parameters.kept_bytes
    result = layer(x, threads, None, out, channels_last, precision=precision)
    parameters.let_go()
    recent_layers.keep(key, layer)
    if parameters.kept_bytes > kept_bytes:
        recent_layers.trim()
    return result


def conv3d(
    x: Any,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    activation: ActivationLike = None,
    algorithm: str = "auto",
    channels_last: bool = False,
    threads: int | None = None,
    out: Any = None,
    precision: str | None = None,
) -> Any:
    """One convolution of a CDHW or NCDHW volume. For many calls use a `Conv3d`."""
    named: Any = {"padding_mode": padding_mode, "activation": activation, "algorithm": algorithm}
    layer = _Once3d(weight, bias, stride, padding, dilation, groups, **named)
    return layer(x, threads, None, out, channels_last, precision=precision)
