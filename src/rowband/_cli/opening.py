"""Which file goes to which of a model's inputs and outputs, and opening the inputs."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rowband._cli.arguments import split_name
from rowband._cli.failures import UsageError
from rowband._cli.settings import Finishing
from rowband._cli.steps import scores_output
from rowband._graph.image_ports import axes_of, channels_of
from rowband.io import Image, open_image


def further_paths(options: argparse.Namespace, names: Sequence[str]) -> tuple[str, dict[str, str]]:
    """INPUT's input, which is the one that no --input names, and the files of the others."""
    further = dict(split_name(text, names) for text in options.further_inputs)
    left = [name for name in names if name not in further]
    if None in further or len(further) < len(options.further_inputs) or len(left) != 1:
        raise UsageError(
            f"the model's inputs are {list(names)}; INPUT is one of them, and each other needs "
            "one --input NAME=FILE"
        )
    return left[0], {name: further[name] for name in names if name in further}


def output_paths(options: argparse.Namespace, names: Sequence[str]) -> dict[str, str]:
    pairs = [split_name(text, names) for text in options.outputs]
    if len(pairs) == len(names) and all(name is None for name, _ in pairs):
        pairs = list(zip(names, options.outputs, strict=True))
    paths = {name: path for name, path in pairs if name is not None}
    if len(paths) < len(pairs):
        raise UsageError(
            f"the model's outputs are {list(names)}; give one -o NAME=FILE for each that you want"
        )
    if options.scores is not None:
        if len(paths) > 1:
            raise UsageError("--scores goes with a single -o")
        paths[scores_output(*paths)] = options.scores
    return paths


def _bands_to_reopen(image: Image, port: Any, finishing: Finishing) -> Sequence[int] | None:
    said, channels = image.metadata, channels_of(port)
    if not (said and said.georeference):
        return None
    if said.indexed and channels == 1:
        return [1]  # the codes of a class map, and not its legend's colours
    # A map of classes has no band to spare, so an alpha that the model does not take is its mask.
    if (
        (finishing.decides or finishing.activation)
        and said.has_alpha
        and channels != image.shape[-3]
    ):
        return range(1, image.shape[-3])
    return None


def _is_array(path: str) -> bool:
    """Or an OME-Zarr, which has no need of --page."""
    return path.endswith((".npy", ".zarr", ".zarr/"))


def _opened(
    opener: Callable[..., Image], port: Any, files: contextlib.ExitStack, **choice: Any
) -> Image:
    """A scan's fourth axis is time, unless it is as long as the model has channels."""
    image = files.enter_context(opener(volume="D" in axes_of(port), **choice))
    stack = image.metadata.stack if image.metadata and image.metadata.is_scan else None
    is_open = stack and choice["page"] is None and image.planes.shape[1] == 1
    if not (stack and is_open and stack.planes.get("T", 0) == channels_of(port)):
        return image
    image.close()
    return _opened(opener, port, files, **choice | {"page": "channels"})


def open_inputs(
    source: Sequence[str],
    ports: Mapping[str, Any],
    options: argparse.Namespace,
    finishing: Finishing,
    scratch: str | None,
    files: contextlib.ExitStack,
) -> dict[str, Image]:
    """By name, with INPUT first. `source` is its file, or one for each of its bands."""
    first, further = further_paths(options, list(ports))
    if options.page is not None and source[0].endswith(".npy"):
        raise UsageError(f"--page is for pictures, but {source[0]} is an array")
    choice = {key: getattr(options, key) for key in ("page", "series", "level")}
    paths = list(source) if len(source) > 1 else source[0]
    opener = functools.partial(open_image, scratch=scratch, voxel_order=options.voxel_order)
    opened = functools.partial(_opened, functools.partial(opener, paths), ports[first], files)
    image = opened(bands=options.bands, **choice)
    if not options.bands and (bands := _bands_to_reopen(image, ports[first], finishing)):
        image.close()
        image = opened(bands=bands, **choice)
    images = {first: image}
    for name, path in further.items():
        own = {"page": options.page, "voxel_order": options.voxel_order}
        own = dict.fromkeys(own) if _is_array(path) else own
        images[name] = _opened(functools.partial(opener, path), ports[name], files, **own)
    return images
