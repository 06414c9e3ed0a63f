"""Running a plan's parts in order. Whole arrays pass between them through a list."""

import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from rowband._calls.allocation import FLOAT32, make_room, new_result
from rowband._graph.ops.elementwise import saturated
from rowband._graph.passes.partition import Whole, Windowed
from rowband._graph.passes.pipelines import Pipeline
from rowband._session.progress import Progress, Watcher
from rowband._session.sized import Sized
from rowband._session.views import SlicedView, all_of, read_whole, viewer
from rowband.engine._executor import run_whole
from rowband.engine._program import Program
from rowband.engine.scratch import check_room, scratch_file
from rowband.machine.errors import GeometryError, RowbandError
from rowband.machine.records import record
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sizes import resolved
from rowband.planner.wholes import WholePlan
from rowband.planner.wording import printable

Action: TypeAlias = Callable[[list[Any]], None]
Shortcut: TypeAlias = tuple[Program, tuple[int, ...], int]  # with its result's shape and bytes

# So much spare memory may lie idle beyond the plan, within the slack of its promise.
_IDLE_BYTES = 2 << 20


@record
class _WholeAction:
    function: Callable[..., Any]
    reads: tuple[int, ...]
    write: int
    name: str

    def __call__(self, arrays: list[Any]) -> None:
        try:
            arrays[self.write] = self.function(*map(arrays.__getitem__, self.reads))
        except RowbandError:
            raise
        except (IndexError, ValueError) as error:
            raise GeometryError(f"{printable(self.name)}: {error}") from error


def _whole_action(part: Whole, plan: WholePlan, threads: int, sized: Sized) -> Action:
    place = sized.partition.place
    function = part.op_at(sized.slots).function(plan, threads)
    reads = tuple([place[x] for x in part.reads])
    action = _WholeAction(function, reads, place[part.value], part.name)
    if part.op.in_numpy and not part.varies:
        part.action = action
    return action


def _release(spent: Sequence[int], arrays: list[Any]) -> None:
    for place in spent:
        arrays[place] = None


def _as_it_is(array: Any) -> Any:
    return array


class _Bands:
    """A pipeline's program, with the place, the view and the shape of each array at its ends."""

    def __init__(
        self, part: Pipeline, schedule: Schedule | None, program: Program, sized: Sized
    ) -> None:
        """Without its schedule, it runs only on arrays in memory, and with no scratch."""
        self.part, self.schedule, self.program = part, schedule, program
        partition, slots, ends = sized.partition, sized.slots, []
        for value, axes in (*part.entries, *part.exits):
            shape = partition.shape(value, slots)
            view = _as_it_is if part.is_plain else viewer(axes, shape, part.is_volume)
            ends.append((partition.place[value], view, shape, partition.size_bytes(value, slots)))
        self.dtypes = [value.dtype for value in part.writes]
        self.entries, self.exits = ends[: len(part.entries)], ends[len(part.entries) :]

    def __call__(self, arrays: list[Any]) -> None:
        if self.schedule and self.schedule.scratch_bytes:
            self.run_watched(arrays, None, 0)
            return
        outputs = []
        for (place, view, shape, size_bytes), dtype in zip(self.exits, self.dtypes, strict=True):
            arrays[place] = result = new_result(shape, size_bytes, dtype)
            outputs.append(view(result))
        run_whole(
            self.program, [view(arrays[place]) for place, view, _, _ in self.entries], outputs
        )

    def run_watched(
        self, arrays: list[Any], progress: Progress | None, limit_bytes: int, rectangles: Any = None
    ) -> None:
        """`limit_bytes` is what the call's limit leaves beside the whole arrays."""
        for (place, _, shape, size_bytes), dtype in zip(self.exits, self.dtypes, strict=True):
            if arrays[place] is None:
                arrays[place] = new_result(shape, size_bytes, dtype)
        seen, views = list[Any](), (*self.part.entries, *self.part.exits)
        for (place, view, _, _), (_, axes) in zip(self.entries + self.exits, views, strict=True):
            in_memory = self.part.is_plain or isinstance(arrays[place], np.ndarray | np.generic)
            seen.append(
                view(arrays[place])
                if in_memory
                else SlicedView(arrays[place], axes, self.part.is_volume)
            )
        schedule, count = self.schedule, len(self.entries)
        on_pause = (watcher := Watcher(self.program.pixels, seen, progress)).on_pause
        disk = (schedule.request.under.scratch, schedule.scratch_bytes) if schedule else (None, 0)
        with scratch_file(*disk) as file:
            if all(isinstance(array, np.ndarray) for array in seen):
                run_whole(self.program, seen[:count], seen[count:], on_pause, file)
            else:
                from rowband.engine.streaming import run_streamed

                assert schedule is not None
                spare_bytes = max(limit_bytes - schedule.workspace_bytes, 0)
                run_streamed(schedule, self.program, seen, on_pause, rectangles, spare_bytes, file)
        watcher.finish()


