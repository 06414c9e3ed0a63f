"""Layers that choose, reorder or combine the channels of each pixel."""

from collections.abc import Sequence

import numpy as np

from rowband._calls.arguments import one_of, whole
from rowband._graph.axes import C
from rowband._graph.ops.reductions import reduce
from rowband._graph.rearranging import selected
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops.channels import Across, Select


class SelectChannels(Layer):
    """The channels at these places, counted from 0, in this order."""

    _kind = "select"

    def __init__(self, channels: Sequence[int], *, name: str | None = None) -> None:
        places = [whole(place, f"{self._label(name)}: a channel", 0) for place in channels]
        if not places:
            raise GeometryError(f"{self._label(name)}: channels must not be empty")
        op, table = Select(max(places) + 1, len(places)), np.array(places, np.int32)
        self._define(op, Parameters(places=table), name, channels=tuple(places))


class ChannelShuffle(Layer):
    """One channel from each group in turn."""

    _kind = "channel_shuffle"

    def __init__(self, groups: int, *, name: str | None = None) -> None:
        groups = whole(groups, f"{self._label(name)}: groups")

        def build(x: Value) -> Value:
            if x.shape[C] % groups:
                raise GeometryError(f"groups={groups} must divide the {x.shape[C]} channels")
            return selected("", x, np.arange(int(x.shape[C])).reshape(groups, -1).T.ravel())

        self._compose(build, name, groups=groups)


class ReduceChannels(Layer):
    """The "sum", "mean" or "max" of each pixel's channels, as an image of one channel."""

    _kind = "reduce_channels"

    def __init__(self, mode: str, *, name: str | None = None) -> None:
        one_of(mode, f"{self._label(name)}: mode", ("sum", "mean", "max"))
        self._compose(lambda x: reduce(x, mode, [C]), name, lambda _: 1, mode=mode)


class ArgMax(Layer):
    """The place of each pixel's largest channel, from 0, as an image of one channel.

    As in NumPy, it is the first of equal ones, and NaN counts as the largest.
    """

    _kind = "argmax"

    def __init__(self, *, name: str | None = None) -> None:
        self._define(Across(self._kind), Parameters(), name)
