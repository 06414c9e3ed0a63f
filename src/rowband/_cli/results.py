"""What a run writes of each result: the options after the models, worked out for one input."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rowband._cli.outline import Outline
from rowband._cli.planned import Planned
from rowband._cli.settings import Finishing
from rowband._cli.steps import Finish, finished, scores_output
from rowband._graph.image_ports import channels_first
from rowband._graph.ops.movement import Span
from rowband._io.arrays import Box, arranged_shape
from rowband.machine.errors import GeometryError

_SLACK = 1e-6  # of a pixel, for the rounding of a quotient


@dataclasses.dataclass(frozen=True)
class Result:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    outline: Outline  # of the models' own result
    last_step: str | None  # as ONNX names it, or the option
    is_labels: bool = False
    classes: int | None = None  # if it holds labels or a mask as floats, with NaN for no class
    is_scores: bool = False  # that go with those
    whole_size: tuple[int, ...] | None = None  # if it is a region
    corner: tuple[int, ...] = (0, 0, 0)  # of a region, in the whole result
    notes: tuple[str, ...] = ()


def _part(region: tuple[int, ...], image: tuple[int, ...], box: Box, size: Any) -> Any:
    """The result's pixels that a region of the input touches."""
    spelled = "--region " + ",".join(map(str, region))
    if len(region) > 2 * (rank := len(image)):
        raise GeometryError(f"{spelled} has a depth, but the model is 2-D; give four numbers")
    if len(region) < 2 * rank:
        region = 0, *region[:2], image[0], *region[2:]
    if any(region[axis] + region[rank + axis] > side for axis, side in enumerate(image)):
        slices, order = (
            (f"{image[0]} slices, ", "[FRONT,]TOP,LEFT,[DEPTH,]") if rank > 2 else ("", "TOP,LEFT,")
        )
        raise GeometryError(
            f"{spelled} leaves the input, of {slices}{image[-2]} rows and {image[-1]} columns; it "
            f"is {order}HEIGHT,WIDTH in pixels"
        )
    spans = []
    for axis, count in enumerate(size):
        gain, first = count / box[rank + axis], region[axis] - box[axis]
        start = max(math.floor(first * gain + _SLACK), 0)
        stop = min(math.ceil((first + region[rank + axis]) * gain - _SLACK), count)
        if stop <= start:
            raise GeometryError(
                f"{spelled} lies in the border that the model loses; give --full-size"
            )
        spans.append(Span(start, stop - start))
    return tuple(spans)


def _check_channels(finishing: Finishing, channels: int, is_float: bool) -> None:
    if channels == 1 and finishing.activation == "softmax":
        raise GeometryError("--softmax of the result's one channel is 1 everywhere; give --sigmoid")
    if channels == 1 and finishing.labels and is_float:
        raise GeometryError(
            "--labels needs a channel for each class, but the result has one; give --threshold"
        )
    if finishing.keeps_scores and not is_float:
        raise GeometryError("the model gives integers, so there are no scores for --scores")


def _finish(result: Result, finishing: Finishing) -> tuple[Finish, Result]:
    outline, activation = result.outline, finishing.activation
    needs_image = finishing.decides or finishing.scale or finishing.region
    # A classifier's scores are those of one pixel.
    axes = outline.axes or (None if needs_image else {1: "C", 2: "NC"}.get(len(result.shape)))
    if axes is None or 0 in result.shape or (outline.image is None and finishing.scale):
        raise GeometryError(
            f"a result of shape {result.shape} is not a picture, which these steps need"
        )
    _, channels, *own = arranged_shape(result.shape, axes, channels_first(axes))
    is_float = result.dtype.kind == "f" or activation is not None
    _check_channels(finishing, channels, is_float)
    size: Any = tuple(own)
    part: Any = None
    image = outline.image[2:] if outline.image else size
    if finishing.scale or finishing.region:
        box = outline.box or (*[0] * len(image), *image)
        if finishing.scale:
            size = tuple(
                max(math.floor(finishing.scale * side + 0.5), 1) for side in box[len(image) :]
            )
        part = finishing.region and _part(finishing.region, image, box, size)
    # Cubic ringing would take probabilities beyond 0 and 1, and any blend would mix classes.
    is_probable = result.last_step in ("Sigmoid", "Softmax")
    resampling = "trilinear" if "D" in axes else "bilinear" if is_probable else "bicubic"
    if result.dtype.kind != "f" and not (result.dtype == np.uint8 and channels >= 3):
        resampling = "nearest"
    labels, threshold = finishing.labels and is_float, finishing.threshold
    resized = size if size != tuple(own) else None
    steps = resized, resampling, activation, labels, threshold, finishing.keeps_scores, part
    is_twice = activation is not None and is_probable
    twice = f"the model gives probabilities already, and --{activation} changes them"
    return Finish(axes, *steps), dataclasses.replace(
        result,
        last_step=f"--{activation}" if activation else result.last_step,
        notes=(twice,) * is_twice,
        is_labels=finishing.labels,
        classes=channels if labels else None if threshold is None else 2,
        whole_size=part and size,
        corner=tuple(span.start for span in part) if part else result.corner,
    )


def with_results(
    planned: Planned,
    last_steps: Mapping[str, str | None],
    finishing: Finishing,
) -> tuple[Planned, dict[str, Result]]:
    """`last_steps` has the models' results that are wanted."""
    results = {
        name: Result(planned.shape(name), planned.dtypes[name], planned.outline(name), step)
        for name, step in last_steps.items()
    }
    if not (finishing.decides or finishing.activation or finishing.scale or finishing.region):
        return planned, results
    finishes = {}
    for name, result in results.items():
        finish, results[name] = _finish(result, finishing)
        finishes[name] = finish._replace(axes=planned.own_axes(name, finish.axes))
    planned = planned.of(finished(planned.network, tuple(finishes.items())))
    for name in finishes if finishing.keeps_scores else ():
        scores = dataclasses.replace(results[name], is_labels=False, classes=None, is_scores=True)
        results[scores_output(name)] = scores
    return planned, {
        name: dataclasses.replace(result, shape=planned.shape(name), dtype=planned.dtypes[name])
        for name, result in results.items()
    }
