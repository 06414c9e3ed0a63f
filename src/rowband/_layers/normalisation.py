"""Normalisations. Each follows torch's layer of the same name, given its weights as arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowband._calls.arguments import real, whole
from rowband._calls.arrays import per_channel
from rowband._graph import images
from rowband._graph.axes import C
from rowband._graph.ops.normalisation import is_far, standardise_groups
from rowband._graph.ops.reductions import standardise_image
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops.channels import Across


class Softmax(Layer):
    """Over the channels of each pixel."""

    _kind = "softmax"

    def __init__(self, dim: int = 1, *, name: str | None = None) -> None:
        if whole(dim, f"{self._label(name)}: dim", -4) not in (1, -3):
            raise GeometryError(f"{self._label(name)}: dim={dim} must be 1, the channels")
        self._define(Across(self._kind), Parameters(), name, dim=dim)


class LogSoftmax(Softmax):
    _kind = "log_softmax"


class _Standardising(Layer):
    def _scaled(
        self,
        function: Callable[..., Value],
        weight: Any,
        bias: Any,
        eps: float,
        name: str | None,
        **more: Any,
    ) -> None:
        label = self._label(name)
        if not 0 <= (eps := real(eps, f"{label}: eps")) < np.inf:
            raise GeometryError(f"{label}: eps={eps} must be finite, and not negative")
        given = {"weight": weight, "bias": bias}
        own = {key: per_channel(v, f"{label}: {key}") for key, v in given.items() if v is not None}
        if len(lengths := {vector.size for vector in own.values()} - {1}) > 1:
            raise GeometryError(f"{label}: weight and bias differ in length: {sorted(lengths)}")
        scale, shift = own.get("weight", 1.0), own.get("bias", -0.0)

        def build(x: Value) -> Value:
            return images.scaled("", function(x, eps), scale, shift, False)

        self._compose(build, name, **more, **own, eps=eps)


class LayerNorm(_Standardising):
    """Over the channels of each pixel, as ConvNeXt and NAFNet have it."""

    _kind = "layer_norm"

    def __init__(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> None:
        self._scaled(
            lambda x, eps: images.applied(Across("standardise", eps), x), weight, bias, eps, name
        )


class _InstanceNorm(_Standardising):
    _kind = "instance_norm"

    def __init__(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> None:
        self._scaled(lambda x, eps: standardise_image(x, eps)[0], weight, bias, eps, name)


class InstanceNorm2d(_InstanceNorm):
    """Over the pixels of each channel."""

    _spatial_axes = 2


class InstanceNorm3d(_InstanceNorm):
    """Over the voxels of each channel."""

    _spatial_axes = 3


def _in_groups(groups: int, x: Value, eps: float) -> Value:
    if x.shape[C] % groups:
        raise GeometryError(f"num_groups={groups} must divide the {x.shape[C]} channels")
    return standardise_groups(x, groups, eps)


class GroupNorm(_Standardising):
    """Over the pixels of each group of channels."""

    _kind = "group_norm"

    def __init__(
        self,
        num_groups: int,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> None:
        groups = whole(num_groups, f"{self._label(name)}: num_groups")
        self._scaled(
            functools.partial(_in_groups, groups), weight, bias, eps, name, num_groups=groups
        )


class _BatchNorm(Layer):
    _kind = "batch_norm"

    def __init__(
        self,
        running_mean: ArrayLike,
        running_var: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        given = {
            "running_mean": running_mean,
            "running_var": running_var,
            "weight": weight,
            "bias": bias,
        }
        vectors = {
            key: per_channel(value, f"{label}: {key}")
            for key, value in given.items()
            if value is not None or key.startswith("running")
        }
        lengths = {key: vector.size for key, vector in vectors.items()}
        if len(set(lengths.values())) > 1:
            raise GeometryError(f"{label}: its vectors differ in length: {lengths}")
        eps = real(eps, f"{label}: eps")
        spread = vectors["running_var"].astype(np.float64) + eps
        if not (spread > 0).all():
            raise GeometryError(f"{label}: running_var + eps must be positive, not {spread.min()}")
        exact_scale = vectors.get("weight", 1.0) / np.sqrt(spread)
        scale, mean, shift = (
            exact_scale.astype(np.float32),
            vectors["running_mean"],
            vectors.get("bias", 0.0),
        )
        op = images.affine_op(scale, mean)

        def centred_first(x: Value) -> Value:
            return images.scaled("", images.scaled("", x, 1.0, -mean, False), scale, shift, False)

        if is_far(mean, spread):
            self._compose(centred_first, name, op.channels, **vectors, eps=eps)
        else:
            both = Parameters(scale, (shift - mean * exact_scale).astype(np.float32))
            self._define(op, both, name, **vectors, eps=eps)


class BatchNorm2d(_BatchNorm):
    """Batch norm for inference. After a convolution with no activation, it folds into that."""

    _spatial_axes = 2


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm2d`, on volumes."""

    _spatial_axes = 3