class _Windows:
    """Sliding windows, with the places of their arrays."""

    def __init__(self, part: Windowed, plan: WholePlan, under: Conditions, sized: Sized) -> None:
        (partition, slots), (source,) = sized, part.reads
        under = under._replace(memory_limit=plan.memory_limit)
        self.run = part.op.runner(plan, partition.shape(source, slots), under)
        self.source = partition.place[source]
        self.exits = [(partition.place[y], partition.shape(y, slots), y.dtype) for y in part.writes]

    def __call__(self, arrays: list[Any]) -> None:
        self.run_watched(arrays, None, 0)

    def run_watched(
        self, arrays: list[Any], progress: Progress | None, limit_bytes: int, _: Any = None
    ) -> None:
        for place, shape, dtype in self.exits:
            if arrays[place] is None:
                arrays[place] = np.empty(shape, dtype)
        results = [arrays[place] for place, _, _ in self.exits]
        self.run(arrays[self.source], results, progress, limit_bytes)


class Runner:
    """Immutable, so any number of threads may run it at once."""

    def __init__(
        self,
        sized: Sized,
        plan: Plan,
        program_of: Callable[[Pipeline, Schedule, Sized], Program],
        borrowed: Collection[Schedule],
    ) -> None:
        """This is where weights are reordered, so it comes after every check. It keeps none of
        the plan but the schedules that are not `borrowed`."""
        self._seconds = [part.predicted_seconds for part in plan._parts]
        self._held = plan._held_bytes
        self.size_bytes = 0  # of its programs
        self.partition, self._has_scratch = sized.partition, plan.scratch_bytes > 0
        partition, slots = sized.partition, sized.slots
        self._rest = [x if x is None else resolved(x, slots) for x in partition.constants]
        del self._rest[: len(partition.inputs)]
        self._results = [partition.place[value] for value in partition.outputs.values()]
        self._actions: list[list[Action]] = []  # of each part: its own, and those around it
        allowed, spare_bytes = plan.workspace_bytes + _IDLE_BYTES, 0
        for part, own, held, spent in zip(
            partition.parts, plan._parts, plan._held_bytes, partition.spent, strict=True
        ):
            actions: list[Action]
            if isinstance(part, Windowed):
                assert isinstance(own, WholePlan)
                actions = [_Windows(part, own, plan._under, sized)]
            elif isinstance(part, Whole):
                assert isinstance(own, WholePlan)
                actions = [part.action or _whole_action(part, own, plan._under.threads, sized)]
            else:
                assert isinstance(own, Schedule)
                program = program_of(part, own, sized)
                is_own = (
                    own.scratch_bytes or own not in borrowed
                )  # one with scratch is never shared
                actions = [_Bands(part, own if is_own else None, program, sized)]
                self.size_bytes += program.size_bytes
            # What earlier parts have freed stays resident as spares, though no plan counts it.
            in_engine = isinstance(part, Pipeline) or not part.op.in_numpy
            results = [partition.size_bytes(y, slots) for y in part.writes] if in_engine else []
            idle_bytes, workspace = (
                allowed - held - own.workspace_bytes,
                own.workspace_bytes * in_engine,
            )
            if spare_bytes > idle_bytes:
                actions.insert(0, functools.partial(_make_room, idle_bytes, results, workspace))
            spare_bytes += sum(results) + workspace
            self._actions.append(
                [*actions, functools.partial(_release, spent)] if spent else actions
            )
        if plan.scratch_bytes:
            check = functools.partial(_check_room, plan._under.scratch, plan.scratch_bytes)
            self._actions[0].insert(0, check)
        self._flat = [action for actions in self._actions for action in actions]
        self._clocks: list[list[tuple[Any, int]]] = []

    def start_timing(self) -> None:
        """For one watched run of its own schedules."""
        for actions in self._actions:
            bands = next((each for each in actions if isinstance(each, _Bands)), None)
            if bands and bands.schedule:
                teams = [stage.tiling.teams for stage in bands.schedule.outcome.stages]
                self._clocks.append(list(zip(bands.program.start_timing(), teams, strict=True)))
            else:
                self._clocks.append([(np.zeros(1, np.int64), 1)])

    def measured_seconds(self) -> list[float]:
        """Of every step and every other part, in order. Teams work side by side."""
        stages = (each for part in self._clocks for each in part)
        return [int(spent) / 1e9 / teams for steps, teams in stages for spent in steps]

    @property
    def shortcut(self) -> Shortcut | None:
        """All that a call needs, if it is one program from one array to one array."""
        only = self._flat[0]
        if not (self.partition.pipeline and isinstance(only, _Bands)) or self._has_scratch:
            return None
        is_simple = len(self.partition.arrays) == 2 and only.dtypes == [FLOAT32]
        return (only.program, *only.exits[0][2:]) if is_simple else None

    def run(self, inputs: list[Any]) -> list[Any]:
        """On plain arrays, with no progress or `out`."""
        arrays = inputs + self._rest
        if self.partition.is_quiet:
            for action in self._flat:
                action(arrays)
        else:
            with np.errstate(all="ignore"):
                for action in self._flat:
                    action(arrays)
        return [np.asarray(arrays[place], order="C") for place in self._results]

    def run_watched(
        self,
        inputs: list[Any],
        outs: Sequence[Any],
        progress: Progress | None,
        limit_bytes: int,
        rectangles: Any = None,
    ) -> list[Any]:
        """On any arrays. Progress is in pixels or, over several parts, predicted microseconds."""
        partition, arrays = self.partition, inputs + self._rest
        for value in partition.read_whole:
            arrays[partition.place[value]] = read_whole(arrays[partition.place[value]])
        for value, out in zip(partition.outputs.values(), outs, strict=False):
            if value in partition.written_directly:
                arrays[partition.place[value]] = out
        shares = [math.ceil(1e6 * seconds) or 1 for seconds in self._seconds]
        finished, reported, total = 0, -1, sum(shares)

        def report(done: int, of: int) -> None:
            nonlocal reported
            if progress and (now := finished + (share * done // of if of else share)) > reported:
                progress(reported := now, total)

        alone = len(shares) == 1 and isinstance(partition.parts[0], Pipeline)
        for number, (share, held) in enumerate(zip(shares, self._held, strict=True)):
            actions, started = self._actions[number], time.perf_counter_ns()
            for action in actions:
                if isinstance(action, _Bands | _Windows):
                    own = progress if alone else progress and report
                    action.run_watched(arrays, own, limit_bytes - held, rectangles)
                else:
                    with np.errstate(all="ignore"):
                        action(arrays)
            if self._clocks and not isinstance(partition.parts[number], Pipeline):
                self._clocks[number][0][0][0] = time.perf_counter_ns() - started
            if not alone:
                report(1, 1)
            finished += share
        for value, place, out in zip(partition.outputs.values(), self._results, outs, strict=False):
            if value not in partition.written_directly and 0 not in out.shape:
                out[all_of(out)] = saturated(arrays[place], np.dtype(out.dtype))
        return list(outs) or [np.asarray(arrays[place], order="C") for place in self._results]


def _check_room(folder: Any, size_bytes: int, _: list[Any]) -> None:
    check_room(folder, size_bytes)


def _make_room(idle_bytes: int, results: Sequence[int], workspace: int, _: list[Any]) -> None:
    make_room(idle_bytes, results, workspace)
