"""`rowband run`: check everything, run, and only then put the outputs in place."""

import argparse
import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rowband._cli.arguments import split_name
from rowband._cli.failures import UsageError, one_line
from rowband._cli.feeding import Conversion, Feed, make_feed
from rowband._cli.lazy import Array, Lazy
from rowband._cli.picture import Picture
from rowband._cli.ports import dtype_of, load_model
from rowband._cli.progress import Progress, progress_bar
from rowband._cli.reading import open_input
from rowband._cli.staging import Staged
from rowband._cli.storing import Output, Rendering, kind_of
from rowband.machine.errors import RowbandError
from rowband.planner.report.text import format_seconds

# Fills a target from a source in other processes: (model, source, target, progress).
Spread: TypeAlias = Callable[[Any, Any, Any, Progress], None]

# Up to this size, inputs and results are simply held, which spares the windows' overlaps.
_HELD_BYTES = 16 << 20


def _settings(options: argparse.Namespace) -> tuple[Conversion, Rendering]:
    scale, output_scale = tuple(options.range), tuple(options.output_range or options.range)
    for name, (black, white) in (("--range", scale), ("--output-range", output_scale)):
        if black == white:
            raise UsageError(f"{name} {black:g} {white:g}: black and white must differ")
    conversion = Conversion(
        scale,
        options.white,
        options.mean,
        options.std,
        options.bgr,
        options.gray,
        options.channels_last,
    )
    rendering = Rendering(
        output_scale, options.denormalise, options.depth, options.drop_alpha, options.quality
    )
    return conversion, rendering


def _input_paths(options: argparse.Namespace, names: Sequence[str]) -> dict[str, str]:
    """By name, with INPUT first. That goes to the input that no --input names."""
    further = dict(split_name(text, names) for text in options.further_inputs)
    left = [name for name in names if name not in further]
    if None in further or len(further) < len(options.further_inputs) or len(left) != 1:
        raise UsageError(
            f"the model's inputs are {list(names)}; INPUT is one of them, and each other needs "
            "one --input NAME=FILE"
        )
    return {left[0]: options.input, **{name: further[name] for name in names if name in further}}


