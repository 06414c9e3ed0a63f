"""The front end of every call and dry run, with the calls that it has prepared."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.arguments import whole
from rowband._calls.arrays import as_array, as_input, is_dask, mapping_of
from rowband._calls.requests import Options, by_name
from rowband._graph.axes import Sizes
from rowband._graph.passes.partition import Partition
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import Array
from rowband._session.calls import ENTRY_BYTES, Call, Calls
from rowband._session.compiler import Compiler, Signature
from rowband._session.forks import Fork, Turn
from rowband._session.given_plans import check_plan, signature_of
from rowband._session.runner import Runner
from rowband._session.sized import Sized
from rowband._session.views import read_whole
from rowband.engine._program import Program
from rowband.engine.compilation import compile_schedule
from rowband.engine.weights import Parameters
from rowband.machine.caching import LRU
from rowband.machine.errors import GeometryError
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.schedule.classes import Loan
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sizes import Slots, resolved, table_bytes

_MOST_CACHED = 32
_PLAIN_TYPES = frozenset("?bBhHiIlLqQefd")


def _plan_key(sized: Sized, signature: Signature, under: Conditions, streamed: bool) -> Hashable:
    """Free space is no part of it, since that differs from call to call."""
    numbers = (tuple(fork.numbers(data)) for fork, _, data in signature.turns)
    return sized.partition, *signature.shapes, *numbers, under.on_any_disk(), streamed


class _Job(NamedTuple):
    """What a call, or one leg of it, is given."""

    arrays: list[Any]
    outs: list[Any]
    options: Options
    streamed: bool
    is_plain: bool  # its arrays need no check or conversion, and nothing watches it

    def run(self, call: Call) -> list[Any]:
        outs = self.outs
        if not (self.is_plain and call.is_small):
            outs = call.checked(self.arrays, outs, self.options)
        if self.is_plain:
            return call.runner.run(self.arrays)
        return call.run_watched(self.arrays, outs, self.options)


class _Steering:
    """A fork at one size. Its probe and its branches are kept under it."""

    def __init__(self, fork: Fork, signature: Signature, slots: Slots, passed: int = 0) -> None:
        self.fork, self.signature, self.slots = fork, signature, slots
        self.passed = passed  # the forks and probes of a call up to here, itself included
        self.size_bytes = ENTRY_BYTES + table_bytes(slots)

    def turned(self, data: Array) -> Signature:
        turn = Turn(self.fork, self.slots, np.array(data))
        return self.signature._replace(turns=(*self.signature.turns, turn))


def _joined(legs: list[Plan], input_shapes: dict[str, Sizes]) -> Plan:
    return dataclasses.replace(
        legs[-1],
        input_shapes=input_shapes,
        _parts=[part for plan in legs for part in plan._parts],
        _held_bytes=[held for plan in legs for held in plan._held_bytes],
    )


def _is_plain(array: Any) -> bool:
    """In memory, and in need of no check or conversion."""
    if type(array) is not np.ndarray or array.dtype.char not in _PLAIN_TYPES:
        return False
    return array.base is None or mapping_of(array) is None


class Session:
    """Any number of threads may use it at once."""

    def __init__(
        self, compiler: Compiler, own: Mapping[Parameters, Parameters] | None = None
    ) -> None:
        """Layers that differ only in their weights share a compiler. `own` then has this one's."""
        self.compiler, self._own = compiler, own
        self.input_names = [port.name for port in compiler.body.inputs]
        self.calls, self._cached = Calls(), LRU[Hashable, Any](_MOST_CACHED)

    def program(self, part: Pipeline, schedule: Schedule, sized: Sized) -> Program:
        if self._own is None:
            return compile_schedule(schedule, part.parameters, sized.slots, part.prototypes)
        parameters = [self._own.get(each, each) for each in part.parameters]
        return compile_schedule(schedule, parameters, sized.slots, {})

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        return self._cached.find(key) or self._cached.keep(key, make())

    def feeding(self, given: Any) -> "Session":
        """That of the model whose inputs include the optional ones that are given."""
        body = self.compiler.body
        names = frozenset(body.optional).intersection(given if isinstance(given, Mapping) else ())
        if not names:
            return self
        session: Session = self.cached(names, lambda: Session(Compiler(body.feeding(names))))
        return session

    def _dry_run(self, key: Hashable, under: Conditions) -> Plan | None:
        plan = self.compiler.plans.find(key)
        return plan if plan and plan._suits_disk(under.scratch_room) else None

    def _plan_for(
        self, sized: Sized, signature: Signature, job: _Job, effort: str, loans: list[Loan]
    ) -> Plan:
        """The caller's, or that of a dry run, or else its classes' schedules at this size."""
        options, partition = job.options, sized.partition
        if (plan := options.plan) is not None:
            if signature.turns:  # then the parts of the probes come first
                own = slice(-len(partition.parts), None)
                plan = dataclasses.replace(
                    plan, _parts=plan._parts[own], _held_bytes=plan._held_bytes[own]
                )
            check_plan(plan, sized)
            return plan  # type: ignore[no-any-return]
        under = options.conditions()
        copied_out = bool(job.outs) and not partition.written_directly.issuperset(
            partition.outputs.values()
        )
        if options.timed is not None:
            return sized.plan(under, job.streamed, copied_out, "explained")
        if self.compiler.plans and not copied_out:
            plan = self._dry_run(_plan_key(sized, signature, under, job.streamed), under)
        return plan or sized.plan(under, job.streamed, copied_out, effort, loans)

    def _bound(self, sized: Sized, signature: Signature, job: _Job, effort: str) -> Call:
        loans: list[Loan] = []
        plan = self._plan_for(sized, signature, job, effort, loans)
        call = Call(sized, plan, sum([loan.repaying_seconds for loan in loans]))
        if not (job.is_plain and call.is_small):
            call.checked(job.arrays, job.outs, job.options)
        call.start(Runner(sized, plan, self.program, {loan.schedule for loan in loans}))
        for loan in loans:
            loan.give_back()
        if job.options.timed is not None:
            call.runner.start_timing()
            job.options.timed.append((plan, call.runner))
        return call

    def _found(self, key: Hashable, job: _Job, passed: int, at: Callable[[], Any]) -> Any:
        """The call or the fork that is kept under a key, after the job has `passed` so many. `at`
        gives a signature, and the trace that it leads to, with its slots."""
        entry = None if key is None else self.calls.find(key)
        if entry is not None and (type(entry) is _Steering or not entry.is_due(job.options)):
            return entry
        self.calls.make_room(passed)
        signature, found, slots = at()
        if isinstance(found, Fork):
            entry = _Steering(found, signature, slots, passed + 1)
        else:
            entry = self._bound(
                Sized(found, slots), signature, job, "thorough" if entry else "quick"
            )
        if key is not None:
            self.calls.keep(key, entry)
        return entry

    def _traced(self, signature: Signature) -> tuple[Signature, Partition | Fork, Slots]:
        return signature, *(self.compiler.after if signature.turns else self.compiler.at)(signature)

    def _probe(self, at: _Steering, job: _Job) -> tuple[Array, list[Any]]:
        """The data that a fork needs, and the inputs of the leg after it."""
        fork, arrays, plan = at.fork, job.arrays, job.options.plan
        if fork.probe is None:
            return read_whole(arrays[fork.reads[0]]), arrays
        limits = job.options.limits()._replace(timed=job.options.timed)
        if plan:
            limit, scratch = plan._under.memory_limit, plan._under.scratch
            limits = Options(plan.threads, limit, scratch=scratch, precision=plan.precision)
        streamed = job.streamed and any(not isinstance(x, np.ndarray | None) for x in arrays)
        own = _Job(arrays, [], limits, streamed, job.is_plain)
        probe = self._found(at, own, at.passed, lambda: (at.signature, fork.probe, at.slots))
        data, *carried = own.run(probe)
        return data, [arrays[place] for place in fork.kept] + carried

    def _past(self, at: _Steering, job: _Job) -> tuple[Any, _Job]:
        """What follows a fork, with its inputs, which include what the probe has computed."""
        if at.fork.is_by_inputs:
            seen = tuple([read_whole(job.arrays[place]).tobytes() for place in at.fork.reads])
            turned = lambda: self._traced(at.turned(self._probe(at, job)[0]))  # noqa: E731
            return self._found((at, seen), job, at.passed, turned), job
        data, arrays = self._probe(at, job)
        job = _Job(arrays, *job[1:])
        key = at, data.tobytes()
        return self._found(key, job, at.passed + 1, lambda: self._traced(at.turned(data))), job

    def call(
        self, x: Any, options: Options, lazy: Any = None, shortcut_key: Hashable = None
    ) -> list[Any]:
        """With a key, the call is kept as a shortcut, if it needs no check the next time.

        `lazy` is given the session, Dask arrays and the options. It gives lazy results, or None if
        what is to be computed depends on values, so that no task can be described.
        """
        names, out = self.input_names, options.out
        if type(x) is dict and len(x) == len(names) and all(map(x.__contains__, names)):
            arrays = [x[name] for name in names]
        elif self.compiler.body.optional and (fed := self.feeding(x)) is not self:
            return fed.call(x, options, lazy)
        else:
            arrays = by_name(x, names, "the input")
        plain, outs, streamed = out is None and all(map(_is_plain, arrays)), [], False
        if not plain:
            is_lazy = lazy and out is None and any(map(is_dask, arrays))
            if is_lazy and (results := lazy(self, arrays, options)):
                return list(results)
            arrays = list(map(as_input, arrays, names))
            outs = [] if out is None else by_name(out, self.compiler.body.output_names, "out")
            streamed = not all(
                isinstance(array, np.ndarray) or hasattr(array, "__dlpack__")
                for array in (*arrays, *outs)
            )
        is_watched = options.progress is not None or options.timed is not None
        job = _Job(arrays, outs, options, streamed, plain and not is_watched)
        forms = tuple([(tuple(array.shape), array.dtype) for array in arrays])
        key: Any = (
            forms,
            options.limits_key(),
            options.channels_last,
            streamed,
            not outs,
            options.plan,
        )
        try:
            hash(key)
        except TypeError:  # then an option is about to be refused
            key = None
        key = key if options.timed is None else None
        call = self._found(key, job, 0, lambda: self._traced(signature_of(arrays, options)))
        while type(call) is _Steering:
            (call, job), shortcut_key = self._past(call, job), None
        results = job.run(call)
        if shortcut_key and job.is_plain and (shortcut := call.shortcut):
            self.calls.shortcuts.keep(shortcut_key, shortcut)
        return outs or results

    def call_cutout(
        self,
        key: Hashable,
        at: Callable[[], tuple[Signature, Partition, Slots]],
        arrays: list[Any],
        options: Options,
        streamed: bool,
    ) -> None:
        """A worker's share of a call, into the list in `out`. `at` is asked once for each key."""
        job = _Job(arrays, options.out, options, streamed, False)
        job.run(self._found((key, options.limits_key(), streamed), job, 0, at))

    def profile(self, x: Any, options: Options) -> Plan:
        """Of one call, whose programs are its own."""
        legs: list[tuple[Plan, Runner]] = []
        self.call(x, options._replace(timed=legs))
        measured = [seconds for _, runner in legs for seconds in runner.measured_seconds()]
        plans = [plan for plan, _ in legs]
        return dataclasses.replace(_joined(plans, plans[0].input_shapes), _measured=measured)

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
                job = _Job(arrays, [], Options(precision=precision), False, False)
                data, arrays = self._probe(at, job)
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
        plans = []
        for own, upto in (*legs, (sized, signature)):
            key = _plan_key(own, upto, under, streamed)
            plan = self._dry_run(key, under) or own.plan(under, streamed, False, "explained")
            plans.append(self.compiler.plans.keep(key, plan))
        shapes = dict(zip(self.input_names, signature.shapes, strict=True))
        return _joined(plans, shapes) if legs else plans[0]
