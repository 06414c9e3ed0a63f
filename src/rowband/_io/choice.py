"""Which part of a file is wanted: a series, a level, pages and bands."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from rowband._io.arrays import arranged, item
from rowband._io.image import Raster
from rowband._io.joining import as_bands, as_batch
from rowband.machine.errors import GeometryError

_Item = TypeVar("_Item")


def pick(items: Sequence[_Item], number: int, what: str, path: str, first: int = 0) -> _Item:
    if not first <= number < first + len(items):
        raise GeometryError(
            f"there is no {what} {number}: {path} has {len(items)}, counted from {first}"
        )
    return items[number - first]


class Choice(NamedTuple):
    """As `open_image` takes it."""

    page: int | str | None = None
    series: int | None = None
    level: int = 0
    bands: frozenset[int] = frozenset()  # empty for all
    voxel_order: str | None = None

    @property
    def codes(self) -> bool:
        """Band 1 of a file with a palette is its codes, as in GDAL."""
        return self.bands == {1}

    def pick_series(self, every: Sequence[_Item], path: str, names: Sequence[str] = ()) -> _Item:
        if self.series is None and len(every) > 1:
            listed = ", ".join(f"{number} is {name}" for number, name in enumerate(names[:8], 1))
            raise GeometryError(
                f"{path} has {len(every)} series{f' ({listed})' * any(names)}; choose one with "
                "--series N"
            )
        return pick(every, 1 if self.series is None else self.series, "series", path, 1)

    def require_page(self, count: int, path: str) -> None:
        if self.page is None and count > 1:
            raise GeometryError(
                f"{path} has {count} pages; choose one with --page N, run each with --page all, or "
                "take them as one image with --page channels"
            )

    def pick_pages(self, count: int, read: Callable[[int], Raster], path: str) -> Raster:
        self.require_page(count, path)
        if not isinstance(self.page, str):
            return read(pick(range(count), 1 if self.page is None else self.page, "page", path, 1))
        if count == 1 and self.page == "all":
            return read(0)
        pages = [read(index) for index in range(count)]
        if len({(p.pixels.shape, p.pixels.dtype, p.metadata.white, p.colours) for p in pages}) > 1:
            raise GeometryError(
                f"the pages of {path} differ in size or type; choose one with --page N"
            )
        if self.page == "all":
            return as_batch(pages)
        if pages[0].pixels.shape[1] > 1:
            raise GeometryError(f"--page channels needs gray pages, which {path} does not have")
        return as_bands(pages)

    def pick_planes(self, raster: Raster, path: str) -> Raster:
        """The pages of a stack are its planes, each with all of its channels."""
        stack, (count, channels, *_) = raster.metadata.stack, raster.pixels.shape
        if self.page in (None, "all") or (count, self.page) == (1, "channels"):
            return raster
        if isinstance(self.page, str):
            if channels > 1:
                raise GeometryError(f"{path} has channels of its own; leave out --page channels")
            metadata = dataclasses.replace(raster.metadata, stack=stack and stack.at_plane(0))
            return Raster(arranged(raster.pixels, "CNHW", "NCHW"), metadata.of_bands(()))
        assert self.page is not None
        if self.page > count and channels > 1:
            raise GeometryError(
                f"there is no page {self.page}: {path} has {count}, of {channels} channels, among "
                "which --bands chooses"
            )
        index = pick(range(count), self.page, "page", path, 1)
        plane = item(raster.pixels, index, True)
        return raster.changed(plane, stack=stack and stack.at_plane(index))
