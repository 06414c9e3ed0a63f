"""Whether a model that was exported for one size holds at another.

An exporter that is given fixed sizes writes them into constants. Such a constant often gives a
result at another size too, but not the one that the network would. So where an input differs from
its declared size, each operator that could hold one must be shown not to.
"""

import copy
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from rowband._graph.bodies import FixedSizeError, Port
from rowband._graph.ops.reductions import Reduce
from rowband._graph.values import Value, in_order, integers, scalar
from rowband._importers.onnx.nodes import Node
from rowband.planner.sizes import (
    active_trace,
    always_equal,
    exact_quotient,
    resolved,
    size_in,
    slots_in,
)

Inputs = Sequence[Any]

# A window over all of an axis is taken for an adaptive pool from this size on.
_SMALLEST_GLOBAL_WINDOW = 3


def _unknown_before(slot: int, known: Container[int]) -> list[int]:
    """A slot and those that it follows from, in order, as far as they are not known."""
    operands = active_trace().operands
    needed = in_order([slot], lambda each: () if each in known else operands[each])
    return [each for each in needed if each not in known]


class _AsDeclared(dict[int, Any]):
    """The trace's slots as they would be at the declared sizes."""

    def __init__(self, axes: dict[int, int], earlier: Sequence[Any]) -> None:
        """`earlier` has the formulas of the traces that this one goes on from."""
        super().__init__(axes)
        self._earlier = earlier

    def __missing__(self, wanted: int) -> Any:
        for slot in _unknown_before(wanted, self):
            self._fill(slot)
        return self[wanted]

    def _fill(self, slot: int) -> None:
        trace = active_trace()
        number = slot - len(trace.slots) + len(trace.tape)
        formula: Any = trace.tape[number] if number >= 0 else None
        formula = self._earlier[slot] if slot < len(self._earlier) else formula
        self[slot] = formula.at(self) if formula else trace.slots[slot]


class ExportedSizes:
    def __init__(
        self, ports: Sequence[Port], inputs: Sequence[Value], earlier: Sequence[Any]
    ) -> None:
        """Each size that differs from its declared one gets a slot of its own, to be followed."""
        self.axes: dict[int, int] = {}  # the declared size, by that slot
        self.kept: list[int] = []  # the declared sizes that the inputs have
        self._shapes, self._given, trace = [], [], active_trace()
        for port, x in zip(ports, inputs, strict=True):
            if len(port.shape) != x.rank or x.is_fixed:
                continue
            shape, before = list(x.shape), len(self.axes)
            for axis, (declared, size) in enumerate(zip(port.shape, x.shape, strict=True)):
                if isinstance(declared, int) and size == declared:
                    shape[axis] = declared
                    self.kept.append(declared)
                elif isinstance(declared, int):
                    slot = trace.add(object(), int, [size])
                    shape[axis], self.axes[slot] = size_in(slot), declared
            x.shape = tuple(shape)
            if len(self.axes) > before:
                form = "x".join(str(n) if isinstance(n, int) else "?" for n in port.shape)
                self._shapes.append(f"{port.name} of {form}")
                self._given.append("x".join(map(str, x.shape)))
        self._begin(earlier)

    def _begin(self, earlier: Sequence[Any]) -> None:
        self._declared = _AsDeclared(self.axes, earlier)
        self._origins = {slot: {slot} for slot in self.axes}

    def continued(self, earlier: Sequence[Any]) -> "ExportedSizes":
        """For a trace after a fork, whose new slots are its own."""
        other = copy.copy(self)
        other._begin(earlier)
        return other

    def origins(self, sizes: Any) -> set[int]:
        """The inputs' changed axes that some sizes follow from."""
        return set().union(*map(self._origins_of, slots_in(sizes)))

    def _origins_of(self, slot: int) -> set[int]:
        origins, operands = self._origins, active_trace().operands
        for each in () if slot in origins else _unknown_before(slot, origins):
            origins[each] = set().union(*(origins[operand] for operand in operands[each]))
        return origins[slot]

    def declared(self, size: int) -> int:
        return resolved(size, self._declared)  # type: ignore[arg-type]

    def differs(self, size: int) -> bool:
        """From what it was at export. A product differs if a factor does, whatever its value."""
        if not self.origins(size):
            return False
        return any(size_in(slot) != self._declared[slot] for slot in slots_in(size))

    def check(self, node: Node, inputs: Inputs) -> None:
        rule = _RULES.get(node.op)
        found = (rule and rule(self, inputs, node.attributes)) or _meets_constant(self, inputs)
        if found:
            raise FixedSizeError(
                f"the model was exported for {' and '.join(self._shapes)}, and that size is fixed "
                f"in this node's {found}; give that size, not {' and '.join(self._given)}, or "
                "export the model with dynamic axes"
            )


def _meets_constant(sizes: ExportedSizes, inputs: Inputs) -> str | None:
    """As 32×16 pixels in a row meet the weights or positions of 16×32."""
    fixed = {size for x in inputs if x and x.data is not None for size in x.shape} - {1}
    for size in (size for x in inputs if x and fixed for size in x.shape):
        if sizes.differs(size) and sizes.declared(size) in fixed and size == sizes.declared(size):
            return "weights"
    return None


def _edges(shape: Iterable[int]) -> list[int]:
    edges = [1]
    for size in shape:
        edges.append(edges[-1] * size)
    return edges[1:]


