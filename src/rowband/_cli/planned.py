"""A network with its inputs. Large images are streamed, and all else is held."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowband._cli.inputs import Feed
from rowband._cli.outline import Outline
from rowband._cli.progress import Progress
from rowband._graph.passes.pipelines import Pipeline
from rowband._io.arrays import Lazy, item
from rowband.machine.errors import RowbandError
from rowband.planner.plan import Plan

# Up to this size, inputs and results are simply held, which spares the windows' overlaps.
_HELD_BYTES = 16 << 20


def _float_bytes(*shapes: Sequence[int]) -> int:
    return 4 * sum(map(math.prod, shapes))


def _for_planning(feed: Feed, dtype: np.dtype[Any]) -> Any:
    """A shape, or the values of a small array, since they may decide other shapes."""
    is_small = not feed.has_images and _float_bytes(feed.values.shape) <= _HELD_BYTES
    if not is_small:
        return feed.values.shape
    # plan() takes integers for a shape, unless the input is one of integers.
    return np.asarray(feed.values[...], dtype if dtype.kind == "f" else None)


class Planned:
    """The planes of a picture are run one by one, unless a batch is known to give the same."""

    def __init__(
        self, network: Any, feeds: Mapping[str, Feed], precision: str | None, calls: int = 0
    ) -> None:
        """The first of `feeds` is INPUT. `calls` is the number of its planes, if they are dealt."""
        self.network, self.feeds, self._precision = network, dict(feeds), precision
        self.dtypes = {port.name: port.dtype for port in network.get_outputs()}
        ports = {port.name: port for port in network.get_inputs()}
        self._described = {name: _for_planning(feeds[name], ports[name].dtype) for name in ports}
        name, first = next(iter(feeds.items()))
        self.calls = 1
        self.profiles: list[Plan] | None = None  # given a list, the first call adds its own
        if first.picture and (count := first.shape[0]) > 1:
            batch = (ports[name].shape or [None])[0]
            is_apart = batch != count and (batch == 1 or first.picture.metadata.stack)
            # One call can follow chunks that span planes, and so is preferred.
            if calls > 1 or (is_apart and not self._is_one_pass(count)):
                self.calls = count
        self._dealt = [
            name
            for name, feed in feeds.items()
            if feed.has_images and feed.values.shape[0] == self.calls > 1
        ]
        self._described |= {name: (1, *self._described[name][1:]) for name in self._dealt}
        self.own_shapes = self._shapes(self._described)

    def of(self, network: Any) -> "Planned":
        """Of a network that goes on from this one."""
        return Planned(network, self.feeds, self._precision, self.calls)

    def _shapes(self, described: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        sized, _ = self.network._session.sized(described, False, self._precision)
        return dict(sized.shapes(sized.partition.outputs))

    def _is_one_pass(self, count: int) -> bool:
        """Whether it all runs in bands, where the images of a batch never meet."""
        try:
            sized, signature = self.network._session.sized(self._described, False, self._precision)
        except RowbandError:
            return False
        parts, shapes = sized.partition.parts, sized.shapes(sized.partition.outputs).values()
        is_one = len(parts) == 1 and isinstance(parts[0], Pipeline) and not signature.turns
        return is_one and all(shape[:1] == (count,) for shape in shapes)

    def _stacked(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of all calls' results: along their batch, or along a new axis if they have none."""
        if self.calls == 1:
            return tuple(shape)
        return self.calls, *shape[tuple(shape[:1]) == (1,) :]

    def _probe(self, output: str, growth: int) -> tuple[int, ...] | None:
        described = dict(self._described)
        for name, feed in self.feeds.items():
            if feed.model_axes:
                more = [growth * (axis in "DHW") for axis in feed.model_axes]
                described[name] = tuple(map(sum, zip(described[name], more, strict=True)))
        try:
            return self._stacked(self._shapes(described)[output])
        except RowbandError:
            return None

    def shape(self, output: str) -> tuple[int, ...]:
        return self._stacked(self.own_shapes[output])

    def outline(self, output: str) -> Outline:
        first, probe = next(iter(self.feeds.values())), functools.partial(self._probe, output)
        image = first.shape if first.model_axes else None
        return Outline(self.shape(output), image, first.model_axes or "NCHW", probe)

    def own_axes(self, output: str, axes: str) -> str:
        """Of one call's result, from those of all together."""
        return axes[len(axes) - len(self.own_shapes[output]) :]

    def plan(self, keywords: Mapping[str, Any]) -> Plan:
        """Of each call. Streaming needs the more memory, so a suggested limit serves both ways."""
        plan: Plan = self.network.plan(self._described, **keywords, streamed=True)
        return plan

    def held_bytes(self, memory_limit: int | None) -> int:
        """Of a call's inputs and results, or 0 if they are streamed."""
        inputs = (np.shape(d) if isinstance(d, np.ndarray) else d for d in self._described.values())
        size_bytes = _float_bytes(*inputs, *self.own_shapes.values())
        return size_bytes * (size_bytes <= min(_HELD_BYTES, memory_limit or math.inf))

    def _call(
        self, inputs: Mapping[str, Any], arrays: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> None:
        is_timed = self.profiles is not None and not self.profiles
        if is_timed or not self.held_bytes(keywords["memory_limit"]):
            unwanted = {
                name: Lazy(shape, self.dtypes[name], write=lambda *_: None)
                for name, shape in self.own_shapes.items()
            }
            call = self.network.profile if is_timed else self.network
            made = call(inputs, **keywords, out={**unwanted, **arrays})
            self.profiles = [made] if is_timed else self.profiles
            return
        held = {name: np.asarray(values[...]) for name, values in inputs.items()}
        results = self.network(held, **keywords)
        for name, result in zip(
            self.dtypes, results if len(self.dtypes) > 1 else [results], strict=True
        ):
            if name in arrays:
                arrays[name][...] = result

    def fill(
        self, arrays: Mapping[str, Any], keywords: Mapping[str, Any], progress: Progress
    ) -> None:
        """`arrays` are those of the results that are wanted, by name."""
        inputs = {name: feed.values for name, feed in self.feeds.items()}
        if self.calls == 1:
            self._call(inputs, arrays, {**keywords, "progress": progress})
            return

        def report(done: int, total: int) -> None:
            if progress:
                progress(index * total + done, self.calls * total)

        for index in range(self.calls):
            planes = {name: item(inputs[name], index, keeps_axis=True) for name in self._dealt}
            places = {
                name: item(array, index, len(array.shape) == len(self.own_shapes[name]))
                for name, array in arrays.items()
            }
            self._call(inputs | planes, places, {**keywords, "progress": progress and report})
