"""The body of a model that is built from tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rowband._graph import images
from rowband._graph.axes import C, Sizes
from rowband._graph.bodies import Body, Port
from rowband._graph.passes.folding import Builder
from rowband._graph.values import Value, in_order
from rowband._layers.tensors import Composite, Input, Tensor, affine, concat, crop_like
from rowband.machine.errors import GeometryError, RowbandError
from rowband.planner.geometry import AXIS_NAMES
from rowband.planner.ops import channels, convolution, elementwise
from rowband.planner.ops.base import Same

_FARTHEST_SUGGESTION = 1024


def _record(tensor: Tensor) -> tuple[Any, ...]:
    """How to make a tensor again from its inputs."""
    match tensor._op:
        case Composite(ports=(_, *_), place=place):
            return "model", tensor._layer, place
        case _ if tensor._layer is not None:
            return "layer", tensor._layer
        case _ if isinstance(tensor, Input):
            return "input", tensor.channels, tensor.name
        case elementwise.Affine():
            return "affine", tensor.name, tensor._parameters.weight, tensor._parameters.bias
        case elementwise.Arithmetic(mode):
            return "arithmetic", mode
    return ("concat",) if isinstance(tensor._op, channels.Concat) else ("crop_like",)


def _spatial_axes(tensor: Tensor) -> int | None:
    ranks = {len(port.shape) for port in getattr(tensor._op, "ports", ())}
    return 2 if 4 in ranks else 3 if 5 in ranks else tensor._spatial_axes


_REBUILDERS: dict[str, Callable[..., Tensor]] = {
    "model": lambda inputs, model, place: model._outputs_for(inputs)[place],
    "layer": lambda inputs, layer: layer(inputs[0]),
    "input": lambda _, channels, name: Input(channels, name),
    "affine": lambda inputs, name, scale, shift: affine(name, inputs[0], scale, shift),
    "arithmetic": lambda inputs, mode: inputs[0]._combine(mode, inputs[1]),
    "concat": concat,
    "crop_like": lambda inputs: crop_like(*inputs),
}


class TensorGraph(Body):
    def __init__(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        self.sources, self.results = list(inputs.values()), list(outputs.values())
        self.tensors = in_order([*self.sources, *self.results], lambda tensor: tensor._inputs)
        for tensor in self.tensors[len(inputs) :]:
            if isinstance(tensor, Input):
                raise GeometryError(f"the outputs need {tensor!r}, which is not among the inputs")
        self.output_names, self._images = list(outputs), list[int]()
        # Its first layer that takes only pictures or only volumes decides, if it has one.
        self._axes = next(filter(None, map(_spatial_axes, self.tensors)), None)
        self._sides = AXIS_NAMES[-(self._axes or 2) :]
        self.inputs = [self._port(name, tensor) for name, tensor in inputs.items()]
        self.outputs = [
            Port(name, ["batch", y.channels, *[None] * len(self._sides)])
            for name, y in outputs.items()
        ]

    def _port(self, name: str, source: Tensor) -> Port:
        """An input that only a model from a file reads is what that model takes."""
        readers = [tensor for tensor in self.tensors if source in tensor._inputs]
        ports = [getattr(tensor._op, "ports", ()) for tensor in readers]
        if readers and all(ports) and source.channels is None:
            return Port(name, *ports[0][readers[0]._inputs.index(source)][1:])
        self._images.append(self.sources.index(source))
        filters = (each._op for each in readers if isinstance(each._op, convolution.Filter))
        taken = source.channels or next((op.in_channels for op in filters), None)
        return Port(name, ["batch", taken, *self._sides])

    def check(self, shapes: Sequence[Sizes], channels_last: bool) -> None:
        for place in self._images:
            name, shape = self.inputs[place].name, shapes[place]
            axes = self._axes or (3 if len(shape) == 5 else 2)
            if len(shape) - axes not in (1, 2):
                image = "DHW"[-axes:] + "C" if channels_last else "C" + "DHW"[-axes:]
                hint = "; a gray image needs a channel axis of 1" * (len(shape) == axes)
                raise GeometryError(f"{name}: shape {shape} must be {image} or N{image}{hint}")
            if 0 in shape[-1 - axes :]:
                raise GeometryError(f"{name}: shape {shape} is empty; only the batch axis may be 0")
            if shape[: -1 - axes] != shapes[self._images[0]][: -1 - axes]:
                given = {port.name: each for port, each in zip(self.inputs, shapes, strict=True)}
                raise GeometryError(f"the inputs {given} must have the same rank and batch size")

    def _values(self, inputs: Sequence[Value], builder: Builder, path: str) -> dict[Tensor, Value]:
        values, built = dict(zip(self.sources, inputs, strict=True)), dict[Any, Sequence[Value]]()
        for number, tensor in enumerate(self.tensors[len(inputs) :]):
            op, sources = tensor._op, tuple(map(values.__getitem__, tensor._inputs))
            try:
                if tensor._spatial_axes not in (None, sources[0].rank - 2):
                    axes = "DHW"[-(tensor._spatial_axes or 2) :]
                    raise GeometryError(
                        f"its input has shape {sources[0].shape}; it must be NC{axes}"
                    )
                if not isinstance(op, Composite):
                    value = images.applied(op, *sources, parameters=tensor._parameters)
                else:
                    if (op.build, sources) not in built:
                        built[op.build, sources] = op.build(sources, builder, f"{path}{number}\0")
                    value = built[op.build, sources][op.place]
                builder.settle([value], tensor.name)
            except RowbandError as error:
                raise type(error)(f"{tensor.name}: {error}") from None
            values[tensor] = value
        return values

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        for place in self._images:
            source, x = self.sources[place], inputs[place]
            if x.rank not in (4, 5):
                raise GeometryError(f"{source.name}: shape {x.shape} must be NCHW")
            x.shape = x.resized({C: int(x.shape[C])})
            if source.channels not in (None, x.shape[C]):
                raise GeometryError(
                    f"{self.inputs[place].name}: the array has {x.shape[C]} channels, but this "
                    f"input takes {source.channels}"
                )
        values = self._values(inputs, builder, path)
        # On bands too are an input that is an output, a repeated output, and an unread input.
        read = {source for tensor in self.tensors for source in tensor._inputs}
        unread = [inputs[place] for place in self._images if self.sources[place] not in read]
        outputs: list[Value] = []
        for y in map(values.__getitem__, self.results):
            if y.rank in (4, 5) and (unread or y in inputs or y in outputs):
                y, unread = images.applied(Same(), y, *unread, name=y.name), []
            outputs.append(y)
        return outputs

    def _fits(self, axis: int, given: Sequence[int]) -> bool:
        extents = dict(zip(self.sources, given, strict=True))
        try:
            for tensor in self.tensors[len(given) :]:
                op = tensor._op.over(len(AXIS_NAMES))  # type: ignore[union-attr]
                extents[tensor] = op.extent(axis, [extents[source] for source in tensor._inputs])
        except GeometryError:
            return False
        return True

    def _nearest(self, axis: int, given: Sequence[int]) -> Iterator[int]:
        """The nearest extents below and above the first input's that the graph takes."""
        for direction in (-1, 1):
            end = max(given[0] + direction * (_FARTHEST_SUGGESTION + 1), 0)
            for extent in range(given[0] + direction, end, direction):
                # Other images keep their ratio to the first; single pixels stay as they are.
                others = [1 if other == 1 else other * extent // given[0] for other in given[1:]]
                if self._fits(axis, [extent, *others]):
                    yield extent
                    break

    def nearest_sizes(self, images: Sequence[Sizes]) -> str | None:
        takes = {None, len(images[0])}
        if any(isinstance(x._op, Composite) or x._spatial_axes not in takes for x in self.tensors):
            return None
        suggestions = []
        for axis, given in enumerate(zip(*images, strict=True), -len(images[0])):
            if not self._fits(axis, given) and (nearest := list(self._nearest(axis, given))):
                sizes = " or ".join(map(str, nearest))
                suggestions.append(f"{AXIS_NAMES[axis]} {sizes} (not {given[0]})")
        return f". Nearest input sizes that work: {', '.join(suggestions)}" if suggestions else ""

    def applied_to(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Its outputs, in a copy that reads other tensors."""
        copies = dict(zip(self.sources, inputs, strict=True))
        for own, given in copies.items():
            if None not in (own.channels, given.channels) and own.channels != given.channels:
                raise GeometryError(
                    f"{own.name}: takes {own.channels} channels, not {given.channels}"
                )
        for tensor in self.tensors[len(inputs) :]:
            sources = [copies[source] for source in tensor._inputs]
            copies[tensor] = Tensor(
                tensor.name, tensor._op, sources, tensor._parameters, tensor._layer
            )
        return [copies[tensor] for tensor in self.results]

    def record(self) -> dict[str, Any]:
        # A flat list, since pickling the linked tensors would recurse once for each layer.
        place = {tensor: index for index, tensor in enumerate(self.tensors)}
        return {
            "nodes": [([place[s] for s in each._inputs], *_record(each)) for each in self.tensors],
            "outputs": [place[tensor] for tensor in self.results],
            "input_names": [port.name for port in self.inputs],
            "output_names": self.output_names,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TensorGraph":
        tensors: list[Tensor] = []
        for sources, kind, *details in record["nodes"]:
            tensors.append(_REBUILDERS[kind]([tensors[i] for i in sources], *details))
        outputs = (tensors[index] for index in record["outputs"])
        return cls(
            dict(zip(record["input_names"], tensors, strict=False)),
            dict(zip(record["output_names"], outputs, strict=True)),
        )

    def __repr__(self) -> str:
        return f"{len(self.tensors) - len(self.sources)} layers"
