"""A recurrent layer in the graph."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rowband._graph.axes import Sizes
from rowband._graph.values import Array, Op
from rowband._graph.weights import Store
from rowband.machine.records import record
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan


@record
class Recurrence(Op):
    """The inputs are x, then the states if any is given, then the lengths if they are given.
    The result is y and the last states, each of which an `Item` takes."""

    make_layer: Callable[..., Any]  # from the weights
    weights: Sequence[Array | None]
    recipe: Hashable  # all else that the layer depends on
    has_lengths: bool
    layer: Any = None
    is_quiet, in_numpy = True, False

    def with_weights(self, store: Store) -> Op:
        layer = store.made_from(self.weights, self.recipe, lambda: self.make_layer(*self.weights))
        return dataclasses.replace(self, layer=layer)

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        own = self.layer.plan(shapes[0], *under[:4], precision=under.precision)
        return plan._replace(
            algorithm=f"{type(self.layer).__name__} kernel" + ", int16" * own._rounds,
            precision="int16" if own._rounds else "float32",
            workspace_bytes=own.workspace_bytes,
            predicted_seconds=own.predicted_seconds,
            threads=own.threads,
            weight_bytes=own.weight_bytes,
        )

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        layer, has_lengths, limit = self.layer, self.has_lengths, plan.memory_limit
        precision = "fast" if plan.precision == "int16" else "float32"

        def recur(x: Array, *rest: Array) -> tuple[Array, ...]:
            states, lengths = (rest[:-1], rest[-1]) if has_lengths else (rest, None)
            state = states[0] if len(states) == 1 else states or None
            y, last = layer(x, state, lengths, threads, memory_limit=limit, precision=precision)
            return (y, *last) if isinstance(last, tuple) else (y, last)

        return recur
