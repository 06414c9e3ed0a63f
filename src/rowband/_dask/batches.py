"""Work that splits by batch only: one task for each share, with all other chunks joined."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._arrays import as_array
from rowband._dask import is_dask
from rowband._dask.graphs import Chunks, TaskGraph, dask_module, model_key, unique_name
from rowband.planner.geometry import Pair
from rowband.planner.sharding.batches import Operand


def arriving_shares(array: Any, axis: int | None) -> tuple[int, ...]:
    return (1,) if axis is None else tuple(filter(None, array.chunks[axis])) or (0,)


def _chunks(operand: Operand, shares: tuple[int, ...]) -> Chunks:
    return tuple(shares if at == operand.axis else (n,) for at, n in enumerate(operand.shape))


def _block(operand: Operand, number: int) -> tuple[int, ...]:
    return tuple(number if at == operand.axis else 0 for at in range(len(operand.shape)))


def _in_shares(array: Any, operand: Operand, shares: tuple[int, ...]) -> Any:
    if not is_dask(array):
        values = np.array(as_array(array, "an input"))
        array = dask_module("array").from_array(values, name=unique_name("input"))
    return array.rechunk(_chunks(operand, shares))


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
    split = [each and (_in_shares(*each, shares), each[1]) for each in inputs]
    graph = TaskGraph("share", [each[0] for each in split if each])
    held = graph.hold(model_key(weights), model)
    for number, samples in enumerate(itertools.pairwise([0, *itertools.accumulate(shares)])):
        keys = (each and (each[0].name, *_block(each[1], number)) for each in split)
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
