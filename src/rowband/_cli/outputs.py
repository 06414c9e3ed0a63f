"""A model's result on its way to a file. An array file takes the values as they are."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli.conversion import Conversion
from rowband._cli.inputs import Feed, channels_as_images
from rowband._cli.levels import Integers, Rendering
from rowband._cli.results import Result
from rowband._graph.image_ports import channels_first, sides_of
from rowband._io.arrays import (
    ALL,
    Array,
    Box,
    Lazy,
    Window,
    arranged,
    arranged_shape,
    blocks,
    chunks_of,
    extents,
    nearest,
    stacked,
    within,
)
from rowband._io.volumes import Depth, as_planes, from_planes
from rowband._io.zarrs import has_strips
from rowband.io import Stack, Target, create_image
from rowband.machine.errors import GeometryError


class Output(abc.ABC):
    """Making it writes nothing, and `open` little. Volumes are written as their planes."""

    target: Target
    shows_outlines = False  # whether colours that the input's alpha hides would show
    _is_array: bool
    _depth: np.dtype[Any]  # of the file

    def __init__(
        self, path: str, result: Result, feed: Feed, conversion: Conversion, rendering: Rendering
    ) -> None:
        self.path, self.result, self.feed, self.source = path, result, feed, feed.picture
        self.conversion, self.rendering, self.notes = conversion, rendering, list(result.notes)
        shape, self.dtype = result.shape, result.dtype
        needs_image = result.classes or not self._is_array
        is_full = len(shape) == len(feed.image_axes) and not (feed.depth and 0 in shape)
        self.axes = result.outline.axes if is_full or needs_image else None
        if needs_image and (self.axes is None or 0 in shape):
            raise GeometryError(f"a result of shape {shape} is not a picture; write .npy")
        self._image_axes = channels_first(self.axes or "")
        image = arranged_shape(shape, self.axes, self._image_axes) if self.axes else shape
        self._joined = feed.split > 1 and self.axes and image[:2] == (feed.shape[0], 1)
        if self._joined:
            image = image[0] // feed.split, feed.split, *image[2:]
        source = self.source
        has_same_images = source and self.axes and image[0] == feed.shape[0] // feed.split
        self.image_shape = self.shape = image  # the second is NCHW
        self._slices: Depth | None = None
        if "D" in self._image_axes:
            self.shape = image[0] * image[2], image[1], *image[3:]
            self._slices = Depth(image[2], feed.depth.step if feed.depth and has_same_images else 1)
        # These three are of the whole result, of which the file may hold a region.
        self._size, self._mask = (result.whole_size or self.shape)[-2:], None
        self._box: Box | None = None
        if source and has_same_images and 0 not in shape:
            if not self._is_array or source.mask is not None:
                self._box = result.outline.box
            if source.mask is not None and min(self._size) > 1:
                self._mask = nearest(source.mask, self._size, self._box)
        self._describe()

    @abc.abstractmethod
    def _describe(self) -> None:
        """Settles what the file is to hold, or refuses."""

    @abc.abstractmethod
    def open(self, files: contextlib.ExitStack) -> Any:
        """An array of the result's shape. The file is put in place when `files` ends well."""

    @abc.abstractmethod
    def _converted(self, window: Window, values: Array, valid: Any) -> Array:
        """The file's samples for a small window of the whole result.

        `valid` is true, or is where there is data.
        """

    @property
    @abc.abstractmethod
    def file_bytes(self) -> int:
        """Before any compression."""

    @property
    def spool_bytes(self) -> int:
        return 0

    def check(self) -> None:  # noqa: B027
        """For a dry run: what `open` would refuse."""

    @property
    def _label_type(self) -> np.dtype[Any]:
        """With room for a value that is no class."""
        return np.min_scalar_type(self.result.classes or 0)

    @property
    def _zarr_tile(self) -> int | None:
        """An input in strips gives strips, or else a low limit would have each read many times."""
        tile: int | None = self.rendering.encoding["tile"]
        axes = self.feed.model_axes
        return 0 if tile is None and axes and has_strips(self.feed.values, axes) else tile

    def _as_result(self, image: Any) -> Any:
        image = from_planes(image, self._image_axes, self._slices)
        image = channels_as_images(image) if self._joined else image
        return arranged(image, self._image_axes, self.axes or "NCHW")

    def _in_whole(self, window: Window) -> Window:
        sides = zip(window[2:], self.result.corner[-2:], strict=True)
        return *window[:2], *(slice(span.start + n, span.stop + n) for span, n in sides)

    def _converting(self, image: Any) -> Lazy:
        """The result as NCHW. It is converted in small parts, and written in whole chunks."""
        together, _, *sides = chunks_of(image)
        unchunked = Lazy(self.shape, self.dtype)

        def write_block(block: Window, values: Array) -> None:
            valid = (
                None
                if self._mask is None
                else self._mask[block[0], ALL, *self._in_whole(block)[2:]]
            )
            samples, (images, _, rows, columns) = None, extents(block)
            for part in blocks(unchunked, block):
                own = within(part, block)
                pixels = own[0], ALL, *own[2:]
                made = self._converted(
                    self._in_whole(part), values[own], True if valid is None else valid[pixels]
                )
                if samples is None:
                    samples = np.empty((images, made.shape[1], rows, columns), self._depth)
                samples[pixels] = made
            first = block[1].start
            image[block[0], first : first + made.shape[1], *block[2:]] = samples

        def write(window: Window, values: Array) -> None:
            for block in blocks(result, window):
                write_block(block, values[within(block, window)])

        result = Lazy(self.shape, self.dtype, None, write, (together, self.shape[1], *sides))
        return result

    def review(self) -> Iterator[str]:
        """Once it is filled: warnings, or an error if the file does not do the values justice."""
        return iter(())


