"""The front end of every call and dry run, with the calls that it has prepared."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._allocation import check_memory, is_large
from rowband._arguments import whole
from rowband._arrays import as_array, as_input, as_output, check_apart, mapping_of
from rowband._dask import holds_dask
from rowband._graph.axes import Sizes
from rowband._graph.passes.partition import Partition, Whole
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import Array
from rowband._requests import Options, by_name, chosen_precision, limit_bytes, thread_ceiling
from rowband._session.compiler import Compiler, Signature
from rowband._session.forks import Fork, Turn
from rowband._session.runner import Runner, Shortcut
from rowband._session.sized import Sized
from rowband._session.views import read_whole
from rowband.engine._program import Program
from rowband.engine.compilation import compile_schedule
from rowband.engine.weights import Parameters
from rowband.machine.caching import LRU
from rowband.machine.errors import CapacityError, GeometryError, UnsupportedError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sizes import Slots, resolved

_MOST_CALLS = 32
_PLAIN_TYPES = frozenset("?bBhHiIlLqQefd")

# About what a call costs when it cannot take a shortcut.
_CALL_SECONDS = 10e-6


class _PlanKey(NamedTuple):
    partition: Partition
    shapes: tuple[Sizes, ...]
    under: Conditions
    streamed: bool
    copied_out: bool  # whether an output is made whole, and then copied into `out`


def _plan_key(
    sized: Sized, signature: Signature, under: Conditions, streamed: bool, has_out: bool
) -> _PlanKey:
    partition = sized.partition
    direct = partition.written_directly.issuperset(partition.outputs.values())
    shapes = *signature.shapes, *(tuple(fork.numbers(data)) for fork, _, data in signature.turns)
    return _PlanKey(partition, shapes, under, streamed, has_out and not direct)


class _Call:
    """A model at one size, under one set of conditions."""

    def __init__(self, sized: Sized, key: Any, plan: Plan, is_steered: bool) -> None:
        self.sized, self.key = sized, key
        self.plan: Plan | None = plan
        self.runner: Runner | None = None
        self.seconds = plan.predicted_seconds + _CALL_SECONDS
        # A plan that was made without a search gets one once its runs could have repaid it.
        schedules = (part for part in plan._parts if isinstance(part, Schedule))
        self.unpaid_seconds = sum([schedule.repaying_seconds for schedule in schedules])
        self.is_quick = self.unpaid_seconds > 0
        self.is_small = not is_large(plan.workspace_bytes + plan.output_bytes)
        self.is_steered = is_steered  # by the values of the inputs
        self.minds_disk = key is not None and plan._minds_disk

    def suits_disk(self, options: Options) -> bool:
        plan = self.plan
        return plan is None or plan._suits_disk(options.conditions().scratch_room)

    @property
    def shortcut(self) -> Shortcut | None:
        settled = self.is_small and not self.is_quick and not self.is_steered
        return self.runner.shortcut if settled and self.runner else None


class _Steering:
    """A fork at one size, and where each value that it has seen leads."""

    def __init__(self, fork: Fork, signature: Signature, slots: Slots) -> None:
        self.fork, self.signature, self.slots = fork, signature, slots
        self.probe: _Call | None = None
        self.branches = LRU[Hashable, "_Call | _Steering"](_MOST_CALLS)

    def turned(self, data: Array) -> Signature:
        turn = Turn(self.fork, self.slots, np.array(data))
        return self.signature._replace(turns=(*self.signature.turns, turn))


def _is_plain(array: Any) -> bool:
    """In memory, and in need of no check or conversion."""
    if type(array) is not np.ndarray or array.dtype.char not in _PLAIN_TYPES:
        return False
    return array.base is None or mapping_of(array) is None


def check_conditions(plan: Plan, options: Options) -> None:
    """That a caller's plan suits this CPU, and the ceilings of the call."""
    here, there = this_machine(), plan.machine
    if (here.architecture, here.isa) != (there.architecture, there.isa):
        raise UnsupportedError(
            f"the plan is for {there.architecture} {there.isa}, but this process runs "
            f"{here.architecture} {here.isa}; plan again without machine="
        )
    if options.precision is not None and chosen_precision(options.precision) != plan.precision:
        raise GeometryError(
            f"precision={options.precision!r}, but the plan is for {plan.precision!r}"
        )
    if plan.threads > (thread_ceiling(options.threads) or math.inf):
        raise GeometryError(f"threads={options.threads}, but the plan uses {plan.threads}")
    if plan.workspace_bytes > (limit_bytes(options.memory_limit) or math.inf):
        raise CapacityError(
            f"memory_limit={options.memory_limit!r}, but the plan needs "
            f"{format_bytes(plan.workspace_bytes)}; plan again with that limit"
        )


