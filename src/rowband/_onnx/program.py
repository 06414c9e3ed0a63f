"""Running a plan's parts. Arrays pass between them through a list of slots."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from rowband._allocation import make_room, new_result
from rowband._network import Options
from rowband._onnx.arithmetic import saturated
from rowband._onnx.images import Door
from rowband._onnx.movement import VIEWS
from rowband._onnx.parting import reads_of, writes_of
from rowband._onnx.pipelines import Pipeline, SlicedView, viewer
from rowband._onnx.plan import PartsPlan
from rowband._onnx.values import Value
from rowband._onnx.wholes import WholePlan, function_of
from rowband.engine._executor import run_whole
from rowband.engine.streaming import computed
from rowband.machine.errors import GeometryError, RowbandError
from rowband.planner.plan import Plan
from rowband.planner.report import printable

Slots: TypeAlias = list[Any]
Action: TypeAlias = Callable[[Slots], None]

# Those that raise no floating-point warning, so that a call need not silence any.
_QUIET = (*VIEWS, "copy", "concat", "pad", "take", "product", "recurrent")

# So much spare memory may lie idle beyond the plan, within the slack of its promise.
_IDLE_BYTES = 2 << 20


def _whole_action(
    function: Callable[..., Any], reads: Sequence[int], write: int, name: str
) -> Action:
    fetch = itemgetter(*reads) if len(reads) > 1 else lambda slots: [slots[i] for i in reads]

    def action(slots: Slots) -> None:
        try:
            slots[write] = function(*fetch(slots))
        except RowbandError:
            raise
        except (IndexError, ValueError) as error:
            raise GeometryError(f"{printable(name)}: {error}") from error

    return action


def _room_makers(plan: PartsPlan) -> Iterator[list[Action]]:
    """For each part, what keeps the memory that earlier parts have freed within the plan."""

    def making(*room: Any) -> Action:
        return lambda _: make_room(*room)

    allowed, shelved_bytes = plan.workspace_bytes + _IDLE_BYTES, 0
    for part, own, held in zip(plan._parts.parts, plan._plans, plan._held, strict=True):
        idle_bytes = allowed - held - own.workspace_bytes
        in_engine = isinstance(part, Pipeline) or part.op in ("product", "recurrent")
        results = [value.size_bytes for value in writes_of(part)] * in_engine
        workspace_bytes = own.workspace_bytes * in_engine
        yield [making(idle_bytes, results, workspace_bytes)] * (shelved_bytes > idle_bytes)
        shelved_bytes += sum(results) + workspace_bytes


def _releasing(spent: Sequence[int]) -> Action:
    def action(slots: Slots) -> None:
        for slot in spent:
            slots[slot] = None

    return action


class Program:
    """Immutable, so any number of threads may run it at once."""

    def __init__(self, plan: PartsPlan) -> None:
        self.plan, parts = plan, plan._parts
        touched = [[*reads_of(part), *writes_of(part)] for part in parts.parts]
        values = dict.fromkeys(itertools.chain(parts.inputs.values(), *touched))
        self._slot = {value: slot for slot, value in enumerate(values)}
        self._rest = [value.data for value in values][len(parts.inputs) :]
        self._results = [self._slot[value] for value in parts.outputs.values()]
        last = {self._slot[value]: i for i, each in enumerate(touched) for value in each}
        self._spent: list[list[int]] = [[] for _ in touched]
        for slot, number in last.items():
            if slot >= len(parts.inputs) and slot not in self._results:
                self._spent[number].append(slot)
        self._quiet = all(isinstance(part, Pipeline) or part.op in _QUIET for part in parts.parts)
        self._actions = list(map(self._action, parts.parts, plan._plans))
        self._before = list(_room_makers(plan))
        self._flat = [
            each
            for before, action, spent in zip(self._before, self._actions, self._spent, strict=True)
            for each in (*before, action, *[_releasing(spent)] * bool(spent))
        ]

    def _action(self, part: Pipeline | Value, plan: Plan | WholePlan) -> Action:
        if isinstance(part, Value):
            assert isinstance(plan, WholePlan)
            function = function_of(part, plan, self.plan._parts.store, self.plan._under.threads)
            reads = [self._slot[value] for value in part.inputs]
            return _whole_action(function, reads, self._slot[part], part.name)
        assert isinstance(plan, Plan)
        program = part.model._network.program(plan)
        entries = [(self._slot[door.value], viewer(door)) for door in part.entries]
        exits = [
            (self._slot[d.value], viewer(d), d.value.shape, d.value.size_bytes) for d in part.exits
        ]

        def action(slots: Slots) -> None:
            outputs = []
            for slot, view, shape, size_bytes in exits:
                slots[slot] = result = new_result(shape, size_bytes)
                outputs.append(view(result))
            run_whole(program, [view(slots[slot]) for slot, view in entries], outputs)

        return action

    def run(self, arrays: list[Any]) -> list[Any]:
        """On plain arrays, with no check, progress or `out`."""
        slots = arrays + self._rest
        if self._quiet:
            for action in self._flat:
                action(slots)
        else:
            with np.errstate(all="ignore"):
                for action in self._flat:
                    action(slots)
        return [np.asarray(slots[slot], order="C") for slot in self._results]

    def _watched(self, part: Pipeline, plan: Plan, slots: Slots, progress: Any) -> None:
        def seen(door: Door) -> Any:
            array = slots[self._slot[door.value]]
            plain = isinstance(array, np.ndarray | np.generic)
            return viewer(door)(array) if plain else SlicedView(array, door)

        for value in part.writes:
            if slots[self._slot[value]] is None:
                slots[self._slot[value]] = new_result(value.shape, value.size_bytes)
        inputs = dict(zip(part.entry_names, map(seen, part.entries), strict=True))
        out = dict(zip(part.exit_names, map(seen, part.exits), strict=True))
        part.model._network.call(inputs, Options(out=out, progress=progress, plan=plan))

    def run_watched(
        self, arrays: list[Any], outs: Sequence[Any], progress: Callable[[int, int], object] | None
    ) -> list[Any]:
        """On any arrays. Progress is counted in predicted microseconds."""
        parts, plans, slots = self.plan._parts, self.plan._plans, arrays + self._rest
        for value in parts.read_whole():
            slots[self._slot[value]] = held(slots[self._slot[value]])
        direct = parts.written_directly()
        for value, out in zip(parts.outputs.values(), outs, strict=False):
            if value in direct:
                slots[self._slot[value]] = out
        shares = [math.ceil(1e6 * plan.predicted_seconds) or 1 for plan in plans]
        finished, reported, whole = 0, -1, sum(shares)

        def report(done: int, total: int) -> None:
            nonlocal reported
            if progress is not None and (now := finished + share * done // total) > reported:
                progress(reported := now, whole)

        for part, plan, before, action, spent, share in zip(
            parts.parts, plans, self._before, self._actions, self._spent, shares, strict=True
        ):
            for prepare in before:
                prepare(slots)
            if isinstance(part, Pipeline) and isinstance(plan, Plan):
                self._watched(part, plan, slots, progress and report)
            else:
                with np.errstate(all="ignore"):
                    action(slots)
            _releasing(spent)(slots)
            report(1, 1)
            finished += share
        for value, out in zip(parts.outputs.values(), outs, strict=False):
            if value not in direct and value.size:
                out[_all_of(out)] = saturated(slots[self._slot[value]], np.dtype(out.dtype))
        return list(outs) or [np.asarray(slots[slot], order="C") for slot in self._results]


def _all_of(array: Any) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in array.shape)


def held(array: Any) -> Any:
    """An array-like, read whole."""
    return np.asarray(array if isinstance(array, np.ndarray) else computed(array[_all_of(array)]))
