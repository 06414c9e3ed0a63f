"""A graph with its parameters, and the road that every call takes: check, plan, allocate, run."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._allocation import check_memory, is_large, new_result, remember
from rowband._arrays import as_input, as_output, check_apart
from rowband._requests import by_name, limit_bytes, make_request, thread_ceiling
from rowband._watching import Watcher
from rowband.engine._executor import run_whole
from rowband.engine._program import Program
from rowband.engine.compilation import compile_plan
from rowband.engine.streaming import run_streamed
from rowband.engine.weights import Parameters
from rowband.machine.errors import CapacityError, GeometryError, UnsupportedError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.planner.graph import Graph
from rowband.planner.plan import Plan
from rowband.planner.planning import make_plan


class Options(NamedTuple):
    threads: Any = None
    memory_limit: Any = None
    out: Any = None
    channels_last: bool = False
    progress: Callable[[int, int], object] | None = None
    plan: Plan | None = None


class Shortcut(NamedTuple):
    """All that a repeated call on one plain array needs."""

    program: Program
    output_shape: tuple[int, ...]
    output_bytes: int


def _check_memory(plan: Plan, output_bytes: int) -> None:
    advice = "pass a memmap or a zarr array as out" if output_bytes else "set a memory_limit"
    what = f"the output {plan.output_shape} and the workspace"
    check_memory(output_bytes + plan.workspace_bytes, what, advice)


def check_conditions(plan: Plan, options: Options) -> None:
    """That a caller's plan suits this CPU, and the ceilings of the call."""
    here, there = this_machine(), plan.machine
    if (here.architecture, here.isa) != (there.architecture, there.isa):
        raise UnsupportedError(
            f"the plan is for {there.architecture} {there.isa}, but this process runs "
            f"{here.architecture} {here.isa}; plan again without machine="
        )
    if plan.threads > (thread_ceiling(options.threads) or math.inf):
        raise GeometryError(f"threads={options.threads}, but the plan uses {plan.threads}")
    if plan.workspace_bytes > (limit_bytes(options.memory_limit) or math.inf):
        raise CapacityError(
            f"memory_limit={options.memory_limit!r}, but the plan needs "
            f"{format_bytes(plan.workspace_bytes)}; plan again with that limit"
        )


class Network:
    def __init__(self, graph: Graph, parameters: list[Parameters]) -> None:
        self.graph, self.parameters = graph, parameters
        self.shortcuts: dict[Hashable, Shortcut] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._programs: dict[Plan, Program] = {}

    def check_plan(self, plan: Plan, inputs: Sequence[Any], options: Options) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from plan(), not be {type(plan).__name__}")
        if plan._graph is not self.graph and plan._graph != self.graph:
            raise GeometryError("the plan was made for another network; call this one's plan()")
        shapes = [tuple(array.shape) for array in inputs]
        if shapes != list(plan.input_shapes.values()):
            raise GeometryError(f"the plan is for input {plan.input_shapes}, not for {shapes}")
        if options.channels_last and not plan._request.channels_last:
            raise GeometryError("channels_last=True, but the plan was made without it")
        check_conditions(plan, options)

    def _plan_call(self, inputs: Sequence[Any], streamed: bool, options: Options) -> Plan:
        if options.plan is not None:
            self.check_plan(options.plan, inputs, options)
            return options.plan
        shapes = tuple(tuple(array.shape) for array in inputs)
        settings = (
            thread_ceiling(options.threads),
            limit_bytes(options.memory_limit),
            bool(options.channels_last),
            streamed,
        )
        plan = self._plans.get((shapes, settings))
        if plan is None:
            named = dict(zip(self.graph.input_names, shapes, strict=True))
            plan = make_plan(self.graph, make_request(named, *settings))
            remember(self._plans, (shapes, settings), plan)
        return plan

    def program(self, plan: Plan) -> Program:
        program = self._programs.get(plan)
        if program is None:
            program = compile_plan(plan, self.parameters)
            remember(self._programs, plan, program)
        return program

    def call(self, x: Any, options: Options, shortcut_key: Hashable = None) -> list[Any]:
        """With a key, the call is remembered as a shortcut, if it needs no check the next time."""
        graph = self.graph
        given = by_name(x, graph.input_names, "the input")
        inputs = [as_input(*pair) for pair in zip(given, graph.input_names, strict=True)]
        results = [] if options.out is None else by_name(options.out, graph.output_names, "out")
        streamed = not all(isinstance(array, np.ndarray) for array in (*inputs, *results))
        plan = self._plan_call(inputs, streamed, options)
        shapes = list(plan.output_shapes.values())
        outputs = [
            as_output(out, "out", shape) for out, shape in zip(results, shapes, strict=False)
        ]
        check_apart(inputs, outputs)
        watcher = Watcher(plan, (*inputs, *outputs), options.progress)
        _check_memory(plan, 0 if outputs else plan.output_bytes)

        program = self.program(plan)
        if not outputs:
            results = outputs = [new_result(shape, 4 * math.prod(shape)) for shape in shapes]
        if streamed:
            limit = limit_bytes(options.memory_limit)
            run_streamed(plan, program, (*inputs, *outputs), watcher.on_pause, None, limit)
        else:
            run_whole(program, inputs, outputs, watcher.on_pause)
        watcher.finish()
        simple = len(shapes) == 1 and not is_large(plan.output_bytes + plan.workspace_bytes)
        if shortcut_key is not None and simple and watcher.on_pause is None:
            remember(self.shortcuts, shortcut_key, Shortcut(program, shapes[0], plan.output_bytes))
        return results