def _is_for(plan: Plan, sized: Sized) -> bool:
    parts = sized.partition.parts
    if (
        len(parts) != len(plan._parts)
        or sized.shapes(sized.partition.outputs) != plan.output_shapes
    ):
        return False
    for part, own in zip(parts, plan._parts, strict=True):
        if isinstance(part, Whole):
            if isinstance(own, Schedule) or sized.whole_plan(part, plan._under)[1:3] != own[1:3]:
                return False
            continue
        request = sized.request(part, plan._under, False)
        network, _ = part.graph.network(sized.slots, request.images, plan._under)
        if not isinstance(own, Schedule) or own.request[:3] != request[:3]:
            return False
        if own.network.outline() != network.outline():
            return False
    return True


def check_plan(plan: Plan, sized: Sized) -> None:
    if not _is_for(plan, sized):
        raise GeometryError(
            "the plan was made for another network, or for other types or values of its inputs; "
            "call this one's plan()"
        )
    if plan.sharding and not sized.partition.pipeline:
        raise GeometryError("this plan is for the shares of a mesh; plan again without mesh")


def signature_of(arrays: Sequence[Any], options: Options) -> Signature:
    shapes, plan = tuple([tuple(array.shape) for array in arrays]), options.plan
    if plan is not None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from plan(), not be {type(plan).__name__}")
        if list(shapes) != list(plan.input_shapes.values()):
            raise GeometryError(
                f"the plan is for input {plan.input_shapes}, not for {list(shapes)}"
            )
        if options.channels_last and not plan._channels_last:
            raise GeometryError("channels_last=True, but the plan was made without it")
        check_conditions(plan, options)
    last = bool(options.channels_last) if plan is None else plan._channels_last
    return Signature(shapes, tuple([np.dtype(array.dtype) for array in arrays]), last)


