"""One input through a model: check everything, run, and only then put the outputs in place."""

import argparse
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from rowband._cli.arguments import split_name
from rowband._cli.failures import UsageError
from rowband._cli.inputs import Conversion, Feed, make_feed
from rowband._cli.levels import Rendering
from rowband._cli.models import call_keywords, fitted
from rowband._cli.outputs import ArrayOutput, Output
from rowband._cli.pictures import PictureOutput
from rowband._cli.planned import Planned
from rowband._cli.progress import Console, Progress
from rowband._graph.image_ports import channels_of
from rowband._io.zarrs import CHUNK_SIDE
from rowband._requests import scratch_folder
from rowband.io import Image, format_of, open_image
from rowband.machine.sizes import format_bytes

# Fills a target from a source in other processes: (model, source, target, progress).
Spread: TypeAlias = Callable[[Any, Any, Any, Progress], None]


def settings(options: argparse.Namespace) -> tuple[Conversion, Rendering]:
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
    encoding = {
        key: getattr(options, key) for key in ("quality", "compression", "tile", "overviews")
    }
    if options.workers or options.scheduler:
        encoding["tile"] = options.tile or CHUNK_SIDE
    rendering = Rendering(
        output_scale,
        options.denormalise or options.output_range is not None,
        options.denormalise,
        options.depth,
        options.drop_alpha,
        options.keep_gray,
        options.labels,
        encoding,
    )
    if (options.tile or 0) % 16:
        raise UsageError(f"--tile {options.tile} must be a multiple of 16, or 0 for strips")
    return conversion, rendering


def input_paths(options: argparse.Namespace, source: str, names: Sequence[str]) -> dict[str, str]:
    """By name, with INPUT first. That goes to the input that no --input names."""
    further = dict(split_name(text, names) for text in options.further_inputs)
    left = [name for name in names if name not in further]
    if None in further or len(further) < len(options.further_inputs) or len(left) != 1:
        raise UsageError(
            f"the model's inputs are {list(names)}; INPUT is one of them, and each other needs "
            "one --input NAME=FILE"
        )
    return {left[0]: source, **{name: further[name] for name in names if name in further}}


def output_paths(texts: Sequence[str], names: Sequence[str]) -> dict[str, str]:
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
        if target in sources and (options.bands or options.series or options.level):
            raise UsageError(f"{path} would lose the parts that are not used; name another file")


def _check_shared(model: Any, source: Image, target: str, labels: bool) -> None:
    """Other processes can share only arrays that are stored in chunks."""
    if len(model.get_inputs()) > 1 or len(model.get_outputs()) > 1:
        raise UsageError("a cluster runs models with one input and one output")
    if os.path.isfile(source.path) or source.metadata or format_of(target) != "zarr" or labels:
        raise UsageError("a cluster reads and writes plain zarr arrays, as in: in.zarr -o out.zarr")


def _open_first(path: str, port: Any, options: argparse.Namespace, scratch: str | None) -> Image:
    if options.page is not None and path.endswith(".npy"):
        raise UsageError(f"--page is for pictures, but {path} is an array")
    choice = {key: getattr(options, key) for key in ("page", "series", "level")}
    image = open_image(path, bands=options.bands, scratch=scratch, **choice)
    has_alpha = image.metadata and image.metadata.georeference and image.metadata.has_alpha
    # A map of classes has one band, so an alpha that the model does not take becomes its mask.
    if options.labels and has_alpha and channels_of(port) != image.shape[-3]:
        image.close()
        return open_image(path, bands=range(1, image.shape[-3]), scratch=scratch, **choice)
    return image


def _open_inputs(
    paths: Mapping[str, str],
    ports: Mapping[str, Any],
    options: argparse.Namespace,
    scratch: str | None,
    files: contextlib.ExitStack,
) -> dict[str, Image]:
    (first, path), *further = paths.items()
    images = {first: files.enter_context(_open_first(path, ports[first], options, scratch))}
    for name, path in further:
        page = None if path.endswith((".npy", ".zarr", ".zarr/")) else options.page
        images[name] = files.enter_context(open_image(path, page=page, scratch=scratch))
    return images


def _fit(
    model: Any, feeds: Mapping[str, Feed], options: argparse.Namespace
) -> tuple[Any, list[str]]:
    """The model, with a padding around it if INPUT needs one, and what there is to say of that."""
    first = next(iter(feeds.values()))
    if not (first.picture or options.pad_to_fit or options.full_size):
        return model, []
    padded = fitted(model, options.pad_to_fit, options.full_size)
    shapes = [tuple(feeds[port.name].values.shape) for port in model.get_inputs()]
    fit, (height, width), remarks = padded.fit(shapes), first.shape[2:], []
    rows, columns = map(sum, fit.padding)
    if rows or columns:
        remarks.append(
            f"{first.path} is padded from {width}x{height} to {width + columns}x{height + rows} "
            "for the model, and the result is cropped to match"
        )
    if any(fit.border) and not options.full_size:
        remarks.append(
            f"the model loses a border: {fit.border[1]} columns and {fit.border[0]} rows of "
            f"{first.path}; --full-size keeps it"
        )
    return padded if rows or columns else model, remarks


def run_one(
    model: Any,
    sources: Mapping[str, str],
    targets: Mapping[str, str],
    options: argparse.Namespace,
    console: Console,
    spread: Spread | None,
) -> str:
    """Returns a description of what was written."""
    conversion, rendering = settings(options)
    _check_apart(options, list(sources.values()), list(targets.values()))
    ports, target = {port.name: port for port in model.get_inputs()}, next(iter(targets.values()))
    # The output's disk must have room anyway, where the folder for temporary files may be memory.
    folder = os.path.dirname(os.path.realpath(target))
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{target} cannot be written: there is no folder {folder}")
    with contextlib.ExitStack() as files:
        keywords = call_keywords(options, folder)
        images = _open_inputs(sources, ports, options, scratch_folder(keywords["scratch"]), files)
        first = next(iter(images))
        if spread:
            _check_shared(model, images[first], target, options.labels)
        feeds = {
            name: make_feed(
                image, ports[name], conversion if name == first or image.metadata else Conversion()
            )
            for name, image in images.items()
        }
        model, remarks = _fit(model, feeds, options)
        job, outputs = Planned(model, feeds, keywords), dict[str, Output]()
        if job.scratch_bytes:
            size = format_bytes(job.scratch_bytes)
            remarks.append(
                f"up to {size} that do not fit the limit go to scratch in {keywords['scratch']}"
            )
        for name, path in targets.items():
            is_array = format_of(path, images[first].metadata) in ("npy", "zarr")
            kind = ArrayOutput if is_array else PictureOutput
            outputs[name] = kind(path, job.result(name), feeds[first], conversion, rendering)
        if any(output.shows_outlines for output in outputs.values()):
            job.feeds[first] = make_feed(images[first], ports[first], conversion, bleeds=True)
        arrays = {name: output.open(files) for name, output in outputs.items()}
        # These come before the work, which may be long and which they may show to be in vain.
        notes = [note for feed in feeds.values() for note in feed.notes]
        for note in notes + [note for output in outputs.values() for note in output.notes]:
            console.say("warning", note)
        for remark in () if options.quiet else remarks:
            console.say("note", remark)
        if spread:
            spread(model, feeds[first].values, next(iter(arrays.values())), console.progress())
        else:
            job.fill(arrays, console.progress())
        for output in outputs.values():
            output.target.finish()
    for note in (note for output in outputs.values() for note in output.losses()):
        console.say("warning", note)
    return ", ".join(map(str, outputs.values()))
