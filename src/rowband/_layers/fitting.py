"""Padding a picture to a size that a model takes, and cropping the result to match.

A model does not say what sizes it takes, so they are tried on its graph alone. A trace holds for
all the sizes that its guards allow, whether it ends well or not, so few are made.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body
from rowband._graph.image_ports import axes_of
from rowband._graph.ops.movement import Span, pad, sliced
from rowband._graph.passes.folding import Builder
from rowband._graph.values import INPUT, UnknownValueError, Value
from rowband.machine.errors import GeometryError, RowbandError
from rowband.planner.geometry import Pair
from rowband.planner.sizes import Trace, Traces, derived, items, resolved, size_in, slots_in

PAD_MODES = {"reflect": "reflect", "replicate": "edge", "zeros": "constant"}

_MOST_PADDING = 256
_MOST_TRACES = 256
# A model that takes one size takes one that is larger by this multiple of the usual windows.
_GROWTH = 256 * 3 * 7


class _Output(NamedTuple):
    axes: Pair  # of its rows and its columns
    extents: Pair


class Fit(NamedTuple):
    """Along the rows and along the columns."""

    padding: tuple[Pair, Pair] = (0, 0), (0, 0)
    border: Pair = (0, 0)  # what the model loses on both sides together, in pixels of its input


class _Survey:
    """What a model makes of pictures of any size. Other inputs and axes keep their sizes."""

    def __init__(self, body: Body, forms: Sequence[tuple[tuple[int | str, ...], Any]]) -> None:
        """`forms` has each input's shape, with "H" and "W" for the picture's sides, and dtype."""
        self._body, self._forms = body, forms
        self._traces = Traces[list[Sizes] | None](_MOST_TRACES)

    def _trace(self, size: Pair) -> tuple[list[Sizes] | None, Trace]:
        with Trace(size) as trace:
            sides = {"H": size_in(0), "W": size_in(1)}
            inputs = [
                Value(INPUT, (), tuple(sides.get(n, n) for n in shape), dtype, name=port.name)  # type: ignore[arg-type]
                for port, (shape, dtype) in zip(self._body.inputs, self._forms, strict=True)
            ]
            with contextlib.suppress(RowbandError, UnknownValueError):
                return [y.shape for y in self._body.build(inputs, Builder())], trace
        return None, trace

    def outputs(self, size: Pair) -> list[_Output | None] | None:
        """None if the model does not take the size, or for an output that is no image."""
        shapes, slots = self._traces.find(None, size, lambda: self._trace(size))
        if shapes is None:
            return None
        return [_as_image(shape, resolved(shape, slots), size) for shape in shapes]

    def _first_image(self, size: Pair) -> _Output | None:
        return next(filter(None, self.outputs(size) or ()), None)

    def scales(self, size: Pair) -> list[tuple[Fraction, ...] | None]:
        """Of each output, from a size that the model takes."""
        small, large = (self.outputs((size[0] + n, size[1] + n)) for n in (0, _GROWTH))
        assert small is not None
        if large is None:
            return [own and tuple(map(Fraction, own.extents, size)) for own in small]
        return [
            own
            and other
            and tuple(Fraction(b - a, _GROWTH) for a, b in zip(own[1], other[1], strict=True))
            for own, other in zip(small, large, strict=True)
        ]

    def _candidates(self, size: Pair) -> list[Pair]:
        declared = zip(self._body.inputs[0].shape, self._forms[0][0], strict=False)
        fixed = [n for n, side in declared if side in ("H", "W")]
        sizes: list[Any] = [(n, n) for n in range(max(size), max(size) + _MOST_PADDING + 1)]
        holds = all(isinstance(n, int) and n >= own for n, own in zip(fixed, size, strict=False))
        return sizes + [tuple(fixed)] * (len(fixed) == 2 and holds)

    def fit(self, size: Pair, full_size: bool) -> Fit:
        """The least padding after which the model loses no more than it must."""
        own = self._first_image(size)
        if is_scaled(size, own.extents) if own else self.outputs(size) is not None:
            return Fit()
        taken = (each for each in self._candidates(size) if self._first_image(each))
        if (anchor := next(taken, None)) is None:
            return Fit()
        scales = next(filter(None, self.scales(anchor)), None)
        if scales is None or not all(scales):
            return Fit()

        def lost(size: Pair) -> list[Any]:
            image = self._first_image(size)
            pairs = zip(scales, size, image.extents if image else (-math.inf,) * 2, strict=True)
            return [
                max(math.floor(scale * n) - made, 0) if image else math.inf
                for scale, n, made in pairs
            ]

        for other in taken if any(lost(anchor)) else ():
            anchor = min(anchor, other, key=lambda each: sum(lost(each)))
            if not any(lost(anchor)):
                break
        least = lost(anchor)
        border: Any = tuple(math.ceil(n / scale) for n, scale in zip(least, scales, strict=True))
        before = [math.ceil(n / 2) * full_size for n in border]
        wanted = [n + 2 * side for n, side in zip(size, before, strict=True)]
        rows, columns = (
            next(
                (n for n in sides if lost((n, anchor[1]) if first else (anchor[0], n)) == least), 0
            )
            for first, sides in zip(
                (True, False),
                (range(n, max(n + _MOST_PADDING, *anchor) + 1) for n in wanted),
                strict=True,
            )
        )
        if not rows or not columns or lost((rows, columns)) != least:
            return Fit(border=border)
        padding: Any = tuple(
            (a, n - own - a) for a, n, own in zip(before, (rows, columns), size, strict=True)
        )
        return Fit(padding, border)


def _as_image(formula: Sizes, shape: Sizes, size: Pair) -> _Output | None:
    """Its rows and columns are the axes that follow from the input's, or else are in proportion."""
    varying = [axis for axis, n in enumerate(formula) if slots_in(n)]
    similar = (
        (axis, axis + 1)
        for axis in reversed(range(len(shape) - 1))
        if shape[axis] * size[1] == shape[axis + 1] * size[0] and shape[axis] > 1
    )
    axes: Any = tuple(varying) if varying else next(similar, ())
    return _Output(axes, (shape[axes[0]], shape[axes[1]])) if len(axes) == 2 else None


