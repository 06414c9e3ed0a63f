"""Convolution and transposed convolution."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from rowband._calls import arguments as _arguments
from rowband._calls.arguments import Ints, Padding, one_of, whole
from rowband._calls.arrays import as_array, own_floats
from rowband._layers.activations import ActivationLike, Resolved, resolve
from rowband._layers.layer import Layer
from rowband.engine.weights import Floats, Parameters
from rowband.machine.errors import CapacityError, GeometryError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.planner.geometry import AXIS_NAMES
from rowband.planner.ops import convolution as ops
from rowband.planner.ops.elementwise import Activate

_ALGORITHMS = ("auto", "direct")
_PADDING_MODES = ("zeros", "reflect", "replicate")


def _checked_weight(
    label: str, weight: ArrayLike, groups: Any, axes: Sequence[str]
) -> tuple[Any, int]:
    array = as_array(weight, f"{label}: weight")
    groups = whole(groups, f"{label}: groups")
    if array.ndim != len(axes) or not array.size:
        raise GeometryError(
            f"{label}: weight has shape {array.shape}; it must be ({', '.join(axes)}), "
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
    _spatial_axes: int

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


class _Conv(_Filter):
    _kind = "conv"

    def _runs_once(self, weights: int) -> bool:
        return False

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
        axes = "outputs", "inputs / groups", *AXIS_NAMES[-self._spatial_axes :]
        array, groups = _checked_weight(label, weight, groups, axes)
        windows, same = _arguments.windows(label, array.shape[2:], stride, padding, dilation)
        resolved = resolve(activation, label)
        op = ops.Conv(
            array.shape[1] * groups,
            array.shape[0],
            groups,
            windows,
            resolved.planned,
            one_of(algorithm, f"{label}: algorithm", _ALGORITHMS),
            runs_once=self._runs_once(array.size),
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


class Conv2d(_Conv):
    """Cross-correlation with an OIHW weight, as torch's conv2d, and a fused activation.

    `padding` is a number, (rows, columns), ((top, bottom), (left, right)), "valid" or "same".
    `algorithm="direct"` rules out Winograd's transforms. The weight is copied, and reordered for
    the kernels on first use.
    """

    _spatial_axes = 2


class Conv3d(_Conv):
    """As `Conv2d`, on volumes, with an OIDHW weight and an entry for each of three axes."""

    _spatial_axes = 3


class _ConvTranspose(_Filter):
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
        axes = "inputs", "outputs / groups", *AXIS_NAMES[-self._spatial_axes :]
        array, groups = _checked_weight(label, weight, groups, axes)
        windows, same = _arguments.windows(label, array.shape[2:], stride, padding, dilation)
        extra = _arguments.wholes(output_padding, f"{label}: output_padding", len(windows), 0)
        if same:
            raise GeometryError(f"{label}: padding='same' is not defined here; give numbers")
        if any(more >= max(w.stride, w.dilation) for more, w in zip(extra, windows, strict=True)):
            raise GeometryError(
                f"{label}: output_padding={extra} must be less than the stride or the dilation"
            )
        if math.prod(window.stride for window in windows) > ops.MOST_PHASES:
            raise GeometryError(
                f"{label}: stride={stride} must multiply to at most {ops.MOST_PHASES}"
            )
        resolved = resolve(activation, label)
        op = ops.ConvTranspose(
            array.shape[0],
            array.shape[1] * groups,
            groups,
            tuple(w._replace(after=w.after - n) for w, n in zip(windows, extra, strict=True)),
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


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution with an IOHW weight, as torch's, and a fused activation."""

    _spatial_axes = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, on volumes, with an IODHW weight."""

    _spatial_axes = 3
