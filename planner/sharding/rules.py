"""The sharding rule of each operator: check its shapes and attributes, and name its axes."""

import inspect
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rowband.machine.errors import GeometryError
from rowband.planner.geometry import AXES, AXIS_NAMES, Pair, Window
from rowband.planner.sharding import einsum
from rowband.planner.sharding.einsum import UNSPLIT, Inference, Notation
from rowband.planner.sharding.mesh import (
    WHOLE,
    check_distinct,
    checked_dimensions,
    checked_mapping,
    checked_mesh,
    checked_shape,
    even_split,
    integer,
    integers,
)

Shapes: TypeAlias = Sequence[tuple[int, ...]]

CONVOLUTION = Notation(("nchw", "mcij"), "nmhw")

_FREE_LETTERS = "".join(letter for letter in string.ascii_letters if letter not in "mkn")


class Rule(NamedTuple):
    notation: Notation
    swapped: tuple[bool, ...] = ()  # inputs whose last two axes are stored the other way round
    windows: tuple[Window, Window] | None = None


def _letters(rank: int) -> str:
    if rank > len(_FREE_LETTERS):
        raise GeometryError(f"rank {rank} must be at most {len(_FREE_LETTERS)}")
    return _FREE_LETTERS[:rank]


def _check_count(shapes: Shapes, least: int, most: int) -> None:
    if not least <= len(shapes) <= most:
        wanted = least if least == most else f"{least} to {most}"
        raise GeometryError(f"it takes {wanted} input{'s' * (most > 1)}, not {len(shapes)}")


def _without_ones(letters: str, shape: Sequence[int]) -> str:
    return "".join(UNSPLIT if n == 1 else letter for letter, n in zip(letters, shape, strict=True))


def _swap_last(values: Sequence[int], swap: bool) -> list[int]:
    return [*values[:-2], values[-1], values[-2]] if swap else list(values)


def _broadcast(shapes: Sequence[Sequence[int]]) -> Notation:
    rank = max(map(len, shapes))
    result = []
    for axis in range(-rank, 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise GeometryError(
                f"the axes {[list(shape) for shape in shapes]} do not broadcast: axis {axis} has "
                f"sizes {sorted(sizes)}, which must be equal or 1"
            )
        result.append(min(sizes, default=1))
    letters = _letters(rank)
    inputs = tuple(_without_ones(letters[rank - len(shape) :], shape) for shape in shapes)
    return Notation(inputs, _without_ones(letters, result))


def _transpose(shapes: Shapes, perm: Any = None) -> Rule:
    _check_count(shapes, 1, 1)
    rank = len(shapes[0])
    given = list(reversed(range(rank))) if perm is None else integers(perm, "perm")
    axes = [axis + rank if axis < 0 else axis for axis in given]
    if sorted(axes) != list(range(rank)):
        raise GeometryError(
            f"perm={given} must name each of the {rank} axes once, from {-rank} to {rank - 1}"
        )
    letters = _letters(rank)
    return Rule(Notation((letters,), "".join(letters[axis] for axis in axes)))


def _elementwise(shapes: Shapes) -> Rule:
    if not shapes:
        raise GeometryError("it takes at least one input")
    return Rule(_broadcast(shapes))


def _matmul(shapes: Shapes, trans_x: bool = False, trans_y: bool = False) -> Rule:
    _check_count(shapes, 2, 2)
    swapped = bool(trans_x), bool(trans_y)
    for name, shape, swap in zip("xy", shapes, swapped, strict=True):
        if len(shape) < 1 + swap:
            raise GeometryError(
                f"{name} has rank {len(shape)}, but needs at least {1 + swap}"
                + f" for trans_{name}" * swap
            )
    x, y = map(_swap_last, shapes, swapped)
    inner = y[-2] if len(y) > 1 else y[0]
    if x[-1] != inner:
        raise GeometryError(
            f"x {list(shapes[0])} and y {list(shapes[1])} with trans_x={swapped[0]} and "
            f"trans_y={swapped[1]} have inner sizes {x[-1]} and {inner}, which must be equal"
        )
    batch = _broadcast([x[:-2], y[:-2]])
    left = _without_ones("mk" if len(x) > 1 else "k", x[-2:])
    right = _without_ones("kn" if len(y) > 1 else "k", y[-2:])
    inputs = batch.inputs[0] + left, batch.inputs[1] + right
    return Rule(Notation(inputs, batch.output + left[:-1] + right[1:]), swapped)


def _two(value: Any, name: str) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) else [value]
    if len(values) not in (1, 2):
        raise GeometryError(f"{name}={value!r} must be a number or a pair")
    return [values[0], values[-1]]


