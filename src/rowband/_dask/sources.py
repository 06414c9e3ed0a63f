"""How the parts of an input reach the tasks that read them."""

import bisect
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from rowband._calls.arrays import is_dask
from rowband._dask.graphs import TaskGraph, chunk_name, dask_module, unique_name
from rowband._dask.mosaic import slices_within
from rowband.planner.requests import Request
from rowband.planner.sharding.mesh import Box, box_elements, box_shape, overlap

# Stored chunks with shorter sides are cheaper to decode again than to share between tasks.
_SHARED_SIDE = 256


class _Chunked:
    """An input in chunks. A part is cut out where its chunk is, so only halos travel."""

    def __init__(self, name: str, edges: Sequence[Sequence[int]], graph: TaskGraph) -> None:
        self._name, self._edges, self._graph = name, edges, graph
        self._part_name = unique_name("part")
        self._keys: dict[Box, Any] = {}
        self._cut = dask_module("array.chunk").getitem

    def parts(self, region: Box) -> dict[Box, Any]:
        touched = (
            range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
            for edges, (start, stop) in zip(self._edges, region, strict=True)
        )
        found = {}
        for at in itertools.product(*touched):
            chunk = tuple(
                (edges[i], edges[i + 1]) for edges, i in zip(self._edges, at, strict=True)
            )
            part = overlap(chunk, region)
            if box_elements(part):
                found[part] = self._part(part, chunk, at)
        return found

    def _part(self, part: Box, chunk: Box, at: tuple[int, ...]) -> Any:
        if part == chunk:
            return self._name, *at
        if part not in self._keys:
            key = self._keys[part] = self._part_name, *at, len(self._keys)
            cut = functools.partial(self._cut, index=slices_within(part, chunk))
            self._graph.tasks[key] = cut, (self._name, *at)
        return self._keys[part]


class _StoredChunks(_Chunked):
    """An input such as a zarr array, in which any read decodes a whole large chunk.

    A task reads for itself the chunks that it needs much of. Each chunk is read once more for all
    the halos that it holds, so between tasks only those stay in memory.
    """

    def __init__(self, array: Any, chunk: Sequence[int], graph: TaskGraph) -> None:
        sides = zip(array.shape, chunk, strict=True)
        edges = [[*range(0, extent, size), extent] for extent, size in sides]
        super().__init__(unique_name("read"), edges, graph)
        self._source = graph.hold(unique_name("source"), array)

    def _read(self, box: Box) -> tuple[Any, str]:
        return operator.itemgetter(tuple(itertools.starmap(slice, box))), self._source

    def _part(self, part: Box, chunk: Box, at: tuple[int, ...]) -> Any:
        if 4 * box_elements(part) >= box_elements(chunk):
            return self._read(part)
        self._graph.tasks[self._name, *at] = self._read(chunk)
        return super()._part(part, chunk, at)


class _Window:
    """A box of a stored array, which a task reads by regions as it goes."""

    def __init__(self, box: Box, array: Any) -> None:
        self._box, self._array, self.dtype = box, array, array.dtype
        self.shape = box_shape(box)

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        pairs = zip(key, self._box, strict=True)
        return self._array[tuple(slice(s.start + at, s.stop + at) for s, (at, _) in pairs)]


class _Stored:
    """Any other input that is read by slices. Tasks read it themselves, and nothing travels."""

    def __init__(self, array: Any, graph: TaskGraph) -> None:
        self._key = graph.hold(unique_name("source"), array)

    def parts(self, region: Box) -> dict[Box, Any]:
        part = functools.partial(_Window, region), self._key
        return {region: part} if box_elements(region) else {}


def chunk_shape(array: Any, request: Request) -> tuple[int, ...] | None:
    """Of an input whose chunks the pieces had better follow."""
    if is_dask(array):
        return tuple(map(max, array.chunks))
    chunk = getattr(array, "chunks", None)
    if not isinstance(chunk, tuple) or not all(isinstance(size, int) for size in chunk):
        return None
    return chunk if min(request.spatial(chunk)) >= _SHARED_SIDE else None


def source_of(array: Any, request: Request, cut: bool, graph: TaskGraph) -> _Chunked | _Stored:
    """An image that is not `cut` into pieces has no halos, and may be too large to read at once."""
    if is_dask(array):
        edges = [[0, *itertools.accumulate(sizes)] for sizes in array.chunks]
        return _Chunked(chunk_name(array), edges, graph)
    chunk = chunk_shape(array, request)
    return _StoredChunks(array, chunk, graph) if chunk and cut else _Stored(array, graph)
