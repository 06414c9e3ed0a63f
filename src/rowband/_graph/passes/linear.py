"""Merging the linear operators of a pipeline, and multiplying where the images are smallest.

First scales and parallel branches are folded into convolutions. Then 1x1 convolutions are moved:
they mix channels, and a mean or a resize mixes pixels, so their order is free. These choices change
the last bits, so they follow from the graph and the sizes alone.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowband._graph import filters
from rowband._graph.axes import C, H
from rowband._graph.images import NO_PARAMETERS, Band, applied, band_op, scaled
from rowband._graph.values import FLOAT32, Value, in_order
from rowband._graph.weights import Store
from rowband.engine.weights import Parameters, UserActivation
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.ops.base import BandOp
from rowband.planner.ops.channels import Concat
from rowband.planner.ops.convolution import Conv, ConvTranspose, Filter
from rowband.planner.ops.elementwise import Activate, Affine, Arithmetic
from rowband.planner.ops.pooling import GlobalPool, Pool
from rowband.planner.ops.resizing import Resample, Upsample

# A pass over one value takes about as long as this many multiply-adds of a product.
_PASS = 12
# Merged weights take no more multiply-adds to make than this, which is a fraction of a second.
_MOST_MERGING = 1 << 28


def _parameters(image: Value) -> Any:
    assert isinstance(image.op, Band)
    return image.op.parameters


def _free(image: Value) -> Conv | None:
    """Its convolution, unless that has been asked to be exact, or must come first."""
    op = band_op(image)
    if not isinstance(op, Conv) or op.algorithm != "auto" or op.integers:
        return None
    own = _parameters(image)
    return op if isinstance(own, Parameters) and not filters.takes_off_mean(own) else None


def _dense(image: Value) -> Conv | None:
    op = _free(image)
    return op if op and op.groups == 1 else None


def _place_in(outer: Window, inner: Window) -> int | None:
    """The tap of a window at which another begins, if all that one's taps are among its own."""
    if outer.stride != inner.stride or (inner.size > 1 and inner.dilation != outer.dilation):
        return None
    tap, rest = divmod(int(outer.before - inner.before), outer.dilation)
    return tap if not rest and 0 <= tap <= outer.size - inner.size else None


def _is_pointwise(op: Conv) -> bool:
    return all(w.size == w.stride == 1 and w.before == 0 and w.after == 0 for w in op.windows)


def _shrinks_by_means(op: BandOp) -> bool:
    """Whether it halves an image at least, and keeps a constant as it is."""
    if isinstance(op, GlobalPool):
        return op.mode == "mean"
    if not isinstance(op, Pool) or all(window.stride < 2 for window in op.windows):
        return False
    if op.mode == "mean_of_pixels":  # then every window must hold a pixel
        return all(w.dilation == 1 and w.before < w.size and w.after < w.size for w in op.windows)
    is_padded = op.same or any(window.before or window.after for window in op.windows)
    return op.mode == "mean_with_padding" and not is_padded


def _reads(pool: Pool | GlobalPool) -> int:
    """How often it reads each value, at most."""
    windows = pool.windows if isinstance(pool, Pool) else ()
    return math.prod(ceil_div(window.size, window.stride) for window in windows)


def _repeats_pixels(op: Upsample | Resample) -> bool:
    return op.mode == "nearest" if isinstance(op, Upsample) else all(op.repeats)


def _repays_enlarging_later(image: Value, outputs: int) -> bool:
    """Whether a 1x1 convolution of this image to so many channels is cheaper on its source."""
    op, inputs = band_op(image), image.shape[C]
    if not isinstance(op, Upsample | Resample):
        return False
    # Its results then take passes of their own: to be enlarged, and added to the other parts.
    passes = 2 if _repeats_pixels(op) else 3
    if inputs * (outputs + 2 * _PASS) < 2 * passes * _PASS * outputs:
        return False
    return bool(math.prod(image.shape[H:]) >= 2 * math.prod(image.inputs[0].shape[H:]))


