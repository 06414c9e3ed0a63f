"""A recurrent layer on a Dask array: one task for each chunk of the batch."""

import copy
import functools
import itertools
from typing import Any

import numpy as np

from rowband._arrays import as_array
from rowband._dask import is_dask
from rowband._dask.graphs import TaskGraph, check_lazy, dask_module, model_key, unique_name
from rowband._dask.tasks import Limits, task_threads
from rowband._requests import limit_bytes, thread_ceiling
from rowband.planner.sharding.batches import recurrent_split_axis

_STATE_BATCH_AXIS = 1


def _run(
    limits: Limits, lengths: Any, batch_sizes: Any, layer: Any, x: Any, *state: Any
) -> list[Any]:
    paired = layer._net.cell == "lstm"
    y, last = layer(
        x,
        state if paired else state[0],
        lengths,
        task_threads(limits),
        batch_sizes=batch_sizes,
        memory_limit=limits.memory_limit,
    )
    return [y, *last] if paired else [y, last]


def _stand_in(state: Any) -> Any:
    """The state with zeros in place of its Dask arrays, to be checked as any other."""
    if isinstance(state, tuple | list) and any(map(is_dask, state)):
        return tuple(map(_stand_in, state))
    if not is_dask(state):
        return state
    check_lazy(state, "the state")
    return np.broadcast_to(np.zeros((), state.dtype), state.shape)


def _chunks(shape: tuple[int, ...], axis: int | None, shares: tuple[int, ...]) -> Any:
    return tuple(shares if at == axis else (size,) for at, size in enumerate(shape))


def _block(rank: int, axis: int | None, number: int) -> tuple[int, ...]:
    return tuple(number if at == axis else 0 for at in range(rank))


def lazy_sequences(
    layer: Any, x: Any, state: Any, lengths: Any, batch_sizes: Any, threads: Any, memory_limit: Any
) -> tuple[Any, Any]:
    """Chunks along time and features are joined. Packed sequences are one task."""
    check_lazy(x, f"{layer._label}: x")
    lengths, batch_sizes = (
        None if counts is None else as_array(counts, f"{layer._label}: {name}").copy()
        for counts, name in ((lengths, "lengths"), (batch_sizes, "batch_sizes"))
    )
    form, _ = layer._form(x.shape, lengths, batch_sizes)
    planned = layer._pass("infer", form, 1, memory_limit)
    planned.states(_stand_in(state))
    axis = recurrent_split_axis(x.shape, layer.batch_first)
    state_axis = None if axis is None else _STATE_BATCH_AXIS
    shares = (1,) if axis is None else tuple(filter(None, x.chunks[axis])) or (0,)
    net, paired = layer._net, layer._net.cell == "lstm"
    state_shapes = [
        form.state_shape(net, n) for n in (net.state_size, net.hidden_size)[: 1 + paired]
    ]

    def spread(array: Any, along: int | None) -> Any:
        if array is not None and not is_dask(array):
            values = as_array(array, "the state").copy()
            array = dask_module("array").from_array(values, name=unique_name("state"))
        return None if array is None else array.rechunk(_chunks(array.shape, along, shares))

    first = (state or (None, None)) if paired else [state]
    operands = [(spread(x, axis), axis), *((spread(h, state_axis), state_axis) for h in first)]
    graph = TaskGraph("sequences", [array for array, _ in operands if array is not None])
    # A copy, since the layer may be given new weights before the result is computed.
    model = graph.hold(model_key(layer._weights), copy.copy(layer))
    limits = Limits(thread_ceiling(threads), limit_bytes(memory_limit), len(shares))
    for number, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(shares)])):
        own = lengths if lengths is None or axis is None else lengths[start:stop]
        keys = (
            None if array is None else (array.name, *_block(array.ndim, along, number))
            for array, along in operands
        )
        run = functools.partial(_run, limits, own, batch_sizes)
        graph.tasks[graph.name, number] = run, model, *keys
    results = [(planned.plan.output_shape, axis), *((shape, state_axis) for shape in state_shapes)]
    y, *last = (
        graph.array(
            _chunks(shape, along, shares),
            entry=entry,
            blocks={_block(len(shape), along, n): (n,) for n in range(len(shares))},
        )
        for entry, (shape, along) in enumerate(results)
    )
    return y, tuple(last) if paired else last[0]
