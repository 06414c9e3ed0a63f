"""Models: graphs of layers that run as one band pipeline."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rowband._layer import Layer
from rowband._network import Network, Options
from rowband._operator import Operator, check_pickle_version, pickled
from rowband._tensors import Input, Tensor, affine, as_tensors, concat, crop_like
from rowband._tracing import distinct, in_order, trace
from rowband.machine.errors import GeometryError
from rowband.planner import ops


class Port(NamedTuple):
    """An input or output, described as onnxruntime does. Free sizes are names or None."""

    name: str
    shape: list[int | str | None]
    type: str = "tensor(float)"


def _record(tensor: Tensor) -> tuple[Any, ...]:
    """How to make a tensor again from its inputs, in terms that outlast the planner's classes."""
    match tensor._op:
        case _ if tensor._layer is not None:
            return "layer", tensor._layer
        case ops.Source(channels):
            return "input", channels, tensor.name
        case ops.Affine():
            return "affine", tensor.name, tensor._parameters.weight, tensor._parameters.bias
        case ops.Arithmetic(mode):
            return "arithmetic", mode
    return ("concat",) if isinstance(tensor._op, ops.Concat) else ("crop_like",)


_REBUILDERS: dict[str, Callable[..., Tensor]] = {
    "layer": lambda inputs, layer: layer(inputs[0]),
    "input": lambda _, channels, name: Input(channels, name),
    "affine": lambda inputs, name, scale, shift: affine(name, inputs[0], scale, shift),
    "arithmetic": lambda inputs, mode: inputs[0]._combine(mode, inputs[1]),
    "concat": concat,
    "crop_like": lambda inputs: crop_like(*inputs),
}


class Model(Operator):
    """The graph from some `Input`s to some tensors. Each side is one, a list, or a dict by name."""

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
        outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    ) -> None:
        self._inputs, input_names = self._side(inputs, "Model: inputs")
        self._outputs, output_names = self._side(outputs, "Model: outputs")
        if not all(isinstance(tensor, Input) for tensor in self._inputs):
            raise TypeError("Model: inputs must be made by Input()")
        if len(set(self._inputs)) < len(self._inputs):
            raise GeometryError("Model: the same Input is given twice")
        self._names = (
            input_names or distinct(tensor.name for tensor in self._inputs),
            output_names or distinct(["output"] * len(self._outputs)),
        )
        self._tensors = in_order(self._inputs, self._outputs)

    @staticmethod
    def _side(given: Any, what: str) -> tuple[list[Tensor], list[str] | None]:
        if not isinstance(given, Mapping):
            return as_tensors(given, what), None
        if not all(isinstance(name, str) for name in given):
            raise TypeError(f"{what} must be named by text, not {list(given)}")
        return as_tensors(list(given.values()), what), list(given)

    @property
    def _input_names(self) -> Sequence[str]:
        return self._names[0]

    def _build(self) -> Network:
        return trace(self._inputs, self._outputs, *self._names)

    def _apply(self, inputs: Sequence[Tensor]) -> Any:
        if len(inputs) != len(self._inputs):
            raise GeometryError(f"the model takes {len(self._inputs)} inputs, not {len(inputs)}")
        copies = dict(zip(self._inputs, inputs, strict=True))
        for own, given in copies.items():
            if None not in (own.channels, given.channels) and own.channels != given.channels:
                raise GeometryError(
                    f"{own.name}: takes {own.channels} channels, not {given.channels}"
                )
        for tensor in self._tensors[len(inputs) :]:
            sources = [copies[source] for source in tensor._inputs]
            copies[tensor] = Tensor(
                tensor.name, tensor._op, sources, tensor._parameters, tensor._layer
            )
        outputs = tuple(copies[tensor] for tensor in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def get_inputs(self) -> list[Port]:
        return [
            Port(name, ["batch", self._channels_taken(tensor), "height", "width"])
            for name, tensor in zip(self._names[0], self._inputs, strict=True)
        ]

    def _channels_taken(self, source: Tensor) -> int | None:
        readers = (tensor._op for tensor in self._tensors if source in tensor._inputs)
        filters = (op.in_channels for op in readers if isinstance(op, ops.Filter))
        return source.channels or next(filters, None)

    def get_outputs(self) -> list[Port]:
        return [
            Port(name, ["batch", tensor.channels, None, None])
            for name, tensor in zip(self._names[1], self._outputs, strict=True)
        ]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
    ) -> list[Any]:
        """As onnxruntime's `run`: a list of the named outputs, or of all of them for None."""
        names = self._names[1]
        if isinstance(output_names, str) or not set(output_names or ()) <= set(names):
            raise GeometryError(f"output_names={output_names!r} must be a list from {names}")
        results = self._results(input_feed, Options(threads, memory_limit))
        return [results[names.index(name)] for name in output_names or names]

    def __getstate__(self) -> dict[str, Any]:
        # A flat list, since pickling the linked tensors would recurse once for each layer.
        place = {tensor: index for index, tensor in enumerate(self._tensors)}
        return pickled(
            nodes=[
                ([place[s] for s in tensor._inputs], *_record(tensor)) for tensor in self._tensors
            ],
            outputs=[place[tensor] for tensor in self._outputs],
            input_names=self._names[0],
            output_names=self._names[1],
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        tensors: list[Tensor] = []
        for sources, kind, *details in state["nodes"]:
            tensors.append(_REBUILDERS[kind]([tensors[i] for i in sources], *details))
        outputs = (tensors[index] for index in state["outputs"])
        Model.__init__(
            self,
            dict(zip(state["input_names"], tensors, strict=False)),
            dict(zip(state["output_names"], outputs, strict=True)),
        )

    def __repr__(self) -> str:
        layers = len(self._tensors) - len(self._inputs)
        return f"<{type(self).__name__} {self._names[0]} -> {self._names[1]}, {layers} layers>"


class Pipeline(Model):
    """A model that is a plain chain of layers, or of other models."""

    def __init__(self, layers: Iterable[Layer | Model]) -> None:
        self.layers = tuple(layers)
        if not self.layers:
            raise GeometryError("Pipeline: layers must not be empty")
        source = Input()
        tensor: Any = source
        for position, layer in enumerate(self.layers):
            if not isinstance(layer, Operator):
                raise TypeError(
                    f"Pipeline: layers[{position}] is {layer!r}, not a layer or a model; "
                    "wrap an activation in Activation()"
                )
            try:
                tensor = layer(tensor)
            except GeometryError as error:
                raise GeometryError(f"Pipeline: layers[{position}], {error}") from None
        super().__init__(source, tensor)

    def __iter__(self) -> Iterator[Layer | Model]:
        return iter(self.layers)

    def __getstate__(self) -> dict[str, Any]:
        return pickled(layers=self.layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        Pipeline.__init__(self, state["layers"])
