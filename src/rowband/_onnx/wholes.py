"""Values that are computed whole: by NumPy, or by our kernels for products and recurrences."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rowband._onnx.movement import VIEWS
from rowband._onnx.nodes import Array
from rowband._onnx.ops_recurrent import Cell
from rowband._onnx.pipelines import Store
from rowband._onnx.values import Value
from rowband._products import matmul
from rowband._recurrent.layer import Recurrent
from rowband._requests import Conditions
from rowband.planner.geometry import ceil_div


class WholePlan(NamedTuple):
    algorithm: str
    workspace_bytes: int
    predicted_seconds: float
    memory_limit: int
    threads: int = 1
    weight_bytes: int = 0


def _layer(value: Value, store: Store) -> Recurrent:
    cell: Cell = value.details
    return store.shared((value.name, cell.kind, *cell.options.items()), cell.weights, cell.layer)


def plan_whole(value: Value, store: Store, under: Conditions) -> WholePlan:
    costs, limit = under.costs, under.memory_limit or 0
    if value.op == "recurrent":
        layer = _layer(value, store)
        plan = layer.plan(value.inputs[0].shape, *under)
        name, seconds = f"{type(layer).__name__} kernel", plan.predicted_seconds
        return WholePlan(
            name, plan.workspace_bytes, seconds, limit, plan.threads, plan.weight_bytes
        )
    moved = sum(each.size_bytes for each in (value, *value.inputs)) + value.scratch_bytes
    seconds = costs.step if value.op in VIEWS else costs.call + moved * costs.memory_byte
    if value.op == "product":
        vectors = math.prod(value.shape[:-1]) * ceil_div(
            value.shape[-1], under.machine.vectors.lanes
        )
        seconds += vectors * value.inputs[0].shape[-1] * costs.fma
        return WholePlan("matrix product kernel", value.scratch_bytes, seconds, limit)
    detailed = value.op in ("activate", "reduce", "across")
    kind = value.details[0] if detailed else value.op
    return WholePlan(f"NumPy {kind}", value.scratch_bytes, seconds, limit)


def function_of(value: Value, plan: WholePlan, store: Store, threads: int) -> Callable[..., Any]:
    if value.op == "product":
        return functools.partial(matmul, threads=threads)
    if value.op != "recurrent":
        assert value.function is not None
        return value.function
    layer, has_lengths = _layer(value, store), value.details.has_lengths

    def recur(x: Array, *rest: Array) -> tuple[Array, ...]:
        states, lengths = (rest[:-1], rest[-1]) if has_lengths else (rest, None)
        state = states[0] if len(states) == 1 else states or None
        y, last = layer(x, state, lengths, threads, memory_limit=plan.memory_limit)
        return (y, *last) if isinstance(last, tuple) else (y, last)

    return recur
