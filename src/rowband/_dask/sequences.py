"""A recurrent layer on a Dask array: one task for each chunk of the batch."""

import copy
import functools
from typing import Any

import numpy as np

from rowband._calls.arrays import as_array, is_dask
from rowband._calls.requests import limit_bytes, thread_ceiling
from rowband._dask.batches import arriving_shares, lazy_by_batch
from rowband._dask.graphs import check_lazy
from rowband._dask.tasks import Limits, task_threads
from rowband.planner.geometry import Pair
from rowband.planner.recurrent.meshes import recurrent_split_axis
from rowband.planner.sharding.batches import Operand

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
        precision=limits.precision,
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


def lazy_sequences(
    layer: Any,
    x: Any,
    state: Any,
    lengths: Any,
    batch_sizes: Any,
    threads: Any,
    memory_limit: Any,
    precision: Any,
) -> tuple[Any, Any]:
    """Chunks along time and features are joined. Packed sequences are one task."""
    check_lazy(x, f"{layer._label}: x")
    lengths, batch_sizes = (
        None if counts is None else as_array(counts, f"{layer._label}: {name}").copy()
        for counts, name in ((lengths, "lengths"), (batch_sizes, "batch_sizes"))
    )
    form, _ = layer._form(x.shape, lengths, batch_sizes)
    planned = layer._pass("infer", form, 1, memory_limit, precision)
    planned.states(_stand_in(state))
    axis = recurrent_split_axis(x.shape, layer.batch_first)
    state_axis = None if axis is None else _STATE_BATCH_AXIS
    shares, net = arriving_shares(x, axis), layer._net
    paired = net.cell == "lstm"
    sizes = (net.state_size, net.hidden_size)[: 1 + paired]
    states = [Operand(form.state_shape(net, size), state_axis) for size in sizes]
    first = zip((state or (None, None)) if paired else [state], states, strict=True)
    limits = Limits(
        thread_ceiling(threads),
        limit_bytes(memory_limit),
        len(shares),
        None,
        planned.plan.precision,
    )

    def task_for(samples: Pair) -> Any:
        own = lengths if lengths is None or axis is None else lengths[slice(*samples)]
        return functools.partial(_run, limits, own, batch_sizes)

    y, *last = lazy_by_batch(
        copy.copy(layer),  # which may be given new weights before the result is computed
        layer._weights,
        task_for,
        shares,
        [(x, Operand(x.shape, axis)), *(None if each[0] is None else each for each in first)],
        [(each, np.float32) for each in (Operand(planned.plan.output_shape, axis), *states)],
    )
    return y, tuple(last) if paired else last[0]