class ArrayOutput(Output):
    _is_array = True
    _samples: Integers | None = None

    def __str__(self) -> str:
        return f"{self.path} ({self._depth}, shape {self._layout[1]})"

    def _describe(self) -> None:
        source, path = self.source, self.path
        if self._slices and not self._stack:  # then each volume's slices lie together
            self._slices = Depth(self._slices.size)
        self._depth = self._label_type if self.result.classes else self.dtype
        self._marker: Any = np.nan if self._depth.kind == "f" else None
        if self.result.classes:
            self._marker = np.iinfo(self._depth).max
            self._samples = Integers(
                path, self._depth, None if self._mask is None else self._marker
            )
        if source is not None and source.mask is not None:
            marked = self._mask is not None and self._marker is not None
            fate = f"are {self._marker} in {path}" if marked else "reach the model as 0"
            self.notes.append(f"the pixels that {self.feed.path} marks as missing {fate}")
            self._mask = self._mask if marked else None
        if source and not (self.feed.takes_alpha or self.rendering.drop_alpha):
            lost = f"{path} lacks the alpha of {self.feed.path}, which the model does not take"
            self.notes += [lost] * source.is_transparent()

    @property
    def file_bytes(self) -> int:
        return math.prod(self.shape) * self._depth.itemsize

    @property
    def _stack(self) -> Stack | None:
        """The input's named axes, if the file is to have them."""
        stack = self.source.metadata.stack if self.source else None
        if stack and self._slices:
            planes = {**stack.planes, str(stack.depth_axis): self._slices.size}
            stack = dataclasses.replace(stack, planes=planes)
        has_planes = stack and 1 < self.shape[0] == math.prod(stack.planes.values())
        return stack if has_planes and not self.conversion.channels_last else None

    @property
    def _layout(self) -> tuple[str, tuple[int, ...]]:
        """The file's axes and shape. Its axes are the input's, as far as they hold the result."""
        feed, last, shape = self.feed, self.conversion.channels_last, self.shape
        if self.axes is None:
            return "", shape
        if self._stack:
            return self._stack.layout(shape)
        axes, own, shape = feed.file_axes, self.axes, self.image_shape
        # A model that changes the order of the axes is meant to.
        if len(own) == len(shape) and own != (feed.model_axes or "NCHW") and not last:
            axes, last = "".join(axis for axis in own if axis in axes), own.endswith("C")
        if "C" not in axes and shape[1] > 1:
            axes = axes.removesuffix(sides := sides_of(axes)) + (
                f"{sides}C" if last else f"C{sides}"
            )
        if "N" not in axes and shape[0] != 1:
            axes = f"N{axes}"
        return axes, arranged_shape(shape, self._image_axes, axes)

    def open(self, files: contextlib.ExitStack) -> Any:
        axes, sizes = self._layout
        chunking: Any = {"axes": axes, "tile": self._zarr_tile} if axes and not self._stack else {}
        self.target = files.enter_context(create_image(self.path, sizes, self._depth, **chunking))
        if not axes:
            return self.target
        if self._stack:
            image = stacked(self.target, axes.replace("S", "C"))
        else:
            image = as_planes(self.target, axes)
        is_plain = self._samples is None and self._mask is None
        return self._as_result(image if is_plain else self._converting(image))

    def _converted(self, window: Window, values: Array, valid: Any) -> Array:
        values = self._samples(window, values, valid) if self._samples else values
        return np.where(valid, values, self._depth.type(self._marker))
