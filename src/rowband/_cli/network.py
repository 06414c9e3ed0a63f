"""The one network of a run: the layers that scale its inputs, and its models, padded to fit."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rowband._cli.inputs import Feed
from rowband._cli.models import Loaded, fitted, masked
from rowband._cli.patches import norm_advice, size_advice
from rowband._cli.planned import Planned
from rowband._cli.steps import extra_input, followed, prepared, with_idle_input
from rowband._graph.image_ports import axes_of, channels_first, channels_of
from rowband._io.arrays import arranged_shape
from rowband.machine.errors import GeometryError


def spelled_size(size: Sequence[int]) -> str:
    """With the width first."""
    return "x".join(map(str, reversed(size)))


def _fit(
    model: Any, shapes: Sequence[Any], what: str, size: Sequence[int], options: argparse.Namespace
) -> tuple[Any, list[str]]:
    """The model, with a padding around it if need be, and what there is to say of that."""
    padded = fitted(model, options.pad_to_fit, options.full_size)
    fit, remarks = padded.fit(shapes), []
    larger = [side + sum(pair) for side, pair in zip(size, fit.padding, strict=False)]
    if is_padded := any(map(sum, fit.padding)):
        remarks.append(
            f"{what} is padded from {spelled_size(size)} to {spelled_size(larger)} "
            "for the model, and the result is cropped to match"
        )
    if any(fit.border) and not options.full_size:
        lost = zip(fit.border[::-1], ("columns", "rows", "slices"), strict=False)
        remarks.append(
            f"the model loses a border: {' and '.join(f'{n} {unit}' for n, unit in lost)} of "
            f"{what}; --full-size keeps it"
        )
    return padded if is_padded else model, remarks


def _handed_on(planned: Planned, earlier: Loaded, later: Loaded) -> tuple[str, tuple[int, ...]]:
    """The axes of each call's result so far, and its shape as NCHW or NCDHW."""
    (name,), (port,) = planned.dtypes, later.model.get_inputs()
    shape, axes = planned.own_shapes[name], planned.outline(name).axes
    first = channels_first(axes_of(port))
    if (
        axes is None
        or len(port.shape or ()) not in (0, len(first))
        or channels_first(axes) != first
    ):
        raise GeometryError(
            f"--then hands on a picture or a volume, but {earlier.path} gives shape {shape} and "
            f"{later.path} takes {port.shape}"
        )
    axes = planned.own_axes(name, axes)
    shape, wanted = arranged_shape(shape, axes, first), channels_of(port)
    if wanted not in (None, shape[1]) and (shape[1], wanted) != (1, 3):
        raise GeometryError(
            f"{earlier.path} gives {shape[1]} channels, but {later.path} takes {wanted}"
        )
    return axes, shape


def planned_network(
    models: Sequence[Loaded], feeds: Mapping[str, Feed], options: argparse.Namespace
) -> tuple[Planned, list[str]]:
    """With remarks for the user. The first of `feeds` is INPUT."""
    (name, first), remarks = next(iter(feeds.items())), list[str]()
    scaled = tuple((key, feed.preparation) for key, feed in feeds.items() if feed.preparation)
    roles = [(key, role) for key, own in scaled for role in own.roles]
    roles += [(name, "mask")] * (first.mask is not None)
    feeds = {**feeds, **{extra_input(key, role): feeds[key].extra(role) for key, role in roles}}
    mask = None if first.mask is None else extra_input(name, "mask")

    def wrapped(loaded: Loaded, shapes: list[Any], what: str, image: Sequence[int]) -> Any:
        """The mask goes inside the padding, so that it is padded with the picture."""
        model = loaded.model
        if loaded.folds:
            remarks.extend([f"the missing pixels of {what} count as 0 in its windows"] * bool(mask))
            return with_idle_input(model, mask) if mask else model
        if mask:
            model, shapes = masked(model, mask), [*shapes, (image[0], 1, *image[2:])]
        if first.picture or options.pad_to_fit or options.full_size:
            model, more = _fit(model, shapes, what, image[2:], options)
            remarks.extend(more)
        return model

    shapes = [tuple(feeds[port.name].values.shape) for port in models[0].model.get_inputs()]
    model = wrapped(models[0], shapes, first.path, first.shape if first.model_axes else ())
    advice = size_advice(models[0], first.shape[2:]) if first.model_axes else None
    try:
        planned = Planned(prepared(model, scaled), feeds, options.precision)
    except GeometryError as error:
        if advice is None:
            raise
        raise GeometryError(f"{error}; {advice}") from None
    remarks += filter(None, [advice or (first.model_axes and norm_advice(models[0]))])
    for earlier, later in itertools.pairwise(models):
        (axes, image), (port,) = _handed_on(planned, earlier, later), later.model.get_inputs()
        taken = image[0], channels_of(port) or image[1], *image[2:]
        shapes = [arranged_shape(taken, channels_first(axes), axes_of(port))]
        model = wrapped(later, shapes, f"the result of {earlier.path}", image)
        planned = planned.of(followed(planned.network, axes, image[1] == 1, model))
    return planned, remarks