class Session:
    """Any number of threads may use it at once."""

    def __init__(
        self, compiler: Compiler, own: Mapping[Parameters, Parameters] | None = None
    ) -> None:
        """Layers that differ only in their weights share a compiler. `own` then has this one's."""
        self.compiler, self._own = compiler, own
        self.input_names = [port.name for port in compiler.body.inputs]
        self._calls = LRU[Hashable, Any](_MOST_CALLS)
        self.shortcuts = LRU[Hashable, Shortcut](_MOST_CALLS)

    def program(self, part: Pipeline, schedule: Schedule, sized: Sized) -> Program:
        parameters = part.parameters_at(sized.slots)
        if self._own is None:
            return compile_schedule(schedule, parameters, part.attachments)
        return compile_schedule(schedule, [self._own.get(each, each) for each in parameters], {})

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        return self._calls.find(key) or self._calls.keep(key, make())

    def feeding(self, given: Any) -> "Session":
        """That of the model whose inputs include the optional ones that are given."""
        body = self.compiler.body
        names = frozenset(body.optional).intersection(given if isinstance(given, Mapping) else ())
        if not names:
            return self
        session: Session = self.cached(names, lambda: Session(Compiler(body.feeding(names))))
        return session

    def _planned(self, sized: Sized, key: _PlanKey, effort: str) -> Plan:
        """Free space is no part of a plan's key, since it differs from call to call."""
        lasting = key._replace(under=key.under.on_any_disk())
        plan = self.compiler.plans.find(lasting)
        if (
            plan is None
            or (effort == "explained" and not plan._is_explained)
            or not plan._suits_disk(key.under.scratch_room)
        ):
            plan = sized.plan(key.under, key.streamed, key.copied_out, effort)
            if not any(
                isinstance(part, Schedule) and part.repaying_seconds for part in plan._parts
            ):
                self.compiler.plans.keep(lasting, plan)
        return plan

    def _prepare(self, signature: Signature, options: Options, streamed: bool) -> _Call | _Steering:
        found, slots = (self.compiler.after if signature.turns else self.compiler.at)(signature)
        if isinstance(found, Fork):
            return _Steering(found, signature, slots)
        return self._call_of(Sized(found, slots), signature, options, streamed)

    def _call_of(
        self, sized: Sized, signature: Signature, options: Options, streamed: bool
    ) -> _Call:
        plan, is_steered = options.plan, bool(signature.turns)
        if plan is not None:
            if is_steered:  # then the parts of the probes come first
                own = slice(-len(sized.partition.parts), None)
                plan = dataclasses.replace(
                    plan, _parts=plan._parts[own], _held_bytes=plan._held_bytes[own]
                )
            check_plan(plan, sized)
            return _Call(sized, None, plan, is_steered)
        key = _plan_key(sized, signature, options.conditions(), streamed, options.out is not None)
        return _Call(sized, key, self._planned(sized, key, "quick"), is_steered)

    def _probe(
        self, at: _Steering, arrays: list[Any], options: Options, plain: bool
    ) -> tuple[Array, list[Any]]:
        """The data that a fork needs, and the inputs of the leg after it."""
        fork, plan = at.fork, options.plan
        if fork.probe is None:
            return read_whole(arrays[fork.reads[0]]), arrays
        limits = options.limits()
        if plan:
            limit, scratch = plan._under.memory_limit, plan._under.scratch
            limits = Options(plan.threads, limit, scratch=scratch, precision=plan.precision)
        if at.probe is None:
            streamed = any(x is not None and not isinstance(x, np.ndarray) for x in arrays)
            at.probe = self._call_of(Sized(fork.probe, at.slots), at.signature, limits, streamed)
        data, *carried = self._run(at.probe, arrays, [], limits, plain)
        return data, [arrays[place] for place in fork.kept] + carried

    def _run(
        self, call: _Call, arrays: list[Any], outs: list[Any], options: Options, plain: bool
    ) -> list[Any]:
        if call.is_quick and call.runner:
            call.unpaid_seconds -= call.seconds
            if call.unpaid_seconds <= 0:
                call.is_quick = False
                self._plan_again(call, options, plain)
        if call.minds_disk and not call.suits_disk(options):
            self._plan_again(call, options, plain)
        plan, runner = call.plan, call.runner
        if plan is None:
            assert runner is not None
            return runner.run(arrays)
        pairs = zip(outs, plan.output_shapes.values(), strict=False)
        outs = [as_output(out, "out", shape) for out, shape in pairs]
        check_apart(arrays, outs)
        if options.progress is not None and not callable(options.progress):
            raise TypeError(
                f"progress must be a function of (done, total), not {options.progress!r}"
            )
        advice = "set a memory_limit" if outs else "pass a memmap or a zarr array as out"
        needed = plan.workspace_bytes + plan.output_bytes * (not outs)
        check_memory(needed, f"the output {plan.output_shape} and the workspace", advice)
        runner = runner or self._start(call, plan, plain)
        if plain:
            return runner.run(arrays)
        limit = min(plan.memory_limit, limit_bytes(options.memory_limit) or plan.memory_limit)
        return runner.run_watched(plan, arrays, outs, options.progress, limit)

    def _plan_again(self, call: _Call, options: Options, plain: bool) -> None:
        under = call.key.under._replace(scratch_room=options.conditions().scratch_room)
        plan = self._planned(call.sized, call.key._replace(under=under), "thorough")
        call.minds_disk = plan._minds_disk
        self._start(call, plan, plain)

    def _start(self, call: _Call, plan: Plan, plain: bool) -> Runner:
        """A small call on plain arrays lets go of its plan. That has thousands of objects, and
        the garbage collector's walks through those of many sizes would cost more than the runs."""
        is_lean = plain and call.is_small and not call.minds_disk
        runner = call.runner = Runner(call.sized, plan, self.program, not is_lean)
        call.plan = None if is_lean else plan
        return runner

    def _find_call(
        self, arrays: list[Any], options: Options, streamed: bool, plain: bool
    ) -> tuple[_Call, list[Any]]:
        """With its inputs, which after a fork include what the probes have computed."""
        forms = tuple([(tuple(array.shape), array.dtype) for array in arrays])
        layout = options.channels_last, streamed, options.out is None, plain
        key: Any = forms, options.limits_key(), layout, options.plan
        try:
            call = self._calls.find(key)
        except TypeError:
            call = key = None
        if call is None:
            call = self._prepare(signature_of(arrays, options), options, streamed)
            if key is not None:
                self._calls.keep(key, call)
        while isinstance(call, _Steering):
            at, fork, data = call, call.fork, None
            if fork.is_by_inputs:
                seen: Hashable = tuple([read_whole(arrays[i]).tobytes() for i in fork.reads])
            else:
                data, arrays = self._probe(at, arrays, options, plain)
                seen = data.tobytes()
            if (call := at.branches.find(seen)) is None:
                data = self._probe(at, arrays, options, plain)[0] if data is None else data
                call = at.branches.keep(seen, self._prepare(at.turned(data), options, streamed))
        return call, arrays

    def call(
        self, operator: Any, x: Any, options: Options, shortcut_key: Hashable = None
    ) -> list[Any]:
        """With a key, the call is kept as a shortcut, if it needs no check the next time."""
        names, out = self.input_names, options.out
        if type(x) is dict and len(x) == len(names) and all(map(x.__contains__, names)):
            arrays = [x[name] for name in names]
        elif self.compiler.body.optional and (fed := self.feeding(x)) is not self:
            return fed.call(operator, x, options)
        else:
            arrays = by_name(x, names, "the input")
        plain, outs, streamed = out is None and all(map(_is_plain, arrays)), [], False
        if not plain:
            if (
                out is None
                and holds_dask(arrays)
                and (lazy := self._lazy(operator, arrays, options))
            ):
                return lazy
            arrays = list(map(as_input, arrays, names))
            outs = [] if out is None else by_name(out, self.compiler.body.output_names, "out")
            streamed = not all(
                isinstance(array, np.ndarray) or hasattr(array, "__dlpack__")
                for array in (*arrays, *outs)
            )
        plain = plain and options.progress is None
        call, arrays = self._find_call(arrays, options, streamed, plain)
        results = self._run(call, arrays, outs, options, plain)
        if shortcut_key and plain and (shortcut := call.shortcut):
            self.shortcuts.keep(shortcut_key, shortcut)
        return outs or results

    def _lazy(self, operator: Any, given: list[Any], options: Options) -> list[Any] | None:
        """None if what is to be computed depends on values, so that no task can be described."""
        from rowband._session.meshes import lazy_call

        return lazy_call(operator, self, given, options)

    def sized(
        self, shape: Any, channels_last: bool, precision: str | None = None
    ) -> tuple[Sized, Signature]:
        """For a dry run. Where the values of an input matter, its array stands for its shape."""
        arrays: list[Any] = []
        shapes, dtypes = [], []
        for port, each in zip(
            self.compiler.body.inputs, by_name(shape, self.input_names, "shape"), strict=True
        ):
            is_array = isinstance(each, np.ndarray | np.generic | int) and port.dtype.kind != "f"
            is_array = is_array or (isinstance(each, np.ndarray) and each.dtype.kind in "fV")
            if not is_array and (isinstance(each, str | bytes) or not hasattr(each, "__len__")):
                raise TypeError(f"{port.name}: a shape must be a sequence of sizes, not {each!r}")
            arrays.append(as_array(each, port.name) if is_array else None)
            sizes, what = (
                arrays[-1].shape if is_array else each,
                f"{port.name}: a size in its shape",
            )
            shapes.append(tuple(whole(size, what, 0, math.inf) for size in sizes))
            dtypes.append(arrays[-1].dtype if is_array else port.dtype)
        signature = Signature(tuple(shapes), tuple(dtypes), bool(channels_last))
        found, slots = self.compiler.at(signature)
        missing: list[str] = []
        while isinstance(found, Fork):
            at, unknown = (
                _Steering(found, signature, slots),
                [arrays[i] is None for i in found.reads],
            )
            names = enumerate(self.input_names)
            missing += [name for i, name in names if i in found.reads and arrays[i] is None]
            if not any(unknown):
                data, arrays = self._probe(at, arrays, Options(precision=precision), False)
            elif found.is_condition:
                data = np.ones(resolved(found.needed.shape, slots), bool)
                arrays = [arrays[place] for place in found.kept] + [None] * len(found.carried)
            else:
                raise GeometryError(
                    f"the plan depends on the values of {list(dict.fromkeys(missing))}; give "
                    "their arrays for shapes"
                )
            signature = at.turned(data)
            found, slots = self.compiler.after(signature)
        return Sized(found, slots), signature

    def plan(self, sized: Sized, signature: Signature, under: Conditions, streamed: bool) -> Plan:
        """The calls that follow under the same conditions run this very plan."""
        legs = [
            (Sized(fork.probe, slots), signature._replace(turns=signature.turns[:place]))
            for place, (fork, slots, _) in enumerate(signature.turns)
            if fork.probe and not fork.is_by_inputs
        ]
        plans = [
            self._planned(own, _plan_key(own, upto, under, streamed, False), "explained")
            for own, upto in (*legs, (sized, signature))
        ]
        if not legs:
            return plans[0]
        return dataclasses.replace(
            plans[-1],
            input_shapes=dict(zip(self.input_names, signature.shapes, strict=True)),
            _parts=[part for plan in plans for part in plan._parts],
            _held_bytes=[held for plan in plans for held in plan._held_bytes],
        )
