"""One input through a model: check everything, run, and only then put the outputs in place."""

import argparse
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from rowband._cli.arguments import split_name
from rowband._cli.failures import UsageError
from rowband._cli.guards import Watch, check_not_nested, check_spared, identity
from rowband._cli.inputs import Conversion, Feed, make_feed
from rowband._cli.levels import Rendering
from rowband._cli.models import call_keywords, fitted, last_step, model_files
from rowband._cli.outputs import ArrayOutput, Output
from rowband._cli.pictures import PictureOutput
from rowband._cli.planned import Planned
from rowband._cli.progress import Console, Progress
from rowband._cli.scales import MisjudgedError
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
        options.output_range is not None,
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


def _check_apart(
    options: argparse.Namespace, model: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """On request an output may replace an input, since that happens last, and in one step."""
    for index, path in enumerate(outputs):
        if identity(path) in map(identity, outputs[:index]):
            raise UsageError(f"{path} is given twice; name another file")
        check_not_nested(path, [*inputs, *outputs[:index]])
    written = outputs
    check_spared(written, model_files(options.model, model), "name another file")
    if isinstance(options.page, int):
        check_spared(written, inputs, "its other pages would be lost, so name another file")
    if options.bands or options.series or options.level:
        check_spared(written, inputs, "the parts not used would be lost, so name another file")
    if not options.overwrite:
        check_spared(written, inputs, "name another file, or give --overwrite")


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


def _write(
    job: Planned,
    outputs: Mapping[str, Output],
    fill: Callable[[Mapping[str, Any]], None],
    watch: Watch,
    console: Console,
) -> None:
    with contextlib.ExitStack() as files:
        arrays = {name: output.open(files) for name, output in outputs.items()}
        # These come before the work, which may be long and which they may show to be in vain.
        notes = [note for feed in job.feeds.values() for note in feed.notes]
        for note in notes + [note for output in outputs.values() for note in output.notes]:
            console.say("warning", note)
        fill(arrays)
        notes = [note for output in outputs.values() for note in output.review()]
        for output in outputs.values():
            output.target.finish()
        watch.check()
    for note in notes:
        console.say("warning", note)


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
    ports, target = {port.name: port for port in model.get_inputs()}, next(iter(targets.values()))
    # The output's disk must have room anyway, where the folder for temporary files may be memory.
    folder = os.path.dirname(os.path.realpath(target))
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{target} cannot be written: there is no folder {folder}")
    with Watch() as watch, contextlib.ExitStack() as files:
        watch.add(sources.values())
        keywords = call_keywords(options, folder)
        images = _open_inputs(sources, ports, options, scratch_folder(keywords["scratch"]), files)
        watch.add(read := [image.path for image in images.values()])
        _check_apart(options, model, read, list(targets.values()))
        first = next(iter(images))
        if spread:
            _check_shared(model, images[first], target, options.labels)
        feeds = {
            name: make_feed(
                image, ports[name], conversion if name == first or image.metadata else Conversion()
            )
            for name, image in images.items()
        }
        last_steps = {name: last_step(model, name) for name in targets}
        model, remarks = _fit(model, feeds, options)
        job, verdicts = Planned(model, feeds, keywords), dict[str, bool]()
        if job.scratch_bytes:
            size = format_bytes(job.scratch_bytes)
            remarks.append(
                f"up to {size} that do not fit the limit go to scratch in {keywords['scratch']}"
            )

        def fill(arrays: Mapping[str, Any]) -> None:
            for remark in () if options.quiet else remarks:
                console.say("note", remark)
            if spread:
                spread(model, feeds[first].values, next(iter(arrays.values())), console.progress())
            else:
                job.fill(arrays, console.progress())

        while True:
            outputs = dict[str, Output]()
            for name, path in targets.items():
                said = path, job.result(name, last_steps[name]), feeds[first], conversion, rendering
                if format_of(path, images[first].metadata) in ("npy", "zarr"):
                    outputs[name] = ArrayOutput(*said)
                else:
                    outputs[name] = PictureOutput(*said, is_picture=verdicts.get(path))
            if any(output.shows_outlines for output in outputs.values()):
                job.feeds[first] = make_feed(images[first], ports[first], conversion, bleeds=True)
            try:
                _write(job, outputs, fill, watch, console)
                return ", ".join(map(str, outputs.values()))
            except MisjudgedError as error:
                verdicts[error.path] = error.is_picture
