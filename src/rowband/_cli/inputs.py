"""From an opened input to what a network is given: its axes, its channels, and how it is scaled."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rowband._cli.alpha import bled
from rowband._cli.conversion import Conversion, check_statistics, stretch_of
from rowband._cli.steps import Preparation
from rowband._graph.bodies import Port
from rowband._graph.image_ports import axes_of, channels_first, channels_of, sides_of
from rowband._io.arrays import (
    ALL,
    Array,
    Lazy,
    Window,
    arranged,
    arranged_shape,
    blocks,
    chosen,
    chunks_of,
    extents,
    per_pixel,
    within,
)
from rowband._io.volumes import Depth, as_planes, from_planes
from rowband.io import Image
from rowband.machine.caching import CachedProperty
from rowband.machine.errors import GeometryError

LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)  # ITU-R BT.601
_KINDS = {1: "gray", 3: "RGB"}
_MOST_COLOURS = 4  # a longer axis is not taken for the channels of a picture


class Picture:
    """An opened picture or volume, with all its arrays as NCHW planes."""

    def __init__(self, image: Image) -> None:
        assert image.metadata is not None
        self.image, self.metadata, self.dtype = image, image.metadata, image.dtype
        self.pixels = image.planes
        self.mask: Any = image.mask and as_planes(image.mask, image.axes)
        self.alpha: Any = image.alpha and as_planes(image.alpha, image.axes)
        self.has_alpha = self.metadata.has_alpha
        self.channels: int = self.pixels.shape[1]
        self.colours: int = self.channels - self.has_alpha

    def is_transparent(self) -> bool:
        alpha, white = self.alpha, self.metadata.white
        return alpha is not None and any((alpha[block] != white).any() for block in blocks(alpha))

    @CachedProperty
    def looks_gray(self) -> bool:
        if self.colours != 3:
            return self.colours == 1
        parts = (self.pixels[block] for block in blocks(self.pixels))
        return all((values[:, 1:3] == values[:, :1]).all() for values in parts)


@dataclasses.dataclass(frozen=True)
class Feed:
    path: str
    values: Any  # in the model's axes
    model_axes: str | None = None  # None if the input is not an image
    file_axes: str = "NCHW"  # that an image result takes in an array file
    picture: Picture | None = None
    takes_alpha: bool = False
    split: int = 1  # how many images the channels of each were dealt into
    notes: tuple[str, ...] = ()
    stored: Any = (
        None  # of an image: NCHW planes in the file's units, with the channels that are used
    )
    white: float = 1  # in those units
    bled: Any = None  # `values`, with visible colours spread under the transparent ones
    preparation: Preparation | None = None
    stretch: Callable[[], tuple[Array, Array]] | None = None  # each image's offsets and spreads
    is_per_image: bool = False  # it is no image, but has an entry for each of another feed
    depth: Depth | None = None  # among the planes of `stored`, if the model takes volumes

    @property
    def image_axes(self) -> str:
        return channels_first(self.model_axes or "")

    @property
    def shape(self) -> tuple[int, ...]:
        """NCHW or NCDHW, of an image."""
        return arranged_shape(self.values.shape, self.model_axes or "NCHW", self.image_axes)

    @property
    def has_images(self) -> bool:
        return self.is_per_image or self.model_axes is not None

    @property
    def mask(self) -> Any:
        return self.picture and self.picture.mask

    def extra(self, role: str) -> "Feed":
        """One of the inputs that its preparation asks for. Nothing is read yet."""
        if role == "mask":
            masks = per_pixel(self.mask, self.split, np.float32, lambda m: m.repeat(self.split, 1))
            return Feed(self.path, channels_as_images(masks) if self.split > 1 else masks, "NCHW")
        shape, stretch = (*self.shape[:2], *[1] * len(self.shape[2:])), self.stretch
        assert stretch is not None
        values = Lazy(shape, np.float32, lambda at: stretch()[role == "spread"].reshape(shape)[at])
        return Feed(self.path, values, is_per_image=True)


def swap_red_and_blue(values: Array) -> Array:
    return values[:, [2, 1, 0, *range(3, values.shape[1])]]


def channels_as_images(image: Any) -> Lazy:
    """(N, C, ...) as (N * C, 1, ...)."""
    images, channels, *sides = image.shape

    def parts(window: Window) -> Iterator[tuple[slice, Window]]:
        start, stop = window[0].start, window[0].stop
        for number in range(start // channels, -(-stop // channels)):
            first, end = max(start, number * channels), min(stop, (number + 1) * channels)
            own = slice(first % channels, first % channels + end - first)
            yield slice(first - start, end - start), (slice(number, number + 1), own, *window[2:])

    def read(window: Window) -> Array:
        return np.concatenate([image[part].swapaxes(0, 1) for _, part in parts(window)])

    def write(window: Window, values: Array) -> None:
        for own, part in parts(window):
            image[part] = values[own].swapaxes(0, 1)

    chunks = channels, 1, *chunks_of(image)[2:]
    return Lazy((images * channels, 1, *sides), image.dtype, read, write, chunks)


def _without_missing(image: Any, mask: Any) -> Lazy:
    """Missing pixels become 0, which is what a model is given beyond the border too."""

    def read(window: Window) -> Array:
        values = np.empty(extents(window), image.dtype)
        for block in blocks(image, window):
            values[within(block, window)] = np.where(
                mask[block[0], ALL, *block[2:]], image[block], 0
            )
        return values

    return Lazy(image.shape, image.dtype, read, chunks=chunks_of(image))


def _as_used(image: Any, conversion: Conversion, split: int = 1) -> Any:
    """Clipped, and with its channels in the model's order."""
    if bounds := conversion.clip:
        image = per_pixel(image, image.shape[1], np.float32, lambda values: values.clip(*bounds))
    if not conversion.bgr:
        return image
    if (channels := image.shape[1] // split) not in (3, 4):
        raise GeometryError(f"--bgr needs a model of 3 or 4 channels, not {channels}")
    return chosen(image, [2, 1, 0, 3][:channels])


def _as_floats(image: Any, feed: Feed) -> Any:
    """In the model's axes. A dry run plans for float32, and so its trace serves the run."""
    image = image if feed.mask is None else _without_missing(image, feed.mask)
    image = per_pixel(image, image.shape[1], np.float32, lambda values: values)
    image = from_planes(image, feed.image_axes, feed.depth)
    image = channels_as_images(image) if feed.split > 1 else image
    return arranged(image, feed.image_axes, feed.model_axes or "NCHW")


def _prepared(feed: Feed, port: Port, conversion: Conversion) -> Feed:
    """With the values of `stored`, and the layers that scale them."""
    stored, (low, high) = feed.stored, conversion.range
    conversion.statistics(channels := stored.shape[1] // feed.split)
    check_statistics(stored, feed.white, conversion)
    if port.dtype.kind in "iu" and abs(high - low) <= 2:
        raise GeometryError(
            f"the input {port.name!r} takes {port.dtype}; give --range, such as 0 255"
        )
    white, stretch = feed.white, None
    if conversion.stretches:
        images = from_planes(stored, feed.image_axes, feed.depth)
        stretch = functools.cache(functools.partial(stretch_of, images, feed.mask, conversion))
    scale = conversion.range, conversion.mean, conversion.std
    preparation = Preparation(channels, None if stretch else white, *scale, feed.mask is not None)
    return dataclasses.replace(
        feed, values=_as_floats(stored, feed), preparation=preparation, stretch=stretch
    )


def prepared_as_read(feed: Feed) -> Feed:
    """For sliding windows, which read one array by regions. Layers that took further inputs would
    leave the whole of their result before them."""
    if not (own := feed.preparation) or not own.roles:
        return feed
    extras = {role: feed.extra(role).values for role in own.roles}

    def read(image: Any, window: Window) -> Array:
        values: Array = image[window]  # which is a copy
        if own.white is None:
            values -= extras["offset"][window[:2]]
            values /= extras["spread"][window[:2]]
        own.scale(values, window[1])
        for block in blocks(image, window) if "mask" in extras else ():
            values[within(block, window)] *= extras["mask"][block[0], ALL, *block[2:]]
        return values

    values, spread = (
        x and Lazy(x.shape, x.dtype, functools.partial(read, x), chunks=x.chunks)
        for x in (feed.values, feed.bled)
    )
    plain = Preparation(own.channels, 1, (0, 1), (0,), (1,), False)
    return dataclasses.replace(feed, values=values, bled=spread, preparation=plain)


def luma(values: Array) -> Array:
    return np.asarray((values[:, :3] * LUMA).sum(axis=1, keepdims=True))


def _fit_channels(picture: Picture, pixels: Any, wanted: int, gray: str | None) -> tuple[Any, int]:
    """The image with the channels that the model wants, and how many images to make of each."""
    colours, path = picture.colours, picture.image.path
    if wanted in (pixels.shape[1], colours):
        return chosen(pixels, range(wanted)), 1
    if colours == 1 and wanted in (3, 3 + picture.has_alpha):
        return chosen(pixels, [0, 0, 0, 1][:wanted]), 1
    if wanted == 1 and gray == "each":
        return chosen(pixels, range(colours)), colours
    if (wanted, colours, gray) == (1, 3, "luma"):
        return per_pixel(pixels, 1, np.float32, luma), 1
    if wanted == 1 and picture.looks_gray:
        return chosen(pixels, [0]), 1
    kind = _KINDS.get(colours, f"{colours} channels") + " with alpha" * picture.has_alpha
    advice = "; give --gray each to run it on each channel" * (wanted == 1)
    advice += ", or --gray luma to run it on the brightness" * (wanted == 1 and colours == 3)
    advice += "; --bands chooses among them" * (colours > wanted)
    raise GeometryError(
        f"{path} is {kind}, but the model takes {wanted} channel{'s' * (wanted > 1)}{advice}"
    )


def _from_picture(picture: Picture, port: Port, conversion: Conversion) -> Feed:
    path = picture.image.path
    if len(port.shape or ()) not in (0, 4, 5):
        raise GeometryError(
            f"{path} is a picture, but the input {port.name!r} has shape {port.shape}; give a .npy"
        )
    depth = picture.metadata.depth(picture.pixels.shape[0]) if "D" in picture.image.axes else None
    if depth and picture.mask is not None:
        raise GeometryError(f"{path} marks missing pixels, which a 3-D model cannot leave out")
    white = conversion.white or picture.metadata.white or (1 if conversion.stretches else None)
    if white is None:
        raise GeometryError(
            f"{path} holds {picture.dtype}, in which white has no usual value; give it with "
            "--white, or --white 1 to take the values as they are"
        )
    wanted = channels_of(port) or picture.colours
    takes_alpha = (
        picture.has_alpha and wanted in (picture.colours + 1, 4) and wanted != picture.colours
    )

    def used(pixels: Any) -> tuple[Any, int]:
        image, split = _fit_channels(picture, pixels, wanted, conversion.gray)
        return _as_used(image, conversion, split), split

    axes, (stored, split) = axes_of(port), used(picture.pixels)
    file_axes = f"N{sides_of(axes)}C" if conversion.channels_last else axes
    feed = Feed(path, None, axes, file_axes, picture, takes_alpha, split, (), stored, white)
    feed = dataclasses.replace(feed, depth=depth)
    if picture.alpha is not None:
        spread = _as_floats(used(bled(picture.pixels, picture.alpha))[0], feed)
        feed = dataclasses.replace(feed, bled=spread)
    return _prepared(feed, port, conversion)


def _array_axes(path: str, shape: tuple[int, ...], port: Port, channels_last: bool) -> str:
    """The model's own order, unless the option or the place of the channels says otherwise."""
    if len(shape) == len(sides := sides_of(axes_of(port))):
        return sides
    first, last = f"NC{sides}", f"N{sides}C"
    orders = sorted((first, last), key=lambda axes: axes != axes_of(port))
    orders = [axes[-len(shape) :] for axes in ([last] if channels_last else orders)]
    wanted = channels_of(port)
    for axes in orders:
        if wanted in (None, shape[axes.index("C")]):
            return axes
    is_series = len(shape) < len(first) and min(shape[0], shape[-1]) > _MOST_COLOURS
    if is_series and wanted == 1 and not channels_last:
        return f"N{sides}"
    raise GeometryError(
        f"{path} has shape {shape}, but the model takes {wanted} channel{'s' * (wanted != 1)}, "
        f"as {' or '.join(orders)}"
    )


def _from_array(path: str, array: Any, port: Port, conversion: Conversion) -> Feed:
    rank, axes = len(array.shape), axes_of(port)
    if "D" in axes and rank == 2:
        raise GeometryError(f"{path}, of shape {array.shape}, is flat, but the model takes volumes")
    if not 0 <= len(axes) - rank <= 2 or (len(port.shape or ()) or rank) != len(axes):
        if conversion != Conversion():
            raise GeometryError(
                f"{path}, of shape {array.shape}, is not an image to this model, so the options "
                "for scale and channels do not apply"
            )
        return Feed(path, array)
    if conversion.gray:
        raise GeometryError(f"--gray is for pictures, but {path} is an array")
    file_axes = _array_axes(path, array.shape, port, conversion.channels_last)
    notes, is_scaled = [], conversion.white or conversion.stretches
    if np.dtype(array.dtype).kind == "u" and not is_scaled and port.dtype.kind == "f":
        notes.append(
            f"{path} holds {array.dtype}, and an array is not scaled; if the model takes 0 to 1, "
            f"give --white {np.iinfo(array.dtype).max}"
        )
    stored = _as_used(as_planes(array, file_axes), conversion)
    feed = Feed(path, arranged(array, file_axes, axes), axes, file_axes, notes=tuple(notes))
    depth = Depth(array.shape[file_axes.index("D")]) if "D" in axes else None
    feed = dataclasses.replace(feed, stored=stored, white=conversion.white or 1, depth=depth)
    return _prepared(feed, port, conversion) if conversion.changes_values else feed


def make_feed(image: Image, port: Port, conversion: Conversion) -> Feed:
    if image.metadata is None:
        return _from_array(image.path, image, port, conversion)
    return _from_picture(Picture(image), port, conversion)
