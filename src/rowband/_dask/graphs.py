"""What the task graphs of all layers share: the model's one key, and arrays made of tasks."""

import operator
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowband._calls.arrays import as_input, is_dask
from rowband._calls.requests import Options
from rowband.machine.errors import GeometryError, import_extra

Chunks = tuple[tuple[int, ...], ...]

_model_keys: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def dask_module(name: str) -> Any:
    return import_extra(f"dask.{name}", "'dask[array]'", "a Dask array")


def unique_name(kind: str) -> str:
    return f"rowband-{kind}-{uuid.uuid4().hex}"


def model_key(weights: Any) -> str:
    """The same in every graph, so a worker receives and reorders the weights once."""
    return _model_keys.setdefault(weights, unique_name("model"))


def is_expression(array: Any) -> bool:
    """Whether a Dask array is of the kind that `array.query-planning` makes."""
    return not isinstance(array, dask_module("array.core").Array)


def chunk_name(array: Any) -> str:
    """The name in its chunks' keys. An expression's own name changes as Dask lowers it."""
    name: str = array.expr.lower_completely().name if is_expression(array) else array.name
    return name


def from_numpy(values: Any, beside: Sequence[Any]) -> Any:
    """A Dask array of the same kind as those among `beside`."""
    planned = any(map(is_expression, filter(is_dask, beside)))
    module = dask_module("array" if planned else "array.core")
    return module.from_array(values, name=unique_name("input"))


def _expression_array(graph: Any, name: str, chunks: Chunks, meta: Any) -> Any:
    """Dask has no public way from a graph to an expression. Without a token it would hash the
    whole graph, weights and pixels included."""
    keys = [(name, *at) for at in np.ndindex(*map(len, chunks))]
    from_graph = dask_module("array._array_expr._io").FromGraph
    expression = from_graph(dict(graph), meta, chunks, keys, "rowband", _determ_token=name)
    return dask_module("array").Array(expression)


def check_lazy(array: Any, name: str) -> None:
    """What can be known of a Dask array without computing it. Other arrays pass."""
    if not is_dask(array):
        return
    as_input(np.empty(0, array.dtype), name)
    if isinstance(array._meta, np.ma.MaskedArray):
        raise TypeError(f"{name} is masked, and the mask would be lost; use dask.array.ma.filled")
    if any(map(np.isnan, array.shape)):
        raise GeometryError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")


def check_no_progress(options: Options) -> None:
    if options.progress is not None:
        raise GeometryError("progress cannot follow a lazy result; use Dask's own progress bar")


class Held:
    """A value in a graph. Dask would take a bare callable for a task, and copy small data into
    every task that reads it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


class TaskGraph:
    """Tasks named `name`, each of which makes a chunk of one array, or a list with one of each."""

    def __init__(self, kind: str, sources: Sequence[Any]) -> None:
        self.name, self._sources = unique_name(kind), sources
        self.tasks: dict[Any, Any] = {}

    def hold(self, key: str, value: Any) -> str:
        self.tasks[key] = (Held(value),)
        return key

    def array(
        self,
        chunks: Chunks,
        dtype: Any = np.float32,
        entry: int | None = None,
        blocks: Mapping[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> Any:
        """Of the tasks' results, or of one entry of each. `blocks` gives each chunk's task."""
        graphs, name = dask_module("highlevelgraph").HighLevelGraph, self.name
        graph = graphs.from_collections(name, self.tasks, self._sources)
        if entry is not None:
            name = unique_name("output")
            places = blocks or {at: at for at in np.ndindex(*map(len, chunks))}
            layer = {
                (name, *at): (operator.itemgetter(entry), (self.name, *task))
                for at, task in places.items()
            }
            graph = graphs({**graph.layers, name: layer}, {**graph.dependencies, name: {self.name}})
        meta = np.empty((0,) * len(chunks), dtype)
        if any(map(is_expression, self._sources)):
            return _expression_array(graph, name, chunks, meta)
        return dask_module("array.core").Array(graph, name, chunks, meta=meta)