def is_scaled(before: Sizes, after: Sizes) -> bool:
    """Whether a model enlarges or shrinks a picture by a whole factor."""
    up, down = round(after[0] / before[0]), round(max(before) / max(after))
    pairs = list(zip(after, before, strict=True))
    enlarges = all(a == up * b for a, b in pairs)
    return enlarges or (down > 1 and all(abs(a * down - b) < down for a, b in pairs))


class FittedBody(Body):
    """A body between a padding and a crop. With `full_size`, it also pads for a lost border."""

    def __init__(self, body: Body, mode: str, full_size: bool = False) -> None:
        self._body, self._mode, self._full_size = body, mode, full_size
        self.inputs, self.outputs, self.output_names = body.inputs, body.outputs, body.output_names
        self.optional, self.check = body.optional, body.check  # type: ignore[method-assign]
        self._survey = functools.lru_cache(8)(functools.partial(_Survey, body))

    def feeding(self, names: Collection[str]) -> Body:
        return FittedBody(self._body.feeding(names), self._mode, self._full_size)

    def _forms(self, shapes: Sequence[Sizes], dtypes: Sequence[Any]) -> tuple[Any, Pair]:
        """The picture is the first image, with any others of its size."""
        forms, size = [], None
        for port, shape, dtype in zip(self._body.inputs, shapes, dtypes, strict=True):
            axes = axes_of(port) if len(shape) == 4 else ""
            sides = tuple(n for n, axis in zip(shape, axes, strict=False) if axis in "HW")
            size = size or sides
            if sides and port.shape[:1] == [1]:
                shape = 1, *shape[1:]  # the batch does not matter, and may be run one by one
            axes = axes if sides and sides == size else " " * len(shape)
            forms.append(
                (tuple(a if a in "HW" else int(n) for n, a in zip(shape, axes, strict=True)), dtype)
            )
        if not size:
            raise GeometryError("pad_to_fit is for a model that takes an image")
        return tuple(forms), size  # type: ignore[return-value]

    def fit(self, shapes: Sequence[Sizes]) -> Fit:
        forms, size = self._forms(shapes, [port.dtype for port in self.inputs])
        return self._survey(forms).fit(size, self._full_size)

    def _numbers(self, forms: Any, *size: int) -> tuple[int, ...]:
        """The padding; then for each output the axis, start and length of its rows and columns."""
        survey = self._survey(forms)
        padding, _ = survey.fit(size, self._full_size)  # type: ignore[arg-type]
        numbers = [*padding[0], *padding[1]]
        if not any(numbers):
            return (0,) * (4 + 6 * len(self.outputs))
        padded: Any = tuple(n + sum(pair) for n, pair in zip(size, padding, strict=True))
        for own, scales in zip(survey.outputs(padded) or (), survey.scales(padded), strict=True):
            if own is None or scales is None:
                numbers += [0] * 6
                continue
            for axis, made, scale, n, (before, after) in zip(
                *own, scales, size, padding, strict=True
            ):
                lost = max(scale * (before + n + after) - made, Fraction(0))
                start = max(math.floor(scale * before - lost / 2), 0)
                length = math.ceil(scale * n - (0 if self._full_size else lost))
                numbers += [axis, start, min(length, made - start)]
        return tuple(numbers)

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        forms, size = self._forms([x.shape for x in inputs], [x.dtype for x in inputs])
        numbers = items(derived(self._numbers, forms, *size), 4 + 6 * len(self.outputs))
        if not sum(numbers[:4]):
            return self._body.build(inputs, builder, path)
        sides = {"H": tuple(numbers[:2]), "W": tuple(numbers[2:4])}
        padded = [
            pad(x, [sides.get(side, (0, 0)) for side in shape], PAD_MODES[self._mode])
            for x, (shape, _) in zip(inputs, forms, strict=True)
        ]
        builder.settle(padded, "pad_to_fit")
        outputs = []
        for place, y in enumerate(self._body.build(padded, builder, path)):
            rows, top, height, columns, left, width = numbers[4 + 6 * place :][:6]
            kept = {int(rows): Span(top, height), int(columns): Span(left, width)}
            outputs.append(sliced(y, kept) if height else y)
        builder.settle(outputs, "crop_to_fit")
        return outputs

    def __repr__(self) -> str:
        return f"{self._body!r}, padded to fit"
