"""A large array of which only some boxes are at hand, sliced in the coordinates of the whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband.machine.errors import GeometryError
from rowband.planner.sharding.mesh import Box, box_elements, box_shape, overlap


def slices_within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(box, outer, strict=True))


def _box_of(key: tuple[slice, ...]) -> Box:
    return tuple((span.start, span.stop) for span in key)


class Mosaic:
    """The parts do not overlap. A slice beyond them has a wrong result, so it is an error."""

    def __init__(self, shape: tuple[int, ...], boxes: Sequence[Box], parts: Sequence[Any]) -> None:
        self.shape, self.parts = shape, list(zip(boxes, parts, strict=True))
        for box, part in self.parts:
            if tuple(part.shape) != box_shape(box):
                raise GeometryError(
                    f"a chunk of the input gave shape {tuple(part.shape)} where its Dask array "
                    f"declares {box_shape(box)}"
                )
            if np.ma.is_masked(part):
                raise TypeError("a chunk of the input has masked values; fill them first")
        self.dtype = np.result_type(*{part.dtype for part in parts} or [np.float32])

    def _touching(self, wanted: Box) -> list[tuple[Box, Box, Any]]:
        shared = ((overlap(wanted, box), box, part) for box, part in self.parts)
        found = [each for each in shared if box_elements(each[0])]
        if sum(box_elements(common) for common, _, _ in found) != box_elements(wanted):
            raise GeometryError(
                f"a task needs {wanted} of an array, but was not given all of it; run the same "
                "release of rowband on the client and the workers"
            )
        return found

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        wanted = _box_of(key)
        found = self._touching(wanted)
        if len(found) == 1:
            _, box, part = found[0]
            return part[slices_within(wanted, box)]
        values = np.empty(box_shape(wanted), self.dtype)
        for common, box, part in found:
            values[slices_within(common, wanted)] = part[slices_within(common, box)]
        return values

    def __setitem__(self, key: tuple[slice, ...], values: Any) -> None:
        wanted = _box_of(key)
        for common, box, part in self._touching(wanted):
            part[slices_within(common, box)] = values[slices_within(common, wanted)]
