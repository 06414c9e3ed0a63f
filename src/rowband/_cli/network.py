"""The one network of a run: the layers that scale its inputs, and its models, padded to fit."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rowband._cli.inputs import Feed
from rowband._cli.models import Loaded, fitted
from rowband._cli.planned import Planned
from rowband._cli.steps import extra_input, followed, prepared
from rowband._graph.image_ports import axes_of, channels_of
from rowband._io.arrays import arranged_shape
from rowband.machine.errors import GeometryError


def _fit(
    model: Any, shapes: Sequence[Any], what: str, size: Sequence[int], options: argparse.Namespace
) -> tuple[Any, list[str]]:
    """The model, with a padding around it if need be, and what there is to say of that."""
    padded = fitted(model, options.pad_to_fit, options.full_size)
    fit, (height, width), remarks = padded.fit(shapes), size, []
    rows, columns = map(sum, fit.padding)
    if rows or columns:
        remarks.append(
            f"{what} is padded from {width}x{height} to {width + columns}x{height + rows} "
            "for the model, and the result is cropped to match"
        )
    if any(fit.border) and not options.full_size:
        remarks.append(
            f"the model loses a border: {fit.border[1]} columns and {fit.border[0]} rows of "
            f"{what}; --full-size keeps it"
        )
    return padded if rows or columns else model, remarks


def _handed_on(planned: Planned, earlier: Loaded, later: Loaded) -> tuple[str, tuple[int, ...]]:
    """The axes of each call's result so far, and its shape as NCHW."""
    (name,), (port,) = planned.dtypes, later.model.get_inputs()
    shape, axes = planned.own_shapes[name], planned.outline(name).axes
    if axes is None or len(port.shape or ()) not in (0, 4):
        raise GeometryError(
            f"--then hands on a picture, but {earlier.path} gives shape {shape} and {later.path} "
            f"takes {port.shape}"
        )
    axes = planned.own_axes(name, axes)
    shape, wanted = arranged_shape(shape, axes, "NCHW"), channels_of(port)
    if wanted not in (None, shape[1]) and (shape[1], wanted) != (1, 3):
        raise GeometryError(
            f"{earlier.path} gives {shape[1]} channels, but {later.path} takes {wanted}"
        )
    return axes, shape


def planned_network(
    models: Sequence[Loaded], feeds: Mapping[str, Feed], options: argparse.Namespace
) -> tuple[Planned, list[str]]:
    """With remarks for the user. The first of `feeds` is INPUT."""
    first, model, remarks = next(iter(feeds.values())), models[0].model, list[str]()
    fits = first.picture or options.pad_to_fit or options.full_size
    if fits:
        shapes = [tuple(feeds[port.name].values.shape) for port in model.get_inputs()]
        model, remarks = _fit(model, shapes, first.path, first.shape[2:], options)
    scaled = tuple((name, feed.preparation) for name, feed in feeds.items() if feed.preparation)
    extras = {
        extra_input(name, role): feeds[name].extra(role)
        for name, own in scaled
        for role in own.roles
    }
    planned = Planned(prepared(model, scaled), {**feeds, **extras}, options.precision)
    for earlier, later in itertools.pairwise(models):
        axes, (images, channels, *size) = _handed_on(planned, earlier, later)
        model, (port,) = later.model, later.model.get_inputs()
        if fits:
            shape = arranged_shape(
                (images, channels_of(port) or channels, *size), "NCHW", axes_of(port)
            )
            model, more = _fit(model, [shape], f"the result of {earlier.path}", size, options)
            remarks += more
        planned = planned.of(followed(planned.network, axes, channels == 1, model))
    return planned, remarks