def _pair(value: Any, name: str, least: int) -> list[int]:
    pair = [integer(each, name) for each in _two(value, name)]
    if min(pair) < least:
        raise GeometryError(f"{name}={value!r} must be at least {least}")
    return pair


def _conv2d(
    shapes: Shapes, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Rule:
    _check_count(shapes, 2, 2)
    x, weight = shapes
    if len(x) != 4 or len(weight) != 4:
        raise GeometryError(f"the input {list(x)} and the filter {list(weight)} must have rank 4")
    groups = integer(groups, "groups")
    if groups < 1 or x[1] != weight[1] * groups or weight[0] % groups:
        raise GeometryError(
            f"the filter {list(weight)} with groups={groups} does not fit {x[1]} input channels; "
            "it must be (a multiple of groups, channels / groups, height, width)"
        )
    named = isinstance(padding, str)
    if named and padding not in ("same", "valid"):
        raise GeometryError(f"padding={padding!r} is unknown; use same, valid or numbers")
    sides = [_pair(each, "padding", 0) for each in _two(0 if named else padding, "padding")]
    strides, dilations = _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    windows = []
    for axis in AXES:
        window = Window(weight[2 + axis], strides[axis], dilations[axis], *sides[axis])
        windows.append(
            window.padded_to_same(x[2 + axis]) if named and padding == "same" else window
        )
        if windows[axis].outputs(x[2 + axis]) < 1:
            raise GeometryError(
                f"the kernel spans {window.span}, more than the padded {AXIS_NAMES[axis - 2]} of "
                f"{list(x)}; use more padding"
            )
    notation = CONVOLUTION
    if groups == x[1] == weight[0] > 1:
        notation = Notation(("nchw", f"c{UNSPLIT}ij"), "nchw")
    elif groups > 1:
        notation = CONVOLUTION.keeping_whole("cm")
    return Rule(notation, windows=(windows[0], windows[1]))


def _recurrent(shapes: Shapes, batch_first: bool = False) -> Rule:
    """The inputs are the sequence and then any states. Each step needs all of the one before."""
    _check_count(shapes, 1, 3)
    x, *states = shapes
    if len(x) not in (2, 3) or any(len(state) != len(x) for state in states):
        raise GeometryError(
            f"the shapes {[list(shape) for shape in shapes]} must all have rank 3, or all rank 2"
        )
    steps, state = ("t", "l") if len(x) == 2 else ("bt" if batch_first else "tb", "lb")
    if "b" in steps and any(shape[1] != x[steps.index("b")] for shape in states):
        raise GeometryError(
            f"the states {[list(shape) for shape in states]} must have the input's batch size, "
            f"{x[steps.index('b')]}, on axis 1"
        )
    notation = Notation((f"{steps}i", *[f"{state}h"] * len(states)), f"{steps}h")
    return Rule(notation.keeping_whole("tilh"))


_RULES: dict[str, Callable[..., Rule]] = {
    "transpose": _transpose,
    "elementwise": _elementwise,
    "matmul": _matmul,
    "conv2d": _conv2d,
    **dict.fromkeys(("recurrent", "rnn", "lstm", "gru"), _recurrent),
}


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise GeometryError(f"{name} must be a list with an entry for each input, not {values!r}")
    return list(values)


def _rule(op: str, input_shapes: Any, attributes: dict[str, Any]) -> tuple[Rule, Shapes]:
    if not isinstance(op, str) or op not in _RULES:
        raise GeometryError(f"there is no such rule; use one of {', '.join(_RULES)}")
    known = list(inspect.signature(_RULES[op]).parameters)[1:]
    for name in attributes.keys() - known:
        raise GeometryError(f"it has no attribute {name!r}; it takes {', '.join(known) or 'none'}")
    shapes = [
        checked_shape(shape, f"input_shapes[{index}]")
        for index, shape in enumerate(_listed(input_shapes, "input_shapes"))
    ]
    rule = _RULES[op](shapes, **attributes)
    return rule._replace(swapped=rule.swapped or (False,) * len(shapes)), shapes


def _halo(window: Window, extent: int, count: int) -> Pair:
    """The most that a piece of the output reads before and after its own piece of the input."""
    before = after = 0
    pieces = even_split(window.outputs(extent), count)
    for (start, stop), own in zip(pieces, even_split(extent, count), strict=True):
        first = max(start * window.stride - window.before, 0)
        last = min((stop - 1) * window.stride - window.before + window.span, extent)
        if start < stop and first < last:
            before, after = max(before, own[0] - first), max(after, last - own[1])
    return before, after


def _finished(found: Inference, rule: Rule, shapes: Shapes, mesh: Sequence[int]) -> Inference:
    found = found._replace(inputs=list(map(_swap_last, found.inputs, rule.swapped)))
    if rule.windows is None:
        return found
    rows, columns = (
        (0, 0) if dimension == WHOLE else _halo(window, extent, mesh[dimension])
        for window, extent, dimension in zip(
            rule.windows, shapes[0][2:], found.output[2:], strict=True
        )
    )
    return found._replace(halo=(rows, columns))


def infer_forward(
    op: str,
    mesh_shape: int | Sequence[int],
    input_shapes: Sequence[Sequence[int]],
    input_mappings: Sequence[Sequence[int]],
    *,
    partial: Iterable[int] = (),
    **attributes: Any,
) -> Inference:
    """From how the inputs are split to how they must be, and how the output then is.

    `partial` has the mesh dimensions along which the input is still a partial sum. Only a
    transpose can pass that on.
    """
    try:
        mesh = checked_mesh(mesh_shape)
        rule, shapes = _rule(op, input_shapes, attributes)
        given = _listed(input_mappings, "input_mappings")
        if len(given) != len(shapes):
            raise GeometryError(f"there are {len(given)} mappings for {len(shapes)} inputs")
        mappings = [
            checked_mapping(mapping, len(shape), mesh, f"input_mappings[{index}]")
            for index, (mapping, shape) in enumerate(zip(given, shapes, strict=True))
        ]
        pending = sorted(set(checked_dimensions(partial, mesh, "partial")))
        if pending and op != "transpose":
            raise GeometryError(f"its input is partial along {pending}; reduce it first")
        if set(pending) & set(mappings[0]):
            raise GeometryError(f"partial={pending} names a mesh dimension that splits an axis")
        if rule.notation == CONVOLUTION and mappings[0][1] != mappings[1][1]:
            raise GeometryError(
                f"the input's channels are on mesh dimension {mappings[0][1]} and the filter's on "
                f"{mappings[1][1]}; they must already agree"
            )
        found = einsum.forward(rule.notation, list(map(_swap_last, mappings, rule.swapped)))
    except GeometryError as error:
        raise GeometryError(f"{op}: {error}") from None
    return _finished(found._replace(partial=pending or found.partial), rule, shapes, mesh)


def infer_backward(
    op: str,
    mesh_shape: int | Sequence[int],
    input_shapes: Sequence[Sequence[int]],
    output_mapping: Sequence[int],
    **attributes: Any,
) -> Inference:
    """From how the output is to be split to how the inputs must be. This is not a gradient."""
    try:
        mesh = checked_mesh(mesh_shape)
        rule, shapes = _rule(op, input_shapes, attributes)
        rank = len(rule.notation.output)
        if op == "matmul" and rank != max(map(len, shapes)):
            raise GeometryError(
                f"backward inference needs the output's rank, {rank}, to equal the larger "
                "input's; give a vector as a matrix of one row or column"
            )
        mapping = checked_mapping(output_mapping, rank, mesh, "output_mapping")
        if op in ("matmul", "conv2d"):
            check_distinct(mapping, "output_mapping")
    except GeometryError as error:
        raise GeometryError(f"{op}: {error}") from None
    return _finished(einsum.backward(rule.notation, mapping), rule, shapes, mesh)
