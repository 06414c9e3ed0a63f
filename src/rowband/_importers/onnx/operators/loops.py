"""Loop and Scan."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body
from rowband._graph.ops.movement import Item, Span, reshape, sliced, transpose
from rowband._graph.passes.folding import Builder
from rowband._graph.values import (
    INPUT,
    INT64,
    Array,
    UnknownValueError,
    Value,
    computed_by,
    constant,
    integers,
    known,
    sizes_constant,
)
from rowband._importers.onnx.nodes import ELEMENTS, Declared, Subgraph
from rowband._importers.onnx.registry import Deferred, operator
from rowband._session.loops import Loop, Rounds
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.planner.sizes import greatest

_AsBody = Callable[[Subgraph, Sequence[Declared]], Body]
_Form = tuple[Sizes, np.dtype[Any]]

_BYTE, _OBJECT = np.dtype(np.uint8), np.dtype(object)
_NUMBERS = {dtype: number for number, (_, dtype) in reversed(ELEMENTS.items())}
_MOST_AXES = 8
_FOR_EVER = 2**63 - 1

# Names that no file can give a tensor of its own.
_ROUND, _TRUE = "\1round", "\1true"


def _placeholder(shape: Sizes, dtype: np.dtype[Any]) -> Value:
    return Value(INPUT, (), shape, dtype, name="input")


def _items(results: Value, forms: Sequence[_Form]) -> list[Value]:
    """The account takes several arrays for one of all their bytes."""
    size_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    results.shape, results.dtype = (size_bytes + 1,), _BYTE
    return [Value(Item(place), (results,), *form) for place, form in enumerate(forms)]


def _describe(results: Array) -> Array:
    rows = np.zeros((len(results), 2 + _MOST_AXES), INT64)
    for row, array in zip(rows, results, strict=True):
        if array.ndim > _MOST_AXES:
            raise UnsupportedError(f"a loop's results may have at most {_MOST_AXES} axes")
        row[: 2 + array.ndim] = _NUMBERS[array.dtype], array.ndim, *array.shape
    return rows.ravel()


def _described(arrange: Callable[..., Any], results: Value, description: Value) -> Any:
    numbers = integers(description)
    rows = (numbers[start:] for start in range(0, len(numbers), 2 + _MOST_AXES))
    forms = [(tuple(sizes[: int(rank)]), ELEMENTS[int(kind)][1]) for kind, rank, *sizes in rows]
    return arrange(_items(results, forms))


def _steady_forms(body: Body, inputs: Sequence[Value], states: int) -> list[_Form] | None:
    """Of one round's results, if all rounds' are alike and none ends the loop."""
    try:
        goes_on, *results = body.build(inputs, Builder())
    except UnknownValueError:
        return None
    forms = [(y.shape, y.dtype) for y in results]
    steady = forms[:states] == [(x.shape, x.dtype) for x in inputs[1 : 1 + states]]
    return forms if steady and goes_on.is_fixed and known(goes_on).all() else None


def _looped(
    graph: Subgraph,
    as_body: _AsBody,
    rounds: Rounds,
    inputs: Sequence[Value],
    arrange: Callable[[list[Value]], Any],
) -> Any:
    """The inputs are the count, the condition, the states, what is scanned and what is captured.
    The graph takes the round's number in place of the first two, and gives the condition first."""
    (count, condition, *others), own = inputs, rounds.states + rounds.scanned
    captured = dict(zip(graph.inputs[1 + own :], others[own:], strict=True))
    fixed = {name: x.data for name, x in captured.items() if x.data is not None}
    others = [*others[:own], *(x for name, x in captured.items() if name not in fixed)]
    seen = [
        _placeholder(rounds.number_shape, INT64),
        *(_placeholder(x.shape, x.dtype) for x in others[: rounds.states]),
        *(_placeholder(x.shape[1:], x.dtype) for x in others[rounds.states : own]),
        *(x if x.is_fixed else _placeholder(x.shape, x.dtype) for x in others[own:]),
    ]
    names = (name for name in graph.inputs if name not in fixed)
    ports = [Declared(name, (), _NUMBERS[x.dtype]) for name, x in zip(names, seen, strict=True)]
    body = as_body(graph._replace(constants=graph.constants | fixed), ports)
    recipe = id(graph.nodes), graph.inputs, graph.outputs, tuple(ports)
    op = Loop(body, list(fixed.values()), recipe, rounds, False)
    results = Value(op, (count, condition, *others), (1,), _OBJECT)
    starts = condition.is_fixed and known(condition).all()
    forms = _steady_forms(body, seen, rounds.states) if starts else None
    if forms is None:
        size = (len(graph.outputs) - 1) * (2 + _MOST_AXES)
        description = computed_by("shapes", _describe, [results], [size], INT64, temporaries=0)
        return Deferred(functools.partial(_described, arrange), (results, description))
    if forms[rounds.states :]:
        length = greatest(*integers(count), 0)
        forms[rounds.states :] = [((length, *shape), t) for shape, t in forms[rounds.states :]]
    results.op = Loop(body, op.constants, recipe, rounds, True)
    return arrange(_items(results, forms))