class _Rewriter:
    """It makes new images, since other pipelines may share the old ones."""

    def __init__(self, store: Store) -> None:
        self._store, self._uses = store, Counter[Value]()

    def rewritten(self, outputs: Sequence[Value], rule: Callable[[Value], Value]) -> list[Value]:
        order = in_order(outputs, lambda image: image.inputs)
        self._uses = Counter([*outputs, *(source for image in order for source in image.inputs)])
        made: dict[Value, Value] = {}
        for old in order:
            inputs, image = tuple(made[source] for source in old.inputs), old
            if inputs != old.inputs:
                image = Value(old.op, inputs, old.shape, old.dtype, name=old.name)
            made[old] = rule(image)
            self._uses[made[old]] = self._uses[old]
        return [made[image] for image in outputs]

    def _new(self, name: str, op: BandOp, *inputs: Value, own: Any = NO_PARAMETERS) -> Value:
        image = applied(op, *inputs, parameters=own, name=name)
        self._uses[image] = 1
        return image

    def _is_open(self, image: Value) -> bool:
        """Whether it is a convolution with no activation and a single reader."""
        op = band_op(image)
        return isinstance(op, Filter) and not op.activation and self._uses[image] == 1

    def folded(self, image: Value) -> Value:
        op = band_op(image)
        if isinstance(op, Arithmetic) and op.mode == "add":
            first, second = image.inputs
            return self._summed(first, second) or self._summed(second, first) or image
        if isinstance(op, Filter) and op.activation is None:
            own, kind = _parameters(image), (isinstance(op, ConvTranspose), op.groups, op.integers)
            factors = own.factors if np.ndim(own.factors) else None
            shared = self._store.made_from([own.weight, own.bias, factors], kind, lambda: own)
            return Value(Band(op, shared), image.inputs, image.shape, FLOAT32, name=image.name)
        if isinstance(op, Activate) and op.activation.kind == "nearest":
            return self._requantised(image, op) or image
        if not isinstance(op, Affine) or not self._is_open(conv := image.inputs[0]):
            return image
        host, earlier, own = band_op(conv), _parameters(conv), _parameters(image)
        both = host.may_scale and self._store.made_from(
            [own.weight, own.bias], earlier, lambda: filters.scaled(host, earlier, own)
        )
        if not both:
            return image
        return Value(Band(host, both), conv.inputs, conv.shape, FLOAT32, name=conv.name)

    def _requantised(self, image: Value, op: Activate) -> Value | None:
        """A scale that a convolution could not take into its weights joins the rounding."""
        (scale,) = image.inputs
        if not isinstance(band_op(scale), Affine) or self._uses[scale] > 1:
            return None
        if (own := _parameters(scale)).bias.any() or not self._is_open(scale.inputs[0]):
            return None
        joined = Activate(op.activation._replace(kind="requantise", label="requantise"))
        slopes = Parameters(activation=UserActivation(own.weight))
        return self._new(image.name, joined, *scale.inputs, own=slopes)

    def _unrounded(self, image: Value) -> Value:
        """Rounding would lose the digits of inputs that lie far from 0."""
        op = band_op(image)
        if not isinstance(op, Filter) or not op.may_round or op.integers:
            return image
        own = _parameters(image)
        if not isinstance(own, Parameters) or not filters.takes_off_mean(own):
            return image
        return self._new(image.name, replace(op, may_round=False), *image.inputs, own=own)

    def _branch(self, image: Value, x: Value, op: Conv) -> tuple[Conv, Any] | None:
        """An image that is linear in x, as a convolution that is like `op` but for its windows."""
        follows = image.inputs == (x,) and self._uses[image] == 1
        if follows and (own := _free(image)):
            is_alike = own.groups == op.groups and own.padding_mode == op.padding_mode
            is_alike = is_alike and own.spatial_axes == op.spatial_axes
            is_plain = not own.same and not own.activation
            return (own, _parameters(image)) if is_alike and is_plain else None
        if follows and isinstance(band_op(image), Affine):
            affine = _parameters(image)
        elif image is x and op.groups == op.in_channels:
            # The other kernels add a plain residual exactly, and at next to no cost.
            affine = filters.IDENTITY
        else:
            return None
        shape = op.out_channels, op.in_channels // op.groups, len(op.windows)
        diagonal = self._store.made_from(
            [affine.weight, affine.bias], shape, lambda: filters.diagonal(affine, *shape)
        )
        return replace(op, windows=(Window(),) * len(op.windows)), diagonal

    def _summed(self, conv: Value, other: Value) -> Value | None:
        """Parallel branches, as in RepVGG. The convolution's window must hold the other's."""
        if not (op := _free(conv)) or not self._is_open(conv) or op.same:
            return None
        (x,) = conv.inputs
        if conv.shape != other.shape or not (branch := self._branch(other, x, op)):
            return None
        (inner, added), own = branch, _parameters(conv)
        corner: Any = tuple(map(_place_in, op.windows, inner.windows))
        if None in corner:
            return None
        both = self._store.made_from(
            [], (own, added, corner), lambda: filters.summed(own, added, corner)
        )
        if both is None:
            return None
        self._uses[x] -= 1
        merged = replace(op, may_round=op.may_round and inner.may_round)
        return self._new(conv.name, merged, x, own=both)

    def commuted(self, image: Value) -> Value:
        if (op := _dense(image)) and _is_pointwise(op):
            return self._merged(image, op) or self._before_enlarging(image, op) or image
        return self._after_pooling(image) or self._unrounded(image)

    def _merged(self, image: Value, op: Conv) -> Value | None:
        source = image.inputs[0]
        if not self._is_open(source) or not (first := _dense(source)):
            return None
        terms = first.in_channels * math.prod(window.size for window in first.windows)
        middle, outputs = op.in_channels, op.out_channels
        # A larger window has cheaper terms, under Winograd's transforms.
        is_cheaper = outputs <= middle or (
            _is_pointwise(first) and terms * outputs < middle * (terms + outputs)
        )
        if not is_cheaper or terms * middle * outputs > _MOST_MERGING:
            return None
        earlier, own = _parameters(source), _parameters(image)
        both = self._store.made_from([], (earlier, own), lambda: filters.composed(earlier, own))
        if both is None:
            return None
        may_round = op.may_round and first.may_round
        merged = replace(first, out_channels=outputs, activation=op.activation, may_round=may_round)
        return self._new(f"{source.name} + {image.name}", merged, *source.inputs, own=both)

    def _after_pooling(self, image: Value) -> Value | None:
        pool = band_op(image)
        if not _shrinks_by_means(pool) or not (op := _dense(conv := image.inputs[0])):
            return None
        if op.activation or op.is_product or not _is_pointwise(op):  # its batch may be flat
            return None
        inputs, outputs = op.in_channels, op.out_channels
        if self._uses[conv] > 1:
            # As in a gate. Then the wide image need not be made before its other readers run.
            if not isinstance(pool, GlobalPool) or 2 * inputs > outputs:
                return None
            self._uses.update(conv.inputs)
        elif inputs * outputs < 2 * _PASS * _reads(pool) * (inputs - outputs):
            return None
        pooled = self._new(image.name, pool, *conv.inputs)
        return self._new(conv.name, op, pooled, own=_parameters(conv))

    def _part(self, conv: Value, name: str, x: Value, channels: Any, has_bias: bool) -> Value:
        """What some channels of its input, which x holds, give to a 1x1 convolution."""
        own = _parameters(conv)
        part = self._store.made_from(
            [channels],
            (own, has_bias),
            lambda: Parameters(own.weight.take(channels, 1), own.bias if has_bias else None),
        )
        op = replace(band_op(conv), in_channels=len(channels), activation=None)
        return self.commuted(self._new(name, op, x, own=part))

    def _before_enlarging(self, image: Value, op: Conv) -> Value | None:
        """Of a concatenation, the enlarged images and the rest are multiplied apart, and added."""
        source, name, own = image.inputs[0], image.name, _parameters(image)
        parts = source.inputs if isinstance(band_op(source), Concat) else (source,)
        enlarged = [_repays_enlarging_later(part, op.out_channels) for part in parts]
        if not any(enlarged):
            return None
        owners = np.arange(len(parts)).repeat([int(part.shape[C]) for part in parts])
        if self._uses[source] > 1:
            self._uses.update(parts)
        rest = [part for part, flag in zip(parts, enlarged, strict=True) if not flag]
        terms, needs_bias = [], not rest and own.bias is not None
        for place in np.flatnonzero(enlarged):
            part, channels = parts[place], np.flatnonzero(owners == place)
            small, resize = part.inputs[0], band_op(part)
            if self._uses[part] > 1:
                self._uses[small] += 1
            # The factors of a table need not add up to 1.
            has_bias = needs_bias and isinstance(resize, Upsample)
            needs_bias = needs_bias and not has_bias
            label = name if len(parts) == 1 else f"{name} of {part.name}"
            product = self._part(image, label, small, channels, has_bias)
            terms.append(self._new(part.name, resize, product, own=_parameters(part)))
        if rest:
            joined = rest[0] if len(rest) == 1 else self._new(source.name, Concat(), *rest)
            channels = np.flatnonzero(~np.take(enlarged, owners))
            terms.append(self._part(image, name, joined, channels, True))
        total, *others = terms
        for term in others:
            total = self._new(name, Arithmetic("add"), total, term)
        if needs_bias:
            total = scaled(name, total, 1.0, own.bias, merge=False)
        return self._new(name, Activate(op.activation), total, own=own) if op.activation else total


def with_fewer_products(outputs: Sequence[Value], store: Store) -> list[Value]:
    rewriter = _Rewriter(store)
    with np.errstate(all="ignore"):
        folded = rewriter.rewritten(outputs, rewriter.folded)
        return rewriter.rewritten(folded, rewriter.commuted)
