"""From an opened input to the values that a model takes: axes, channels and scale."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli.alpha import bled
from rowband._graph.bodies import Port
from rowband._graph.image_ports import axes_of, channels_of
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
from rowband.io import Image
from rowband.machine.errors import GeometryError

LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)  # ITU-R BT.601
_KINDS = {1: "gray", 3: "RGB"}
_FAR = 4  # times the largest value that a model can be given
_COUNTS = 100  # a --range this wide is in counts


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The options that stand between stored values and a model's."""

    range: tuple[float, float] = (0.0, 1.0)
    white: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    gray: str | None = None
    channels_last: bool = False

    @property
    def changes_values(self) -> bool:
        return self != Conversion(channels_last=self.channels_last)

    def statistics(self, channels: int) -> tuple[Array, Array]:
        """The mean and the deviation, ready to broadcast over NCHW."""
        for name, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channels):
                raise GeometryError(
                    f"{name} has {len(values)} values; give one, or one for each of the "
                    f"{channels} channels"
                )
        mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in (self.mean, self.std))
        return mean, std


class Picture:
    """An opened picture, with all its arrays as NCHW."""

    def __init__(self, image: Image) -> None:
        assert image.metadata is not None
        self.image, self.metadata, self.dtype = image, image.metadata, image.dtype
        self.pixels: Any
        self.pixels, self.mask, self.alpha = (
            None if array is None else arranged(array, "NCHW"[-image.ndim :], "NCHW")
            for array in (image, image.mask, image.alpha)
        )
        self.has_alpha = self.metadata.has_alpha
        self.channels: int = image.shape[-3]
        self.colours = self.channels - self.has_alpha

    def is_transparent(self) -> bool:
        alpha, white = self.alpha, self.metadata.white
        return alpha is not None and any((alpha[block] != white).any() for block in blocks(alpha))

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
    stored: Any = None  # of an image: NCHW in the file's units, with the channels that are used
    white: float = 1  # in those units

    @property
    def shape(self) -> tuple[int, ...]:
        """NCHW, of an image."""
        return arranged_shape(self.values.shape, self.model_axes or "NCHW", "NCHW")


def swap_red_and_blue(values: Array) -> Array:
    return values[:, [2, 1, 0, *range(3, values.shape[1])]]


def channels_as_images(image: Any) -> Lazy:
    """(N, C, H, W) as (N * C, 1, H, W)."""
    images, channels, height, width = image.shape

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
    return Lazy((images * channels, 1, height, width), image.dtype, read, write, chunks)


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


def _check_statistics(image: Any, white: float, conversion: Conversion) -> None:
    """Published statistics are often in a file's counts, and would flatten values from 0 to 1."""
    (low, high), dtype = conversion.range, np.dtype(image.dtype)
    span, scale = abs(high - low), "--range {:g} {:g}".format(*conversion.range)
    if span >= _COUNTS and max(conversion.std) < 1:
        raise GeometryError(
            f"--std {max(conversion.std):g} is for values from 0 to 1, and not for {scale}; "
            "leave out --range"
        )
    named = {"--mean": max(conversion.mean, key=abs), "--std": max(conversion.std)}
    option, value = max(named.items(), key=lambda pair: abs(pair[1]))
    if abs(value) <= _FAR * max(abs(low), abs(high), 1):
        return
    if dtype.kind == "f":  # its type does not say how far it goes
        peak = 0.0
        for block in blocks(image):
            peak = np.fmax(peak, np.fmax.reduce(abs(image[block]), axis=None))
            if peak > _FAR * white:
                return
    else:
        peak = np.iinfo(dtype).max if dtype.kind in "iu" else 1
    if peak and abs(value) > _FAR * (abs(low) + peak / white * span):
        raise GeometryError(
            f"{option} {value:g} lies far outside {scale}, the scale on which it is applied. For "
            f"statistics in the file's own counts give --white 1, or else give --range, as 0 255"
        )


