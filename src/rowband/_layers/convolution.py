"""Convolution and transposed convolution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowband._calls import arguments as _arguments
from rowband._calls.arguments import Ints, Padding, one_of, whole
from rowband._calls.arrays import as_array, own_floats
from rowband._layers.activations import ActivationLike, Resolved, resolve
from rowband._layers.layer import Layer
from rowband.engine._executor import exact_key
from rowband.engine.weights import Floats, Parameters
from rowband.machine.caching import LRU
from rowband.machine.errors import CapacityError, GeometryError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.planner.ops import convolution as ops
from rowband.planner.ops.elementwise import Activate

_ALGORITHMS = ("auto", "direct")
_PADDING_MODES = ("zeros", "reflect", "replicate")

# conv2d() keeps the layers of small weights, and gives them the numbers of the next like call.
_recent_layers = LRU[Any, "Conv2d"](16)
_MOST_KEPT_WEIGHTS = 1 << 16


def _checked_weight(label: str, weight: ArrayLike, groups: Any, axes: str) -> tuple[Any, int]:
    array = as_array(weight, f"{label}: weight")
    groups = whole(groups, f"{label}: groups")
    if array.ndim != 4 or not array.size:
        raise GeometryError(
            f"{label}: weight has shape {array.shape}; it must be ({axes}, height, width), "
            "with no empty axis"
        )
    if array.shape[0] % groups:
        raise GeometryError(
            f"{label}: groups={groups} must divide the weight's first axis, {array.shape[0]}"
        )
    if 4 * array.size > this_machine().memory_bytes:
        raise CapacityError(
            f"{label}: a weight of shape {array.shape} takes {format_bytes(4 * array.size)}, "
            "more than the machine has available"
        )
    return array, groups


class _Filter(Layer):
    def _own(
        self,
        label: str,
        weight: ArrayLike,
        bias: ArrayLike | None,
        channels: int,
        resolved: Resolved,
    ) -> Parameters:
        if resolved.planned is not None:
            try:
                Activate(resolved.planned).channels([channels])
            except GeometryError as error:
                raise GeometryError(f"{label}: {error}") from None
        if bias is not None:
            bias = own_floats(bias, f"{label}: bias")
            if bias.shape != (channels,):
                raise GeometryError(
                    f"{label}: bias has shape {bias.shape}, but the weight makes {channels} "
                    f"channels; give shape ({channels},)"
                )
        return Parameters(own_floats(weight, f"{label}: weight"), bias, resolved.held)

    @property
    def weight(self) -> Floats:
        """The layer's own copy, read-only."""
        weight: Floats = self._parameters.weight
        return weight.view()

    @property
    def bias(self) -> Floats | None:
        return None if self._parameters.bias is None else self._parameters.bias.view()


class Conv2d(_Filter):
    """Cross-correlation with an OIHW weight, as torch's conv2d, and a fused activation.

    `padding` is a number, (rows, columns), ((top, bottom), (left, right)), "valid" or "same".
    `algorithm="direct"` rules out Winograd's transforms. The weight is copied, and reordered for
    the kernels on first use.
    """

    _kind = "conv"

    def __init__(
        self,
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
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        array, groups = _checked_weight(label, weight, groups, "outputs, inputs / groups")
        windows, same = _arguments.windows(label, array.shape[2:], stride, padding, dilation)
        resolved = resolve(activation, label)
        op = ops.Conv(
            array.shape[1] * groups,
            array.shape[0],
            groups,
            windows,
            resolved.planned,
            one_of(algorithm, f"{label}: algorithm", _ALGORITHMS),
            same=same,
            padding_mode=one_of(padding_mode, f"{label}: padding_mode", _PADDING_MODES),
        )
        parameters = self._own(label, array, bias, op.out_channels, resolved)
        self._define(
            op,
            parameters,
            name,
            weight=parameters.weight,
            bias=parameters.bias,
            **_arguments.window_arguments(windows, same),
            groups=groups,
            padding_mode=padding_mode,
            activation=activation,
            algorithm=algorithm,
        )


class ConvTranspose2d(_Filter):
    """Transposed convolution with an IOHW weight, as torch's, and a fused activation."""

    _kind = "conv_transpose"

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        activation: ActivationLike = None,
        algorithm: str = "auto",
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        array, groups = _checked_weight(label, weight, groups, "inputs, outputs / groups")
        windows, same = _arguments.windows(label, array.shape[2:], stride, padding, dilation)
        extra = _arguments.pair(output_padding, f"{label}: output_padding", 0)
        if same:
            raise GeometryError(f"{label}: padding='same' is not defined here; give numbers")
        if any(more >= max(w.stride, w.dilation) for more, w in zip(extra, windows, strict=True)):
            raise GeometryError(
                f"{label}: output_padding={extra} must be less than the stride or the dilation"
            )
        if windows[0].stride * windows[1].stride > ops.MOST_PHASES:
            raise GeometryError(
                f"{label}: stride={stride} must multiply to at most {ops.MOST_PHASES}"
            )
        resolved = resolve(activation, label)
        rows, columns = (w._replace(after=w.after - n) for w, n in zip(windows, extra, strict=True))
        op = ops.ConvTranspose(
            array.shape[0],
            array.shape[1] * groups,
            groups,
            (rows, columns),
            resolved.planned,
            one_of(algorithm, f"{label}: algorithm", _ALGORITHMS),
        )
        parameters = self._own(label, array, bias, op.out_channels, resolved)
        self._define(
            op,
            parameters,
            name,
            weight=parameters.weight,
            bias=parameters.bias,
            **_arguments.window_arguments(windows, same),
            output_padding=extra,
            groups=groups,
            activation=activation,
            algorithm=algorithm,
        )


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
    """One convolution, with the same result as a `Conv2d`, which reorders its weight only once."""
    geometry = stride, padding, dilation, groups
    key = type(x) is np.ndarray and exact_key(
        (weight, bias, geometry, padding_mode, activation, algorithm)
    )
    # A layer is taken out while it is in use, so that no other thread changes its numbers.
    if key and (layer := _recent_layers.pop(key, None)) is not None:
        layer._parameters.refill(weight, bias)
    else:
        named = {"padding_mode": padding_mode, "activation": activation, "algorithm": algorithm}
        layer = Conv2d(weight, bias, *geometry, **named)  # type: ignore[arg-type]
        if key := layer.weight.size <= _MOST_KEPT_WEIGHTS and key:
            layer._parameters.make_refillable()
    result = layer(x, threads, None, out, channels_last, precision=precision)
    if key:
        _recent_layers.keep(key, layer)
    return result
