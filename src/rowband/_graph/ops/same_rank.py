"""The base of operators whose result has its inputs' axes, as NumPy broadcasts them."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rowband._graph.axes import Axes, C, H, N, Sizes, W, completed, padded
from rowband._graph.layouts import Factor, Layout, axes_of, layout_of
from rowband._graph.values import Bands, Op, Placed, Value


def _hull(value: Value) -> Sizes:
    """2 for each axis that the value or an input has, and 1 for the others."""
    shapes = [padded(each.shape, value.rank) for each in (value, *value.inputs)]
    return tuple([1 + any(size != 1 for size in sizes) for sizes in zip(*shapes, strict=True)])


class SameRank(Op):
    """It goes on bands where an input is on them already, or a reader wants it there."""

    # The image axes that its axes are given, when nothing else decides.
    spare_axes: ClassVar[Sequence[int]] = W, H, C, N

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        """Its image, if it can be made with the value and its inputs fitted to this layout."""
        raise NotImplementedError

    def adjusted(self, value: Value, layout: Layout) -> Layout:
        """The layout that it needs, which is close to this one."""
        return layout

    def _completed(self, value: Value, axes: Axes) -> Axes | None:
        return completed(axes, _hull(value), self.spare_axes, value.batch_axes)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        axes = None if own is None else self._completed(value, own)
        return () if axes is None else [(each, axes) for each in value.inputs]

    def _spanning(self, value: Value, layout: Layout) -> Layout | None:
        """With a factor for every axis that the value or an input has. A new axis becomes one that
        the images lack, though the batch only if it is the first; or else a factor of the channels.
        """
        hull, layout = _hull(value), ((),) * (value.rank - len(layout)) + layout
        missing = [place for place, own in enumerate(layout) if not own and hull[place] > 1]
        if not missing:
            return layout
        # A single pixel stays one, with more channels.
        axes = axes_of(layout) if any(layout) or missing[1:] else None
        axes = None if axes is None else self._completed(value, axes)
        found = list(layout)
        if axes is not None and (first := axes[0]) is not None and layout[0]:
            found[0] = (layout[0][0]._replace(axis=first),)  # a flat batch may have given way
        for place in missing:
            shapes = (padded(each.shape, value.rank) for each in (value, *value.inputs))
            size = next(shape[place] for shape in shapes if shape[place] != 1)
            if axes is not None and (axis := axes[place]) is not None and (axis != N or not place):
                found[place] = (Factor(axis, (0,), size),)
            elif type(size) is int:
                found[place] = (Factor(C, (math.inf, place), size),)
            else:
                return None
        return tuple(found)

    def on_demand(self, value: Value, layout: Layout, bands: Bands) -> Placed | None:
        if (spanning := self._spanning(value, layout)) is None:
            return None
        image = self.image(value, layout := self.adjusted(value, spanning), bands)
        return None if image is None else Placed(image, layout)

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        if held := [each for each in value.inputs if each in bands.placed]:
            lead = max(held, key=lambda each: each.size) if held[1:] else held[0]
            return self.on_demand(value, bands.placed[lead].layout, bands)
        axes = bands.wanted.get(value)
        return None if axes is None else self.on_demand(value, layout_of(axes, value.shape), bands)
