"""Random operators. A node's `seed` has gone into its stream."""

from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import cast, mapped
from rowband._graph.ops.random import Stream, drawn
from rowband._graph.values import Array, Value
from rowband._importers.onnx.nodes import ELEMENTS
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError

_FLOATS = [number for number, (_, dtype) in ELEMENTS.items() if dtype.kind == "f"]


def _scaled(method: str, stream: Stream, like: Value | Sizes, element: int, *line: float) -> Value:
    shape = like.shape if isinstance(like, Value) else like
    dtype = like.dtype if isinstance(like, Value) and not element else ELEMENTS[element][1]
    if dtype.kind != "f" or any(size < 0 for size in shape):
        raise GeometryError(f"it cannot draw {dtype} in the shape {shape}")

    def draw(generator: "np.random.Generator", shape: Sizes) -> Any:
        y = getattr(generator, method)(shape, dtype)
        y *= line[0]
        y += line[1]
        return y

    return drawn(draw, stream, shape, dtype)


@operator("RandomNormal", "RandomNormalLike", dtype=_FLOATS)
def _normal(
    like: Value | None = None,
    *,
    mean: float,
    scale: float,
    stream: Stream,
    dtype: int = 0,
    seed: float = 0,
    shape: Sizes = (),
) -> Value:
    return _scaled("standard_normal", stream, like or shape, dtype, scale, mean)


@operator("RandomUniform", "RandomUniformLike", dtype=_FLOATS)
def _uniform(
    like: Value | None = None,
    *,
    high: float,
    low: float,
    stream: Stream,
    dtype: int = 0,
    seed: float = 0,
    shape: Sizes = (),
) -> Value:
    return _scaled("random", stream, like or shape, dtype, high - low, low)


@operator("Bernoulli", dtype=ELEMENTS)
def _bernoulli(chances: Value, *, stream: Stream, dtype: int = 0, seed: float = 0) -> Value:
    """As the standard's text says. Its function has 1 and 0 the wrong way round."""
    draws = _scaled("random", stream, chances, 0, 1, 0)
    hits = mapped("less", np.less, draws, chances, dtype=bool)
    return cast(hits, ELEMENTS[dtype][1] if dtype else chances.dtype)


@operator("Multinomial", dtype=(6, 7))
def _multinomial(
    logits: Value, *, dtype: int, sample_size: int, stream: Stream, seed: float = 0
) -> Value:
    (rows, classes), kind = logits.shape, ELEMENTS[dtype][1]
    if sample_size < 1 or not classes:
        raise GeometryError(f"{sample_size} samples cannot be drawn from {classes} classes")

    def draw(generator: "np.random.Generator", shape: Sizes, logits: Array) -> Array:
        y = np.empty(shape, kind)
        for row, samples in zip(logits, y, strict=True):
            totals = np.exp(row - row.max(), dtype=float).cumsum()
            cuts = generator.random(sample_size) * totals[-1]
            samples[:] = totals[:-1].searchsorted(cuts, "right")
        return y

    return drawn(draw, stream, (rows, sample_size), kind, [logits], 24 * (classes + sample_size))