def _scaled(image: Any, white: float, conversion: Conversion, port: Port, split: int = 1) -> Any:
    channels, (low, high) = image.shape[1] // split, conversion.range
    mean, std = conversion.statistics(channels)
    if conversion.bgr and channels not in (3, 4):
        raise GeometryError(f"--bgr needs a model of 3 or 4 channels, not {channels}")
    _check_statistics(image, white, conversion)
    dtype = port.dtype
    if dtype.kind in "iu" and abs(high - low) <= 2:
        raise GeometryError(f"the input {port.name!r} takes {dtype}; give --range, such as 0 255")

    def convert(stored: Array) -> Array:
        stored = swap_red_and_blue(stored) if conversion.bgr else stored
        with np.errstate(all="ignore"):  # a marker of missing data may be as large as floats get
            values: Array = stored.astype(np.float32)
            values /= np.float32(white / (high - low))
            if low:
                values += np.float32(low)
            if mean.any() or (std != 1).any():
                values = (values - mean) / std
        if dtype.kind in "iu":
            return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values

    return per_pixel(image, image.shape[1], dtype, convert)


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
    if wanted == 1 and picture.looks_gray():
        return chosen(pixels, [0]), 1
    kind = _KINDS.get(colours, f"{colours} channels") + " with alpha" * picture.has_alpha
    advice = "; give --gray each to run it on each channel" * (wanted == 1)
    advice += ", or --gray luma to run it on the brightness" * (wanted == 1 and colours == 3)
    advice += "; --bands chooses among them" * (colours > wanted)
    raise GeometryError(
        f"{path} is {kind}, but the model takes {wanted} channel{'s' * (wanted > 1)}{advice}"
    )


def _from_picture(picture: Picture, port: Port, conversion: Conversion, bleeds: bool) -> Feed:
    path = picture.image.path
    if len(port.shape or ()) not in (0, 4):
        raise GeometryError(
            f"{path} is a picture, but the input {port.name!r} has shape {port.shape}; give a .npy"
        )
    white = conversion.white or picture.metadata.white
    if white is None:
        raise GeometryError(
            f"{path} holds {picture.dtype}, in which white has no usual value; give it with "
            "--white, or --white 1 to take the values as they are"
        )
    wanted = channels_of(port) or picture.colours
    pixels = bled(picture.pixels, picture.alpha) if bleeds else picture.pixels
    stored, split = _fit_channels(picture, pixels, wanted, conversion.gray)
    image = _scaled(stored, white, conversion, port, split)
    if picture.mask is not None:
        image = _without_missing(image, picture.mask)
    takes_alpha = (
        picture.has_alpha and wanted in (picture.colours + 1, 4) and wanted != picture.colours
    )
    axes = axes_of(port)
    values = arranged(channels_as_images(image) if split > 1 else image, "NCHW", axes)
    file_axes = "NHWC" if conversion.channels_last else axes
    return Feed(path, values, axes, file_axes, picture, takes_alpha, split, (), stored, white)


def _array_axes(path: str, shape: tuple[int, ...], port: Port, channels_last: bool) -> str:
    """The model's own order, unless the option or the place of the channels says otherwise."""
    if len(shape) == 2:
        return "HW"
    orders = sorted(("NCHW", "NHWC"), key=lambda axes: axes != axes_of(port))
    orders = [axes[-len(shape) :] for axes in (["NHWC"] if channels_last else orders)]
    wanted = channels_of(port)
    for axes in orders:
        if wanted in (None, shape[axes.index("C")]):
            return axes
    raise GeometryError(
        f"{path} has shape {shape}, but the model takes {wanted} channel{'s' * (wanted != 1)}, "
        f"as {' or '.join(orders)}"
    )


def _from_array(path: str, array: Any, port: Port, conversion: Conversion) -> Feed:
    rank = len(array.shape)
    if rank not in (2, 3, 4) or (len(port.shape or ()) or rank) != 4:
        if conversion != Conversion():
            raise GeometryError(
                f"{path}, of shape {array.shape}, is not an image to this model, so the options "
                "for scale and channels do not apply"
            )
        return Feed(path, array)
    if conversion.gray:
        raise GeometryError(f"--gray is for pictures, but {path} is an array")
    file_axes, axes = _array_axes(path, array.shape, port, conversion.channels_last), axes_of(port)
    values, notes = arranged(array, file_axes, axes), []
    stored, white = arranged(array, file_axes, "NCHW"), conversion.white or 1
    if conversion.changes_values:
        values = arranged(_scaled(stored, white, conversion, port), "NCHW", axes)
    if np.dtype(array.dtype).kind == "u" and not conversion.white and port.dtype.kind == "f":
        notes.append(
            f"{path} holds {array.dtype}, and an array is not scaled; if the model takes 0 to 1, "
            f"give --white {np.iinfo(array.dtype).max}"
        )
    return Feed(path, values, axes, file_axes, notes=tuple(notes), stored=stored, white=white)


def make_feed(image: Image, port: Port, conversion: Conversion, bleeds: bool = False) -> Feed:
    if image.metadata is None:
        return _from_array(image.path, image, port, conversion)
    return _from_picture(Picture(image), port, conversion, bleeds)
