"""From a model's results to files: arrays take the values as they are, pictures are rendered."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rowband._cli import alpha
from rowband._cli.failures import UsageError
from rowband._cli.inputs import Conversion, Feed, channels_as_images
from rowband._cli.levels import DEPTHS, Integers, Levels, Rendering
from rowband._cli.outline import Probe, covered_box, is_scaled, result_axes
from rowband._io.arrays import (
    ALL,
    Array,
    Lazy,
    Window,
    arranged,
    arranged_shape,
    blocks,
    chunks_of,
    nearest,
    stacked,
    within,
)
from rowband._io.maps import can_hold
from rowband.io import Target, create_image, format_of
from rowband.machine.errors import GeometryError

_ARRAYS = ("npy", "zarr")
_DEPTHS_OF = {"JPEG": ("8",), "WebP": ("8",), "PNG": ("8", "16"), "AVIF": ("8", "16")}


def check_format(path: str, rendering: Rendering) -> None:
    try:
        kind = format_of(path)
    except GeometryError as error:
        raise UsageError(str(error)) from None
    if rendering.depth and rendering.depth not in _DEPTHS_OF.get(kind, DEPTHS):
        raise UsageError(f"{kind} has no --depth {rendering.depth}; write .tif")


class Output:
    """One result on its way to one file. Making it writes nothing, and `open` little."""

    target: Target

    def __init__(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        probe: Probe,
        feed: Feed,
        conversion: Conversion,
        rendering: Rendering,
    ) -> None:
        self.path, self.dtype, self.feed, self.source = path, dtype, feed, feed.picture
        self.conversion, self.rendering, source = conversion, rendering, feed.picture
        self.kind = format_of(path, source.metadata if source else None)
        self.notes: list[str] = []
        self._samples: Levels | Integers | None = None
        self._has_alpha = self._gives_alpha = False
        is_array = self.kind in _ARRAYS
        self.axes = "NCHW" if len(shape) == 4 else None
        if feed.model_axes and (len(shape) == 4 or not is_array or rendering.labels):
            self.axes = result_axes(shape, feed.shape, feed.model_axes, probe)
        if (self.axes is None or 0 in shape) and (not is_array or rendering.labels):
            raise GeometryError(
                f"a result of shape {shape} is not a picture; write its .npy as it is"
            )
        self.shape = arranged_shape(shape, self.axes, "NCHW") if self.axes else shape
        self._labels = rendering.labels and self.shape[1] > 1
        if rendering.labels and not self._labels and dtype.kind == "f":
            raise GeometryError("--labels needs a channel for each class, but the result has one")
        self._joined = feed.split > 1 and self.axes and self.shape[:2] == (feed.shape[0], 1)
        if self._joined:
            self.shape = (self.shape[0] // feed.split, feed.split, *self.shape[2:])
        self._box = self._mask = None
        if source and self.axes and self.shape[0] == source.pixels.shape[0] and 0 not in shape:
            if not is_array or source.mask is not None:
                self._box = covered_box(source.pixels.shape[2:], shape, self.axes, probe)
            if source.mask is not None and min(self.shape[2:]) > 1:
                self._mask = nearest(source.mask, self.shape[2:], self._box)
        self._describe_array() if is_array else self._describe_picture()

    def __str__(self) -> str:
        if self.kind in _ARRAYS:
            return f"{self.path} ({self.target.dtype}, shape {self.target.shape})"
        return f"{self.path} ({self.shape[3]}x{self.shape[2]}, {self.target.dtype})"

    @property
    def _keeps_size(self) -> bool:
        return self.source is not None and self.shape[2:] == self.source.pixels.shape[2:]

    @property
    def shows_outlines(self) -> bool:
        """Whether colours that the input hides would show. A map's fourth band may be data."""
        if not self._gives_alpha or not self._has_alpha:
            return self._has_alpha
        return not self._keeps_size and not (self.source and self.source.metadata.georeference)

    def _label_type(self) -> np.dtype[Any]:
        """With room for a value that is no class."""
        return np.min_scalar_type(self.shape[1])

    def _describe_array(self) -> None:
        source, path = self.source, self.path
        self._depth = self._label_type() if self._labels else self.dtype
        self._channels = 1 if self._labels else self.shape[1] if self.axes else 0
        self._marker: Any = np.nan if self._depth.kind == "f" else None
        if self._labels:
            self._marker = np.iinfo(self._depth).max
            self._samples = Integers(path, self._depth, True, None)
        if source is not None and source.mask is not None:
            marked = self._mask is not None and self._marker is not None
            fate = f"are {self._marker} in {path}" if marked else "reach the model as 0"
            self.notes.append(f"the pixels that {self.feed.path} marks as missing {fate}")
            self._mask = self._mask if marked else None
        if source and not (self.feed.takes_alpha or self.rendering.drop_alpha):
            lost = f"{path} lacks the alpha of {self.feed.path}, which the model does not take"
            self.notes += [lost] * source.is_transparent()

    def _describe_picture(self) -> None:
        source, feed, rendering = self.source, self.feed, self.rendering
        channels = 1 if self._labels else self.shape[1]
        self._gives_alpha = feed.takes_alpha and channels == feed.shape[1] and channels > 1
        colours = channels - self._gives_alpha
        is_integer = self._labels or self.dtype.kind != "f"
        # A model may also give a picture in bytes, which options then say how to scale.
        is_scaled_anyway = rendering.denormalise or self.conversion.bgr or rendering.keep_gray
        is_integer = self._labels or (is_integer and not (is_scaled_anyway and colours == 3))
        grays = rendering.keep_gray and colours == 3 and source is not None and source.looks_gray()
        self._has_alpha = self._keeps_alpha()
        self._channels = (1 if grays else colours) + self._has_alpha
        self._settings: dict[str, Any] = {**rendering.encoding, "has_alpha": self._has_alpha}
        if is_integer:
            self._describe_integers()
        else:
            self._describe_levels(grays)
        if self._box and source and source.metadata.georeference:
            self.notes.append(
                f"the model loses a border, so {self.path} is placed on the middle of {feed.path}"
            )

    def _describe_integers(self) -> None:
        source, name, settings = self.source, self.rendering.depth, self._settings
        depth = self._label_type() if self._labels else self.dtype
        stack = source and source.metadata.stack
        if name:
            depth = DEPTHS[name]
        elif depth.itemsize == 1 and depth.kind != "i":
            depth = DEPTHS["8"]
        elif self.kind in _DEPTHS_OF or (stack and stack.format == "ImageJ"):
            depth = DEPTHS[_DEPTHS_OF.get(self.kind, ("16",))[-1]]
        elif depth.itemsize == 8:
            depth = np.dtype(np.int32)  # few programs open a TIFF of 64 bits
        is_lossy = self.kind in ("JPEG", "AVIF") or settings["compression"] == "jpeg"
        if is_lossy and self._labels:
            raise GeometryError(f"{self.path} is lossy, which would mix the labels; write .png")
        if is_lossy and self._channels == 1:
            self.notes.append(f"{self.path} is lossy, so it does not keep the exact integers")
        nodata = source.metadata.nodata if source else None
        if self._mask is not None:
            # The input's marker may well be a class.
            is_apart = nodata is not None and not 0 <= nodata < max(self.shape[1], 255)
            if not (is_apart and can_hold(depth, nodata or 0)):
                is_spare = self._labels or depth.itemsize > 1
                nodata = np.nan if depth.kind == "f" else np.iinfo(depth).max if is_spare else None
            settings |= (
                {"nodata": nodata} if nodata is not None else {"nodata": None, "masked": True}
            )
        settings |= {"scales": (), "offsets": (), "units": (), "names": ()}
        if self._channels - self._has_alpha == 1:
            settings |= {"quality": 100, "icc": None, "colour_chunks": {}}
            settings["overviews"] = settings["overviews"] and "nearest"
        self._depth, self._samples = depth, Integers(self.path, depth, self._labels, nodata)

    def _describe_levels(self, grays: bool) -> None:
        """The input's depth and white, as far as the format has them."""
        source, name, white = self.source, self.rendering.depth, self.conversion.white
        own = None if source is None else source.dtype
        if name is None:
            name = next((key for key in DEPTHS if own is not None and DEPTHS[key] == own), "float")
            if name not in _DEPTHS_OF.get(self.kind, DEPTHS):
                name = "8" if source is None else _DEPTHS_OF[self.kind][-1]
                if source is not None:
                    self.notes.append(
                        f"{self.path} has {name} bits, but {self.feed.path} has {own}"
                    )
        depth = self._depth = DEPTHS[name]
        given = white or (source and source.metadata.white) or 1
        if depth.kind == "f":
            white = 1 if own is not None and own.kind == "u" and own.itemsize < 4 else given
        elif source and depth == own and (white or given > 255 or source.metadata.georeference):
            white = given  # such as 12 bits, which keep their values; a fax's one bit is stretched
        else:
            white = np.iinfo(depth).max
        if white != given or self.rendering.range != self.conversion.range:
            self._settings |= {"scales": (), "offsets": (), "units": ()}
        if self.rendering.denormalise:
            self.conversion.statistics(1 if self._joined else self.shape[1])
        nodata = source.metadata.nodata if source else None
        nodata = nodata if nodata is not None and can_hold(depth, nodata) else None
        self._samples = Levels(
            self.path, depth, white, nodata, grays, self.conversion, self.rendering
        )

    def _keeps_alpha(self) -> bool:
        source = self.source
        if source is None or not source.has_alpha or self.rendering.drop_alpha:
            return False
        if self.feed.takes_alpha and not self._gives_alpha:
            return False
        before = source.pixels.shape
        covers = is_scaled(before[2:], self.shape[2:]) or (
            not self._box and min(self.shape[2:]) > 1
        )
        if self.kind != "JPEG" and (self._gives_alpha or (covers and self.shape[0] == before[0])):
            return True
        if self._gives_alpha or source.is_transparent():
            reason = "JPEG has none" if self.kind == "JPEG" else "the result has another outline"
            raise GeometryError(
                f"{self.feed.path} has transparency, and {reason}; --drop-alpha leaves it out"
            )
        return False

    def open(self, files: contextlib.ExitStack) -> Any:
        """An array of the result's shape. The file is put in place when `files` ends well."""
        if self.axes is None:
            self.target = files.enter_context(create_image(self.path, self.shape, self.dtype))
            return self.target
        shape = self.shape[0], self._channels, *self.shape[2:]
        if self.kind in _ARRAYS:
            image = self._open_array(shape, files)
            if self._samples or self._mask is not None:
                image = self._through(image, self._array_samples)
        else:
            like = self.source.image if self.source else None
            target = create_image(
                self.path, shape, self._depth, like, box=self._box, **self._settings
            )
            self.target = files.enter_context(target)
            image = self._through(target, self._picture_samples)
        return arranged(channels_as_images(image) if self._joined else image, "NCHW", self.axes)

    def _open_array(self, shape: tuple[int, ...], files: contextlib.ExitStack) -> Any:
        feed, last = self.feed, self.conversion.channels_last
        stack = self.source and self.source.metadata.stack
        if stack and not last and 1 < shape[0] == np.prod(list(stack.planes.values())):
            axes, sizes = stack.layout(shape)
            self.target = files.enter_context(create_image(self.path, sizes, self._depth))
            return stacked(self.target, axes.replace("S", "C"))
        axes, own = feed.file_axes, self.axes or ""
        # A model that changes the order of the axes is meant to.
        if len(own) == 4 and own != (feed.model_axes or "NCHW") and not last:
            axes, last = "".join(axis for axis in own if axis in axes), own == "NHWC"
        if "C" not in axes and shape[1] > 1:
            axes = "HWC" if last else "CHW"
        if "N" not in axes and shape[0] != 1:
            axes = f"N{axes}"
        sizes = arranged_shape(shape, "NCHW", axes)
        self.target = files.enter_context(create_image(self.path, sizes, self._depth, axes=axes))
        return arranged(self.target, axes, "NCHW")

    def _through(self, image: Any, convert: Callable[[Window, Array, Any], Array]) -> Lazy:
        """The result, each block of which is converted and then written to `image`."""

        def write(window: Window, values: Array) -> None:
            for block in blocks(result, window):
                valid = True if self._mask is None else self._mask[block[0], ALL, *block[2:]]
                samples, first = (
                    convert(block, values[within(block, window)], valid),
                    block[1].start,
                )
                image[block[0], first : first + samples.shape[1], *block[2:]] = samples

        together, _, *sides = chunks_of(image)
        result = Lazy(self.shape, self.dtype, None, write, (together, self.shape[1], *sides))
        return result

    def _array_samples(self, _: Window, values: Array, valid: Any) -> Array:
        values = self._samples(values, valid) if self._samples else values
        return np.where(valid, values, self._depth.type(self._marker))

    def _picture_samples(self, window: Window, values: Array, valid: Any) -> Array:
        source, depth = self.source, self._depth
        assert self._samples is not None
        samples = self._samples(values, valid)
        if self._gives_alpha:
            return samples[:, : self._channels]
        if source is None or not self._has_alpha:
            return samples
        opaque = 1 if depth.kind == "f" else np.iinfo(depth).max
        cover = alpha.resampled(source.alpha, window, self.shape[2:])
        is_same = self._keeps_size and (depth, self._channels) == (source.dtype, source.colours + 1)
        if is_same and isinstance(self._samples, Levels) and alpha.near_edge(source.alpha, window):
            # The colours that were spread for the model give way to those that the input hid.
            channels = slice(window[1].start, window[1].start + samples.shape[1])
            samples = np.where(cover > 0, samples, source.pixels[window[0], channels, *window[2:]])
        if window[1].stop < self.shape[1]:
            return samples
        cover *= np.float32(opaque / (source.metadata.white or self.conversion.white or 1))
        cover = cover if depth.kind == "f" else np.rint(cover).clip(0, opaque)
        return np.concatenate([samples, cover.astype(depth)], axis=1)

    def losses(self) -> Iterator[str]:
        """Once it is written, what the file could not hold of the values."""
        return self._samples.losses() if self._samples else iter(())