def _empties(ports: Sequence[Any]) -> tuple[_Form, ...]:
    """What is gathered in no rounds. As in ONNX Runtime, a size that is not declared is 0."""
    return tuple(
        ((0, *(size if isinstance(size, int) else 0 for size in shape)), ELEMENTS[element][1])
        for shape, element in ports
    )


@operator("Loop")
def _loop(*inputs: Any, body: Subgraph, captured: int, ports: Any, as_body: _AsBody) -> Any:
    count, condition, *others = inputs
    states = len(others) - captured
    if not all(each is None or each.size == 1 for each in (count, condition)):
        raise GeometryError("its trip count and its condition must be single values")
    number, going_on, *names = body.inputs
    truth = {going_on: np.ones((1,) * len(ports[1][0]), bool)}
    graph = body._replace(inputs=(number, *names), constants=body.constants | truth)
    gathered = _empties(ports[2 * states + 3 :])
    rounds = Rounds(states, 0, (1,) * len(ports[0][0]), gathered)
    controls = reshape(count, ()) if count else constant(_FOR_EVER), condition or constant(True)
    return _looped(graph, as_body, rounds, (*controls, *others), list)


def _reversed(x: Value, backwards: int) -> Value:
    return sliced(x, {0: Span(x.shape[0] - 1, x.shape[0], -1)}) if backwards and x.shape[0] else x


def _scan_results(states: int, axes: Sizes, directions: Sizes, results: list[Value]) -> Any:
    for place, y in enumerate(results[states:]):
        order = list(range(1, y.rank))
        order.insert(y.axis(axes[place]) if axes else 0, 0)
        results[states + place] = transpose(
            _reversed(y, directions[place] if directions else 0), order
        )
    return results


@operator("Scan")
def _scan(
    *inputs: Value,
    body: Subgraph,
    captured: int,
    ports: Any,
    as_body: _AsBody,
    num_scan_inputs: int,
    scan_input_axes: Sizes = (),
    scan_input_directions: Sizes = (),
    scan_output_axes: Sizes = (),
    scan_output_directions: Sizes = (),
) -> Any:
    own, zeros, given = len(inputs) - captured, (0,) * num_scan_inputs, list(inputs)
    states = own - num_scan_inputs
    ways = zip(scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    for place, (axis, backwards) in zip(range(states, own), ways, strict=True):
        x, axis = given[place], given[place].axis(axis)
        x = transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))
        given[place] = _reversed(x, backwards)
    lengths = [x.shape[0] for x in given[states:own]]
    if any(length != lengths[0] for length in lengths):
        raise GeometryError(f"the scanned inputs have the lengths {lengths}, which must be equal")
    constants = body.constants | {_TRUE: np.array(True)}
    graph = Subgraph(body.nodes, constants, (_TRUE, *body.outputs), (_ROUND, *body.inputs))
    rounds = Rounds(states, num_scan_inputs, (), _empties(ports[own + states :]))
    arrange = functools.partial(_scan_results, states, scan_output_axes, scan_output_directions)
    controls = sizes_constant(lengths[0]), constant(True)
    return _looped(graph, as_body, rounds, (*controls, *given), arrange)
