"""Work that splits by batch only: one task for each share, with all other chunks joined."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._calls.arrays import as_array, is_dask
from rowband._dask.graphs import Chunks, TaskGraph, chunk_name, from_numpy, is_expression, model_key
from rowband.planner.geometry import Pair
from rowband.planner.sharding.batches import Operand


def arriving_shares(array: Any, axis: int | None) -> tuple[int, ...]:
    return (1,) if axis is None else tuple(filter(None, array.chunks[axis])) or (0,)


def _chunks(operand: Operand, shares: tuple[int, ...]) -> Chunks:
    return tuple(shares if at == operand.axis else (n,) for at, n in enumerate(operand.shape))


def _block(operand: Operand, number: int) -> tuple[int, ...]:
    return tuple(number if at == operand.axis else 0 for at in range(len(operand.shape)))


def _in_shares(array: Any, operand: Operand, shares: tuple[int, ...], given: Sequence[Any]) -> Any:
    if not is_dask(array):
        array = from_numpy(np.array(as_array(array, "an input")), given)
    # On a cluster Dask may choose its peer-to-peer method, which expressions lack.
    return array.rechunk(_chunks(operand, shares), method="tasks" if is_expression(array) else None)


def lazy_by_batch(
    model: Any,
    weights: Any,
    task_for: Callable[[Pair], Callable[..., list[Any]]],
    shares: tuple[int, ...],
    inputs: Sequence[tuple[Any, Operand] | None],
    outputs: Sequence[tuple[Operand, Any]],
) -> list[Any]:
    """A task is called with the model and its share of each input. Outputs come with their types.

    `weights` is the object that the model keeps for as long as its results stay the same.
    """
    given = [each[0] for each in inputs if each]
    split = [each and (_in_shares(*each, shares, given), each[1]) for each in inputs]
    named = [each and (chunk_name(each[0]), each[1]) for each in split]
    graph = TaskGraph("share", [each[0] for each in split if each])
    held = graph.hold(model_key(weights), model)
    for number, samples in enumerate(itertools.pairwise([0, *itertools.accumulate(shares)])):
        keys = (each and (each[0], *_block(each[1], number)) for each in named)
        graph.tasks[graph.name, number] = task_for(samples), held, *keys
    return [
        graph.array(
            _chunks(operand, shares),
            dtype,
            entry,
            {_block(operand, number): (number,) for number in range(len(shares))},
        )
        for entry, (operand, dtype) in enumerate(outputs)
    ]