def _output_paths(texts: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    pairs = [split_name(text, names) for text in texts]
    if len(pairs) == len(names) and all(name is None for name, _ in pairs):
        pairs = list(zip(names, texts, strict=True))
    paths = {name: path for name, path in pairs if name is not None}
    if len(paths) < len(pairs):
        raise UsageError(
            f"the model's outputs are {list(names)}; give one -o NAME=FILE for each that you want"
        )
    return paths


def _holds(folder: str, path: str) -> bool:
    return path.startswith(folder + os.sep)


def _check_apart(
    options: argparse.Namespace, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """An output may replace an input, since that happens last, and in one step."""
    sources = [os.path.realpath(path) for path in (options.model, *inputs)]
    targets = [os.path.realpath(path) for path in outputs]
    for index, (path, target) in enumerate(zip(outputs, targets, strict=True)):
        others = sources + targets[:index]
        if target in (sources[0], *targets[:index]):
            raise UsageError(f"{path} is given twice; name another file")
        if any(_holds(target, other) or _holds(other, target) for other in others):
            raise UsageError(f"{path} holds, or lies inside, another file of this run")
        if target in sources and isinstance(options.page, int):
            raise UsageError(f"{path} would lose its other pages; name another file")


def _check_shared(model: Any, source: str, target: str) -> None:
    """Other processes can share only arrays that are stored in chunks."""
    if len(model.get_inputs()) > 1 or len(model.get_outputs()) > 1:
        raise UsageError("a cluster runs models with one input and one output")
    if os.path.isfile(source) or kind_of(target, None) != "zarr":
        raise UsageError("a cluster reads and writes zarr arrays, as in: in.zarr -o out.zarr")


def _open_feeds(
    paths: Mapping[str, str],
    model: Any,
    conversion: Conversion,
    page: int | str | None,
    files: contextlib.ExitStack,
) -> dict[str, Feed]:
    ports, feeds = {port.name: port for port in model.get_inputs()}, {}
    for index, (name, path) in enumerate(paths.items()):
        opened = open_input(path, page, files)
        converted = index == 0 or isinstance(opened, Picture)
        if index == 0 and page is not None and not isinstance(opened, Picture):
            raise UsageError(f"--page is for pictures, but {path} is an array")
        own = conversion if converted else Conversion()
        feeds[name] = make_feed(path, opened, ports[name], own)
    return feeds


def _float_bytes(*shapes: Sequence[int]) -> int:
    return 4 * sum(map(math.prod, shapes))


def _for_planning(feed: Feed, dtype: np.dtype[Any]) -> Any:
    """A shape, or the values of a small array, since they may decide other shapes."""
    is_small = feed.model_axes is None and _float_bytes(feed.values.shape) <= _HELD_BYTES
    if not is_small:
        return feed.values.shape
    # plan() takes integers for a shape, unless the input is one of integers.
    return np.asarray(feed.values[...], dtype if dtype.kind == "f" else None)


class _Job:
    """A model and its inputs, planned. Large images are streamed, and all else is held."""

    def __init__(self, model: Any, feeds: Mapping[str, Feed], options: argparse.Namespace) -> None:
        self.model, self.feeds = model, feeds
        self.limits = {"threads": options.threads, "memory_limit": options.memory_limit}
        self.dtypes = {port.name: dtype_of(port) for port in model.get_outputs()}
        # Streaming needs the more memory, so a limit that an error suggests serves both ways.
        self._described = described = {
            port.name: _for_planning(feeds[port.name], dtype_of(port))
            for port in model.get_inputs()
        }
        self.shapes = model.plan(described, **self.limits, streamed=True).output_shapes
        shapes = *(feed.values.shape for feed in feeds.values()), *self.shapes.values()
        self.streamed = _float_bytes(*shapes) > min(_HELD_BYTES, options.memory_limit or math.inf)

    def probe(self, output: str, rows: int, columns: int) -> tuple[int, ...] | None:
        described = dict(self._described)
        for name, feed in self.feeds.items():
            if feed.model_axes:
                more = [{"H": rows, "W": columns}.get(axis, 0) for axis in feed.model_axes]
                described[name] = tuple(map(sum, zip(feed.values.shape, more, strict=True)))
        try:
            return tuple(self.model.plan(described, streamed=True).output_shapes[output])
        except RowbandError:
            return None

    def results(self, shown: bool) -> dict[str, Array]:
        inputs = {name: np.asarray(feed.values[...]) for name, feed in self.feeds.items()}
        with progress_bar(shown) as progress:
            results = self.model(inputs, **self.limits, progress=progress)
        return dict(zip(self.dtypes, results if len(self.dtypes) > 1 else [results], strict=True))

    def stream(self, arrays: Mapping[str, Any], shown: bool) -> None:
        unwanted = {
            name: Lazy(shape, self.dtypes[name], write=lambda *_: None)
            for name, shape in self.shapes.items()
        }
        inputs = {name: feed.values for name, feed in self.feeds.items()}
        with progress_bar(shown) as progress:
            self.model(inputs, **self.limits, out={**unwanted, **arrays}, progress=progress)


def _warn(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"rowband: warning: {one_line(note)}", file=sys.stderr)


def run(options: argparse.Namespace, spread: Spread | None = None) -> None:
    start = time.perf_counter()
    conversion, rendering = _settings(options)
    for text in options.outputs:
        kind_of(text, rendering.depth)
    model = load_model(options.model)
    sources = _input_paths(options, [port.name for port in model.get_inputs()])
    targets = _output_paths(options.outputs, [port.name for port in model.get_outputs()])
    _check_apart(options, list(sources.values()), list(targets.values()))
    if spread:
        _check_shared(model, options.input, options.outputs[0])
    shown = (
        sys.stderr.isatty() and not options.quiet if options.progress is None else options.progress
    )

    with contextlib.ExitStack() as files:
        staged = {
            name: files.enter_context(Staged(path, kind_of(path, None) == "zarr"))
            for name, path in targets.items()
        }
        feeds = _open_feeds(sources, model, conversion, options.page, files)
        job, first = _Job(model, feeds, options), next(iter(feeds.values()))
        outputs = {
            name: Output(
                path,
                job.shapes[name],
                job.dtypes[name],
                first,
                conversion,
                rendering,
                functools.partial(job.probe, name),
            )
            for name, path in targets.items()
        }
        with contextlib.ExitStack() as unfinished:
            arrays = {}
            for name, output in outputs.items():
                unfinished.enter_context(staged[name].writing())
                arrays[name] = unfinished.enter_context(output.open(staged[name].temporary))
            # These come before the work, which may be long and which they may show to be in vain.
            _warn([note for feed in feeds.values() for note in feed.notes])
            _warn([note for output in outputs.values() for note in output.notes])
            if spread:
                with progress_bar(shown) as progress:
                    spread(model, first.values, next(iter(arrays.values())), progress)
            elif job.streamed:
                job.stream(arrays, shown)
            else:
                results = job.results(shown)
                for name, array in arrays.items():
                    array[...] = results[name]
        for place in staged.values():
            place.flush()
        for place in staged.values():
            place.commit()

    _warn([note for output in outputs.values() for note in output.losses()])
    if not options.quiet:
        written = ", ".join(map(str, outputs.values()))
        print(one_line(f"wrote {written} in {format_seconds(time.perf_counter() - start)}"))
