"""A network that is run on overlapping windows, whose results are blended."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._calls.arguments import Ints, one_of, real, whole
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband._layers.operator import Operator
from rowband._layers.tensors import Composite
from rowband.engine.weights import Parameters
from rowband.machine.caching import LRU
from rowband.machine.errors import GeometryError
from rowband.planner.windows import CONVENTIONS

_MOST_KEPT = 4  # numbers of channels for which the networks stay planned


def _listed(value: Any) -> list[Any] | None:
    is_list = isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim
    )
    return list(value) if is_list else None


def _nets(given: Any, label: str) -> list[Operator]:
    nets = list(given) if isinstance(given, list | tuple) else [given]
    if not nets:
        raise GeometryError(f"{label}: net must not be an empty list")
    for net in nets:
        if not isinstance(net, Operator):
            raise TypeError(
                f"{label}: net must be a layer or a model, or a list of them, not "
                f"{type(net).__name__}; see load() and from_torch()"
            )
        body = net._session.compiler.body
        if len(body.inputs) != 1 or len(body.output_names) != 1:
            raise GeometryError(
                f"{label}: net must have one input and one output, not "
                f"{[port.name for port in body.inputs]} and {list(body.output_names)}"
            )
    return nets


class SlidingWindow(Layer):
    """`net` on overlapping windows of the size `patch`, with their results blended.

    `net` is a layer or a model, or a list of them whose results are averaged. `overlap` is a
    fraction of the patch, for all axes or for each. `blend` is "gaussian" or "constant". `mirror`
    lists spatial axes, from 0, and every combination of their flips is averaged. `convention` is
    "monai" or "nnunet": whose way of placing and weighing the windows to follow.
    """

    _kind = "sliding_window"

    def __init__(
        self,
        net: Operator | Sequence[Operator],
        patch: Ints,
        overlap: float | Sequence[float] = 0.5,
        blend: str = "gaussian",
        mirror: Sequence[int] = (),
        convention: str = "monai",
        *,
        name: str | None = None,
    ) -> None:
        # These are imported when they are wanted, since most programs have no windows.
        from rowband._session.sliding import Style
        from rowband._session.windows import slid

        label = self._label(name)
        nets = _nets(net, label)
        sessions = [each._session for each in nets]
        if (sides := _listed(patch)) is None:
            sides = [patch] * (3 if len(sessions[0].compiler.body.inputs[0].shape) == 5 else 2)
        if (count := len(sides)) not in (2, 3):
            raise GeometryError(
                f"{label}: patch={patch!r} must be (height, width) or (depth, height, width)"
            )
        listed = _listed(overlap)
        shares = [
            real(n, f"{label}: overlap") for n in ([overlap] * count if listed is None else listed)
        ]
        if len(shares) != count or not all(0 <= share < 1 for share in shares):
            raise GeometryError(
                f"{label}: overlap={overlap!r} must be at least 0 and less than 1: one number, or "
                f"one for each of the {count} axes"
            )
        if (listed := _listed(mirror)) is None:
            raise TypeError(f"{label}: mirror must list axes, as (0, 1) does, not be {mirror!r}")
        axes = sorted(whole(axis, f"{label}: an axis of mirror", 0, count - 1) for axis in listed)
        if len(set(axes)) < len(axes):
            raise GeometryError(f"{label}: mirror={mirror!r} repeats an axis")
        style = Style(
            tuple(whole(side, f"{label}: patch") for side in sides),
            tuple(shares),
            one_of(blend, f"{label}: blend", ("gaussian", "constant")),
            tuple(axes),
            one_of(convention, f"{label}: convention", list(CONVENTIONS)),
        )
        kept, self._spatial_axes = LRU[int, Any](_MOST_KEPT), count

        def build(inputs: Sequence[Value], *_: Any) -> list[Value]:
            return [slid(inputs[0], sessions, style, kept)]

        given = nets if len(nets) > 1 else nets[0]
        self._define(Composite(build), Parameters(), name, net=given, **style._asdict())
