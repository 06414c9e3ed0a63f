"""The base of operators whose result has its inputs' axes, as NumPy broadcasts them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from rowband._graph.axes import Axes, C, H, N, W, completed, padded
from rowband._graph.values import Op, Placed, Value

if TYPE_CHECKING:
    from rowband._graph.passes.banding import Banding


class SameRank(Op):
    """It goes on bands where an input is on them already, or a reader wants it there."""

    # The image axes that its axes are given, when nothing else decides.
    spare_axes: ClassVar[Sequence[int]] = W, H, C, N

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        """Its image, if it can be made with the value and its inputs on these axes."""
        raise NotImplementedError

    def _spanning(self, value: Value, axes: Axes) -> Axes | None:
        """Axes that serve a value and its inputs, from those of one of them."""
        shapes = (padded(each.shape, value.rank) for each in (value, *value.inputs))
        hull = (1 + any(size != 1 for size in sizes) for sizes in zip(*shapes, strict=True))
        return completed(axes, tuple(hull), self.spare_axes)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        axes = None if own is None else self._spanning(value, own)
        return () if axes is None else [(each, axes) for each in value.inputs]

    def on_bands(self, value: Value, bands: "Banding") -> Placed | None:
        held = [each for each in value.inputs if each in bands.placed]
        lead = max(held, key=lambda each: each.size) if held[1:] else next(iter(held), None)
        axes = bands.placed[lead].axes if lead else bands.wanted.get(value)
        if axes is None or (axes := self._spanning(value, axes)) is None:
            return None
        image = self.image(value, axes, bands)
        return None if image is None else Placed(image, axes)
