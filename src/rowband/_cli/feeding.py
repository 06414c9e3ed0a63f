"""From an opened input to the values that a model takes: axes, channels and scale."""

import dataclasses
from typing import Any

import numpy as np

from rowband._cli.lazy import Array, arranged, arranged_shape, channels_as_images, per_pixel
from rowband._cli.picture import Picture
from rowband._cli.ports import axes_of, channels_of, dtype_of
from rowband._graph.bodies import Port
from rowband.machine.errors import GeometryError

_LUMA = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)  # ITU-R BT.601
_KINDS = {1: "gray", 3: "RGB"}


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

    @property
    def shape(self) -> tuple[int, ...]:
        """NCHW, of an image."""
        return arranged_shape(self.values.shape, self.model_axes or "NCHW", "NCHW")


def swap_red_and_blue(values: Array) -> Array:
    return values[:, [2, 1, 0, *range(3, values.shape[1])]]


def _scaled(image: Any, white: float, conversion: Conversion, port: Port) -> Any:
    channels, (low, high) = image.shape[1], conversion.range
    mean, std = conversion.statistics(channels)
    if conversion.bgr and channels not in (3, 4):
        raise GeometryError(f"--bgr needs a model of 3 or 4 channels, not {channels}")
    dtype = dtype_of(port)
    if dtype.kind in "iu" and abs(high - low) <= 2:
        raise GeometryError(f"the input {port.name!r} takes {dtype}; give --range, such as 0 255")

    def convert(stored: Array) -> Array:
        values: Array = (swap_red_and_blue(stored) if conversion.bgr else stored).astype(np.float32)
        values /= np.float32(white / (high - low))
        if low:
            values += np.float32(low)
        if mean.any() or (std != 1).any():
            values = (values - mean) / std
        if dtype.kind in "iu":
            return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values

    return per_pixel(image, channels, dtype, convert)


def _luma(values: Array) -> Array:
    return np.asarray((values[:, :3] * _LUMA).sum(axis=1, keepdims=True))


def _fit_channels(path: str, picture: Picture, wanted: int, gray: str | None) -> tuple[Any, int]:
    """The image with the channels that the model wants, and the number of images made of each."""
    pixels, colours = picture.pixels, picture.colours

    def chosen(*channels: int) -> Any:
        return per_pixel(pixels, len(channels), pixels.dtype, lambda values: values[:, channels])

    if wanted == pixels.shape[1]:
        return pixels, 1
    if wanted == colours:
        return chosen(*range(colours)), 1
    if colours == 1 and wanted in (3, 3 + picture.has_alpha):
        return chosen(*[0, 0, 0, 1][:wanted]), 1
    if wanted == 1 and gray == "each":
        return channels_as_images(chosen(*range(colours))), colours
    if (wanted, colours, gray) == (1, 3, "luma"):
        return per_pixel(pixels, 1, np.float32, _luma), 1
    if (wanted, colours) == (1, 3) and picture.looks_gray():
        return chosen(0), 1
    kind = _KINDS.get(colours, f"{colours} channels") + " with alpha" * picture.has_alpha
    advice = "; give --gray each to run it on each channel" * (wanted == 1)
    advice += ", or --gray luma to run it on the brightness" * (wanted == 1 and colours == 3)
    raise GeometryError(
        f"{path} is {kind}, but the model takes {wanted} channel{'s' * (wanted > 1)}{advice}"
    )


def _from_picture(path: str, picture: Picture, port: Port, conversion: Conversion) -> Feed:
    if len(port.shape or ()) not in (0, 4):
        raise GeometryError(
            f"{path} is a picture, but the input {port.name!r} has shape {port.shape}; give a .npy"
        )
    white = conversion.white or picture.white
    if white is None:
        raise GeometryError(
            f"{path} holds {picture.depth}, in which white has no usual value; give it with "
            "--white, or --white 1 to take the values as they are"
        )
    wanted = channels_of(port) or picture.colours
    image, split = _fit_channels(path, picture, wanted, conversion.gray)
    takes_alpha = (
        picture.has_alpha and wanted in (picture.colours + 1, 4) and wanted != picture.colours
    )
    axes = axes_of(port)
    values = arranged(_scaled(image, white, conversion, port), "NCHW", axes)
    file_axes = "NHWC" if conversion.channels_last else axes
    return Feed(path, values, axes, file_axes, picture, takes_alpha, split, picture.notes)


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
    if conversion.changes_values:
        image = _scaled(arranged(array, file_axes, "NCHW"), conversion.white or 1, conversion, port)
        values = arranged(image, "NCHW", axes)
    if np.dtype(array.dtype).kind == "u" and not conversion.white and dtype_of(port).kind == "f":
        notes.append(
            f"{path} holds {array.dtype}, and an array is not scaled; if the model takes 0 to 1, "
            f"give --white {np.iinfo(array.dtype).max}"
        )
    return Feed(path, values, axes, file_axes, notes=tuple(notes))


def make_feed(path: str, opened: Any, port: Port, conversion: Conversion) -> Feed:
    feed = _from_picture if isinstance(opened, Picture) else _from_array
    return feed(path, opened, port, conversion)
