"""From a graph and a request to a plan: check geometry, then capacity, then choose."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rowband.machine.errors import CapacityError
from rowband.machine.sizes import format_bytes
from rowband.planner.algorithms import choose_algorithms
from rowband.planner.geometry import Shape
from rowband.planner.graph import Graph, infer_shapes
from rowband.planner.kernels import packed_bytes
from rowband.planner.lowering import lower
from rowband.planner.plan import Plan, Request
from rowband.planner.pricing import Setting
from rowband.planner.search import Outcome, Search
from rowband.planner.sharding.schedules import PieceSearch
from rowband.planner.steps import INTERLEAVED, PLANAR, Network

MOST_THREADS = 256  # the size of the engine's pool
_CACHED_PLANS = 128


def checked_shapes(graph: Graph, request: Request) -> Sequence[Shape]:
    """Of every node. Byte offsets must fit an index, as must the product of two positions."""
    shapes, bound = infer_shapes(graph, request.shapes), request.machine.max_index
    for node, shape in zip(graph.nodes, shapes, strict=True):
        size = 4 * max(request.images, 1) * shape.elements
        if size > bound:
            raise CapacityError(
                f"{node.name}: {request.images} images of {shape} take {size:,} bytes, but this "
                f"machine indexes {bound:,}; use a smaller input"
            )
        if 2 * max(shape.extents) ** 2 > 2**63:
            raise CapacityError(
                f"{node.name}: an image of {shape} has a side over {2**31:,}; use a smaller input"
            )
    return shapes


def _layer_by_layer_bytes(network: Network, images: int) -> int:
    """The most that intermediate images take at once, when each is made whole and freed early."""
    last_read = {i: index for index, step in enumerate(network.steps) for i in step.needs}
    changes = [0] * (len(network.steps) + 1)
    for index, until in last_read.items():
        if index >= network.input_count and index not in network.outputs:
            changes[index] += network.steps[index].shape.elements
            changes[until + 1] -= network.steps[index].shape.elements
    live = most = 0
    for change in changes:
        live += change
        most = max(most, live)
    return 4 * images * most


class _Planning:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.graph, self.request = graph, request
        machine = request.machine
        shapes = checked_shapes(graph, request)
        self.outputs = tuple(shapes[index] for index in graph.outputs)
        self.network = choose_algorithms(lower(graph, shapes), machine)
        self.weight_bytes = sum(packed_bytes(step, machine.vectors) for step in self.network.steps)
        images = max(request.images, 1)
        arrays = 4 * images * sum(shape.elements for shape in (*request.shapes, *self.outputs))
        search = functools.partial(PieceSearch, *request.piece) if request.piece else Search
        self.search: Search = search(
            self.network,
            Setting(machine, request.costs, images, self.weight_bytes, arrays),
            min(request.threads, machine.cores, MOST_THREADS),
            INTERLEAVED if request.channels_last else PLANAR,
            request.streamed,
        )
        # The rest of the machine's memory is for the output and for other programs.
        self.limit = min(request.memory_limit or machine.memory_bytes // 2, machine.memory_bytes)

    def _refusal(self) -> CapacityError:
        smallest, asked = self.search.smallest_bytes(), self.request.memory_limit
        available = self.request.machine.memory_bytes
        need = f"{smallest} bytes ({format_bytes(smallest)})"
        if smallest > available:
            return CapacityError(
                f"the workspace needs at least {need}, but the machine has "
                f"{format_bytes(available)} available"
            )
        source = "memory_limit" if asked else "the default memory_limit, half of the machine's,"
        return CapacityError(
            f"{source} is {format_bytes(self.limit)}, too small for this network and input; "
            f"the smallest that works is {need}",
            smallest,
        )

    def best(self) -> Outcome:
        outcome = self.search.best(self.limit)
        if outcome is None:
            raise self._refusal()
        return outcome

    def plan(self, outcome: Outcome) -> Plan:
        unlimited = self.search.best(math.inf)
        return Plan(
            self.graph,
            self.request,
            self.outputs,
            self.search.schedule(outcome, self.limit),
            self.limit,
            unlimited is not None and unlimited.size_bytes > self.limit,
            self.weight_bytes,
            _layer_by_layer_bytes(self.network, self.request.images),
        )


@functools.lru_cache(_CACHED_PLANS)
def make_plan(graph: Graph, request: Request) -> Plan:
    planning = _Planning(graph, request)
    return planning.plan(planning.best())


class Candidate(NamedTuple):
    seconds: float
    make: Callable[[], Plan]


def candidate_plans(graph: Graph, request: Request) -> list[Candidate]:
    """The chosen plan, then those it beat, whatever their memory. All give the same bits."""
    planning = _Planning(graph, request)
    best = planning.best()
    others = (outcome for outcome in planning.search.neighbours(best) if outcome != best)
    return [
        Candidate(outcome.seconds, functools.partial(planning.plan, outcome))
        for outcome in (best, *others)
    ]
