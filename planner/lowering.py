"""From a graph's operators to steps, fusing residual adds and activations into what makes them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rowband.planner import ops
from rowband.planner.geometry import AXES, Pair, Reach, Shape, Window, ceil_div
from rowband.planner.graph import Graph
from rowband.planner.steps import Network, Operand, Step

# A global mean adds cells of this size, anchored to the image, and then totals them exactly.
# An image of few pixels is a single cell.
_CELL = (8, 32)
_SINGLE_CELL_PIXELS = 1024

# A global maximum stores the maxima of cells of this size, and then reads them whole.
_MAX_CELL = (16, 64)


def _pad_reach(mode: str, before: int, after: int) -> Reach:
    """Padding copies from inside the image, so a position may read beyond its own."""
    copies = {"reflect": 2, "replicate": 1}.get(mode, 0)
    return Reach(1, 1, -before - copies * max(after, 0), -before + copies * max(before, 0))


def _phase(window: Window, phase: int, inputs: int, outputs: int) -> tuple[range, Window]:
    """Outputs phase, phase + stride, ... of a transposed convolution are a plain convolution.

    Returns its taps and its window. Tap t carries input i to output i*stride + t*dilation - before.
    """
    stride, dilation, place = window.stride, window.dilation, phase + window.before
    used = [tap for tap in range(window.size) if (place - tap * dilation) % stride == 0]
    if not used:
        return range(0), Window(size=0, after=outputs - inputs)
    common = math.gcd(stride, dilation)
    plain = Window(len(used), 1, dilation // common, (used[-1] * dilation - place) // stride)
    taps = range(used[-1], used[0] - 1, -(stride // common))
    return taps, plain._replace(after=outputs - plain.outputs(inputs))


class _Lowering:
    def __init__(self, graph: Graph, shapes: Sequence[Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        self.steps: list[Step] = []
        self.step_of: list[int] = []
        self.uses = Counter([*graph.outputs, *(i for node in graph.nodes for i in node.inputs)])
        for index in range(len(graph.nodes)):
            self.step_of.append(self._lower(index))

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _windowed(self, step: Step, source: int, windows: Sequence[Window], **fields: Any) -> int:
        rows, columns = windows
        operand = Operand(source, (rows.reach, columns.reach))
        return self._add(step._replace(inputs=(operand,), windows=(rows, columns), **fields))

    def _spread(self, step: Step, sources: Sequence[int], scale: Pair, near: int = 0) -> int:
        """A step that enlarges by whole factors, and reads `near` neighbours on each side."""
        rows, columns = (Reach(1, factor, -near * factor, near * factor) for factor in scale)
        inputs = tuple(Operand(source, (rows, columns)) for source in sources)
        windows = Window(stride=scale[0]), Window(stride=scale[1])
        return self._add(step._replace(inputs=inputs, windows=windows))

    def _pad(self, name: str, source: int, op: ops.Pad) -> int:
        channels, height, width = self.steps[source].shape
        rows, columns = op.amounts
        return self._add(
            Step(
                "pad",
                name,
                Shape(channels, height + sum(rows), width + sum(columns)),
                (Operand(source, (_pad_reach(op.mode, *rows), _pad_reach(op.mode, *columns))),),
                (Window(before=rows[0]), Window(before=columns[0])),
                op.mode,
                op.fill,
            )
        )

    def _filter(self, step: Step, index: int, op: ops.Filter) -> Step:
        return step._replace(
            kernel="conv",
            input_channels=op.in_channels,
            groups=op.groups,
            direct_only=op.algorithm == "direct",
            activation=op.activation,
            weights_node=index,
            activation_node=index,
        )

    def _conv(self, step: Step, source: int, op: ops.Conv) -> int:
        windows = [op.window(axis, self.steps[source].shape.extents[axis]) for axis in AXES]
        rows, columns = ((window.before, window.after) for window in windows)
        if op.padding_mode != "zeros" and any(rows + columns):
            padding = ops.Pad((rows, columns), op.padding_mode)
            source = self._pad(f"{step.name} padding", source, padding)
            windows = [window._replace(before=0, after=0) for window in windows]
        return self._windowed(step, source, windows)

    def _conv_transpose(self, step: Step, source: int, op: ops.ConvTranspose) -> int:
        scale = op.windows[0].stride, op.windows[1].stride
        given = self.steps[source].shape.extents
        height, width = made = [ceil_div(step.shape.extents[axis], scale[axis]) for axis in AXES]
        rows, columns = (
            [_phase(op.windows[axis], p, given[axis], made[axis]) for p in range(scale[axis])]
            for axis in AXES
        )
        phases = [
            self._windowed(
                step,
                source,
                (down, across),
                name=f"{step.name} phase {y},{x}" if scale != (1, 1) else step.name,
                shape=Shape(op.out_channels, height, width),
                taps=(row_taps, column_taps),
            )
            for y, (row_taps, down) in enumerate(rows)
            for x, (column_taps, across) in enumerate(columns)
        ]
        if len(phases) == 1:
            return phases[0]
        return self._spread(Step("weave", step.name, step.shape), phases, scale)

    def _global_mean(self, step: Step, source: int) -> int:
        channels, height, width = self.steps[source].shape
        pool = step._replace(kernel="avg_pool")
        if height * width <= _SINGLE_CELL_PIXELS:
            whole = Window(height, height), Window(width, width)
            return self._windowed(pool, source, whole, mode="mean_of_pixels")
        cells = self._windowed(
            pool,
            source,
            [Window(size, size) for size in _CELL],
            name=f"{step.name} cells",
            mode="sum",
            shape=Shape(channels, ceil_div(height, _CELL[0]), ceil_div(width, _CELL[1])),
        )
        total = self._add(Step("total", f"{step.name} total", step.shape, (Operand(cells),)))
        return self._add(step._replace(inputs=(Operand(total),), fill=1 / (height * width)))

    def _global_max(self, step: Step, source: int) -> int:
        channels, height, width = self.steps[source].shape
        pool, large = step._replace(kernel="max_pool"), height * width > _SINGLE_CELL_PIXELS
        if large:
            height, width = ceil_div(height, _MAX_CELL[0]), ceil_div(width, _MAX_CELL[1])
            cells, shape = (
                [Window(size, size) for size in _MAX_CELL],
                Shape(channels, height, width),
            )
            source = self._windowed(pool, source, cells, name=f"{step.name} cells", shape=shape)
        whole = Window(height, height), Window(width, width)
        return self._windowed(pool, source, whole, starts_stage=large)

    def _is_open(self, node: int) -> bool:
        """Whether the node's one reader may take over its epilogue."""
        step = self.steps[self.step_of[node]]
        fusable = step.kernel in ("conv", "elementwise") and step.activation is None
        return fusable and self.uses[node] == 1

    def _activate(self, step: Step, node: int, **fields: Any) -> int:
        host = self.steps[self.step_of[node]]
        if host.kernel == "weave" and self.uses[node] == 1:
            phases = [self.steps[source] for source, _ in host.inputs]
            if phases[0].activation is None:
                inputs = (
                    Operand(self._add(phase._replace(**fields)), reaches)
                    for phase, (_, reaches) in zip(phases, host.inputs, strict=True)
                )
                return self._add(host._replace(inputs=tuple(inputs)))
        return self._add((host if self._is_open(node) else step)._replace(**fields))

    def _arithmetic(self, step: Step, nodes: Sequence[int], mode: str) -> int:
        first, second = (self.step_of[node] for node in nodes)
        if self.steps[first].shape != self.steps[second].shape:
            if self.steps[first].shape != step.shape:
                first, second = second, first
                if mode == "subtract":
                    first = self._add(step._replace(inputs=(Operand(first),), fill=-1.0))
                    mode = "add"
                elif mode == "divide":
                    inverse = ops.Activation("reciprocal", "reciprocal")
                    first = self._add(step._replace(inputs=(Operand(first),), activation=inverse))
                    mode = "multiply"
            if self.steps[second].kernel == "input":
                # A vector is read from a stored image, whatever the type of the user's array.
                source = self.steps[second]
                second = self._add(
                    Step("elementwise", source.name, source.shape, (Operand(second),))
                )
            return self._add(step._replace(inputs=(Operand(first),), vector=second, mode=mode))
        for node in sorted(nodes, reverse=True) if mode == "add" else ():
            conv = self.steps[self.step_of[node]]
            if conv.kernel == "conv" and self._is_open(node) and not conv.has_residual:
                other = Operand(first + second - self.step_of[node])
                return self._add(conv._replace(inputs=(*conv.inputs, other), has_residual=True))
        return self._add(step._replace(inputs=(Operand(first), Operand(second)), mode=mode))

    def _lower(self, index: int) -> int:
        name, op, nodes = self.graph.nodes[index]
        sources = [self.step_of[node] for node in nodes]
        step = Step("elementwise", name, self.shapes[index], tuple(map(Operand, sources)))
        match op:
            case ops.Source():
                return self._add(step._replace(kernel="input"))
            case ops.Conv():
                return self._conv(self._filter(step, index, op), sources[0], op)
            case ops.ConvTranspose():
                return self._conv_transpose(self._filter(step, index, op), sources[0], op)
            case ops.Pool():
                windows = [op.window(axis, self.shapes[nodes[0]].extents[axis]) for axis in AXES]
                kernel, mode = ("max_pool", "") if op.mode == "max" else ("avg_pool", op.mode)
                return self._windowed(step, sources[0], windows, kernel=kernel, mode=mode)
            case ops.GlobalMean():
                return self._global_mean(step, sources[0])
            case ops.GlobalMax():
                return self._global_max(step, sources[0])
            case ops.Resample(_, _, (down, across), reaches):
                step = step._replace(kernel="resample", windows=(Window(down), Window(across)))
                inputs = (Operand(sources[0], reaches),)
                return self._add(step._replace(inputs=inputs, weights_node=index))
            case ops.Select():
                return self._add(step._replace(kernel="select", weights_node=index))
            case ops.Across(mode, epsilon):
                return self._add(step._replace(kernel="across", mode=mode, fill=epsilon))
            case ops.Upsample(scale, "nearest"):
                return self._spread(step._replace(kernel="nearest"), sources, scale)
            case ops.Upsample(scale, mode):
                return self._spread(step._replace(kernel="bilinear", mode=mode), sources, scale, 1)
            case ops.Shuffle(factor):
                return self._spread(step._replace(kernel="shuffle"), sources, (factor, factor))
            case ops.Pad():
                return self._pad(name, sources[0], op)
            case ops.CropLike():
                _, height, width = self.shapes[nodes[0]]
                excess = height - step.shape.height, width - step.shape.width
                rows, columns = ((-(cut // 2), cut // 2 - cut) for cut in excess)
                return self._pad(name, sources[0], ops.Pad((rows, columns), "constant"))
            case ops.Concat():
                return self._add(step._replace(kernel="concat"))
            case ops.Arithmetic(mode):
                return self._arithmetic(step, nodes, mode)
            case ops.Affine():
                return self._add(step._replace(weights_node=index))
            case ops.Activate(activation):
                return self._activate(step, nodes[0], activation=activation, activation_node=index)
        raise AssertionError(f"no lowering for {op}")


def lower(graph: Graph, shapes: Sequence[Shape]) -> Network:
    """A fused step is added anew, so the one it replaces is dropped with any other unread step."""
    lowering = _Lowering(graph, shapes)
    steps, inputs = lowering.steps, len(graph.input_names)
    outputs = [lowering.step_of[node] for node in graph.outputs]
    live = {*range(inputs), *outputs}
    for index in reversed(range(len(steps))):
        if index in live:
            live.update(steps[index].needs)
    place = {old: new for new, old in enumerate(sorted(live))}
    kept = tuple(
        steps[old]._replace(
            inputs=tuple(Operand(place[source], reaches) for source, reaches in steps[old].inputs),
            vector=place.get(steps[old].vector, -1),
        )
        for old in place
    )
    return Network(kept, inputs, tuple(place[output] for output in outputs))
