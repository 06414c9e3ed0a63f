"""A model planned for its inputs. Large images are streamed, and all else is held."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowband._cli.inputs import Feed
from rowband._cli.outputs import Result
from rowband._cli.progress import Progress
from rowband._io.arrays import Lazy, item
from rowband.machine.errors import RowbandError
from rowband.planner.schedule.schedules import Schedule

# Up to this size, inputs and results are simply held, which spares the windows' overlaps.
_HELD_BYTES = 16 << 20


def _float_bytes(*shapes: Sequence[int]) -> int:
    return 4 * sum(map(math.prod, shapes))


def _for_planning(feed: Feed, dtype: np.dtype[Any]) -> Any:
    """A shape, or the values of a small array, since they may decide other shapes."""
    is_small = feed.model_axes is None and _float_bytes(feed.values.shape) <= _HELD_BYTES
    if not is_small:
        return feed.values.shape
    # plan() takes integers for a shape, unless the input is one of integers.
    return np.asarray(feed.values[...], dtype if dtype.kind == "f" else None)


def _is_one_pass(plan: Any) -> bool:
    """Whether it all runs in bands, where the images of a batch never meet."""
    return len(plan._parts) == 1 and isinstance(plan._parts[0], Schedule)


class Planned:
    """The planes of a picture are run one by one, unless a batch is known to give the same."""

    def __init__(self, model: Any, feeds: Mapping[str, Feed], keywords: Mapping[str, Any]) -> None:
        """The first of `feeds` is INPUT."""
        self.model, self.feeds, self.keywords = model, dict(feeds), keywords
        self._dtypes = {port.name: port.dtype for port in model.get_outputs()}
        ports = {port.name: port for port in model.get_inputs()}
        self._described = {name: _for_planning(feeds[name], ports[name].dtype) for name in ports}
        name, first = next(iter(feeds.items()))
        self._calls, self._dealt = 1, list[str]()
        if first.picture and (count := first.shape[0]) > 1:
            batch = (ports[name].shape or [None])[0]
            if batch != count and (batch == 1 or first.picture.metadata.stack):
                self._deal(count)
        # Streaming needs the more memory, so a limit that an error suggests serves both ways.
        plan = model.plan(self._described, **keywords, streamed=True)
        self._own_shapes, self.scratch_bytes = plan.output_shapes, plan.scratch_bytes
        inputs = (np.shape(d) if isinstance(d, np.ndarray) else d for d in self._described.values())
        size_bytes = _float_bytes(*inputs, *self._own_shapes.values())
        self._streamed = size_bytes > min(_HELD_BYTES, keywords["memory_limit"] or math.inf)

    def _unlimited_plan(self, described: Mapping[str, Any]) -> Any:
        try:
            return self.model.plan(described, **{**self.keywords, "memory_limit": None})
        except RowbandError:
            return None

    def _deal(self, count: int) -> None:
        """One call can follow chunks that span planes, and so is preferred."""
        images = {name: feed for name, feed in self.feeds.items() if feed.model_axes}
        dealt = [name for name, feed in images.items() if feed.shape[0] == count]
        plan = self._unlimited_plan(self._described)
        if plan and _is_one_pass(plan) and all(s[0] == count for s in plan.output_shapes.values()):
            return
        self._calls, self._dealt = count, dealt
        self._described |= {name: (1, *self._described[name][1:]) for name in dealt}

    def _stacked(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of all calls' results: along their batch, or along a new axis if they have none."""
        if self._calls == 1:
            return tuple(shape)
        return self._calls, *shape[tuple(shape[:1]) == (1,) :]

    def _probe(self, output: str, rows: int, columns: int) -> tuple[int, ...] | None:
        described = dict(self._described)
        for name, feed in self.feeds.items():
            if feed.model_axes:
                more = [{"H": rows, "W": columns}.get(axis, 0) for axis in feed.model_axes]
                described[name] = tuple(map(sum, zip(described[name], more, strict=True)))
        plan = self._unlimited_plan(described)
        return plan and self._stacked(plan.output_shapes[output])

    def result(self, output: str, last_step: str | None) -> Result:
        shape = self._stacked(self._own_shapes[output])
        probe = functools.partial(self._probe, output)
        return Result(shape, self._dtypes[output], probe, last_step)

    def _call(
        self, inputs: Mapping[str, Any], arrays: Mapping[str, Any], progress: Progress
    ) -> None:
        if self._streamed:
            unwanted = {
                name: Lazy(shape, self._dtypes[name], write=lambda *_: None)
                for name, shape in self._own_shapes.items()
            }
            self.model(inputs, **self.keywords, out={**unwanted, **arrays}, progress=progress)
            return
        held = {name: np.asarray(values[...]) for name, values in inputs.items()}
        results = self.model(held, **self.keywords, progress=progress)
        for name, result in zip(
            self._dtypes, results if len(self._dtypes) > 1 else [results], strict=True
        ):
            if name in arrays:
                arrays[name][...] = result

    def fill(self, arrays: Mapping[str, Any], progress: Progress) -> None:
        """`arrays` are those of the results that are wanted, by name."""
        inputs = {name: feed.values for name, feed in self.feeds.items()}
        if self._calls == 1:
            self._call(inputs, arrays, progress)
            return

        def report(done: int, total: int) -> None:
            if progress:
                progress(index * total + done, self._calls * total)

        for index in range(self._calls):
            planes = {name: item(inputs[name], index, keeps_axis=True) for name in self._dealt}
            places = {
                name: item(array, index, len(array.shape) == len(self._own_shapes[name]))
                for name, array in arrays.items()
            }
            self._call(inputs | planes, places, progress and report)