def _reshape(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    """Axes must be merged and split as they were at export, by formulas that hold at any size."""
    x, given = inputs[0], integers(inputs[1])
    changed = sizes.origins([size for size in x.shape if sizes.differs(size)])
    copies = not attributes.get("allowzero")
    target = [x.shape[i] if copies and always_equal(n, 0) else n for i, n in enumerate(given)]
    if changed <= sizes.origins(target):
        return None
    free = exact_quotient(x.size, math.prod(n for n in target if not always_equal(n, -1)) or 1)
    target = [free if always_equal(size, -1) else size for size in target]
    if free is None or not always_equal(math.prod(target), x.size):
        return "shape"
    before, after = _edges(x.shape), _edges(target)
    for edges, others in ((before, after), (after, before)):
        for edge in edges:
            met = [other for other in others if sizes.declared(other) == sizes.declared(edge)]
            if met and not always_equal(edge, 1) and not any(always_equal(edge, n) for n in met):
                return "shape"
    return None


def _has_old_size(sizes: ExportedSizes, pairs: Iterable[tuple[int, int]]) -> bool:
    """Whether constants turn some axes into a size that an input had at export, and has lost."""
    made = [new for old, new in pairs if not sizes.origins(new) and new > 1 and new != old]
    return any(made.count(size) > sizes.kept.count(size) for size in sizes.axes.values())


def _resize(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    x, target = inputs[0], integers(inputs[3]) if inputs[3:] else ()
    given = [x.shape[axis] for axis in attributes.get("axes") or range(x.rank)]
    pairs = list(zip(given, target, strict=False))
    fixed = any(sizes.differs(old) and not sizes.origins(new) for old, new in pairs)
    return "sizes" if fixed or _has_old_size(sizes, pairs) else None


def _spread(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    pairs = zip(inputs[0].shape[::-1], integers(inputs[1])[::-1], strict=False)
    spreads = [(old, new) for old, new in pairs if old == 1]
    return "shape" if not inputs[0].is_fixed and _has_old_size(sizes, spreads) else None


def _is_near_an_end(sizes: ExportedSizes, size: int, place: int) -> bool:
    """A border of a few positions is the same at any size."""
    return bool(sizes.origins(place)) or 2 * abs(place) <= max(sizes.declared(size), 2)


def _slice(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    x, starts, ends, axes, steps = inputs[0], *map(integers, [*inputs[1:], None, None][:4])
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        if not sizes.differs(size := x.shape[axis]):
            continue
        # The far end must be open, or be counted from that end.
        near, far = (start, end) if step > 0 else (end, start)
        is_open = [abs(n) > sizes.declared(size) + (n < 0) and abs(n) >= size for n in (near, far)]
        first = is_open[0] or _is_near_an_end(sizes, size, near)
        takes_one = not sizes.origins(far) and far == 1 < sizes.declared(size)
        last = is_open[1] or sizes.origins(far) or takes_one
        if not first or not (last or (far < 0 and _is_near_an_end(sizes, size, far))):
            return "bounds"
    return None


def _gather(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    """The first and the last are the same at any size."""
    x, places = inputs
    if places.data is None or not sizes.differs(size := x.shape[attributes["axis"]]):
        return None
    ends = (0, -1) if places.size == 1 and sizes.declared(size) > 1 else (-1,)
    return None if set(places.data.flat) <= set(ends) else "indices"


def _indexed(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    x, places = inputs[:2]
    return "indices" if places.data is not None and any(map(sizes.differs, x.shape)) else None


def _pool(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    padded = any(attributes.get("pads", ())) or attributes["auto_pad"].startswith("SAME")
    for size, window in zip(inputs[0].shape[2:], attributes["kernel_shape"], strict=False):
        covers = window >= _SMALLEST_GLOBAL_WINDOW and window == sizes.declared(size)
        if covers and not padded and sizes.differs(size):
            return "window, which covers the whole image"
    return None


def _transposed(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    fixed = attributes.get("output_shape") and any(map(sizes.differs, inputs[0].shape[2:]))
    return "output_shape" if fixed else None


def _scaling(sizes: ExportedSizes, inputs: Inputs, attributes: Any) -> str | None:
    """A sum or a mean, and a factor that is made of the number of its terms."""
    for x, factor in (inputs, inputs[::-1]):
        while x.inputs and x.op.is_view:
            x = x.inputs[0]
        if not isinstance(x.op, Reduce) or factor.data is None or not (number := scalar(factor)):
            continue
        terms = math.prod(x.inputs[0].shape[axis] for axis in x.op.axes)
        if sizes.differs(terms) and (count := sizes.declared(terms)) > 2 and count != terms:
            made = count, count - 1, count / (count - 1)
            tests = (
                math.isclose(n, each, rel_tol=2e-7) for n in (number, 1 / number) for each in made
            )
            if number != 1 and any(tests):
                return "factor"
    return None


_RULES: dict[str, Callable[[ExportedSizes, Inputs, Any], str | None]] = {
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Gather": _gather,
    "ConvTranspose": _transposed,
    **dict.fromkeys(("Expand", "Tile"), _spread),
    **dict.fromkeys(("GatherND", "GatherElements", "GridSample"), _indexed),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _indexed),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), _pool),
    **dict.fromkeys(("Mul", "Div"), _scaling),
}
