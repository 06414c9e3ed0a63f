"""Models: graphs of layers, and those read from files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rowband._calls.pickles import check_pickle_version, pickled
from rowband._calls.requests import Options
from rowband._graph.bodies import Body, Port, as_declared
from rowband._graph.passes.folding import Builder
from rowband._graph.passes.pipelines import distinct
from rowband._graph.values import Value
from rowband._layers.graphs import TensorGraph
from rowband._layers.operator import Operator
from rowband._layers.tensors import Composite, Input, Tensor, as_tensors
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.documents import FilePath
from rowband.machine.errors import GeometryError


class Model(Operator):
    """The graph from some `Input`s to some tensors. Each side is one, a list, or a dict by name."""

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
        outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    ) -> None:
        sources, input_names = self._side(inputs, "Model: inputs")
        results, output_names = self._side(outputs, "Model: outputs")
        if not all(isinstance(tensor, Input) for tensor in sources):
            raise TypeError("Model: inputs must be made by Input()")
        if len(set(sources)) < len(sources):
            raise GeometryError("Model: the same Input is given twice")
        self._body: Body = TensorGraph(
            dict(zip(input_names or distinct(x.name for x in sources), sources, strict=True)),
            dict(zip(output_names or distinct(["output"] * len(results)), results, strict=True)),
        )

    @staticmethod
    def _side(given: Any, what: str) -> tuple[list[Tensor], list[str] | None]:
        if not isinstance(given, Mapping):
            return as_tensors(given, what), None
        if not all(isinstance(name, str) for name in given):
            raise TypeError(f"{what} must be named by text, not {list(given)}")
        return as_tensors(list(given.values()), what), list(given)

    @property
    def _input_names(self) -> Sequence[str]:
        return self._session.input_names

    def _new_session(self) -> Session:
        return Session(Compiler(self._body))

    def _new_fitted(self, mode: str) -> Operator:
        return Fitted(self, mode)

    def _build(self, inputs: Sequence[Value], builder: Builder, path: str) -> list[Value]:
        inputs = list(map(as_declared, inputs, self._body.inputs))
        builder.settle(inputs, "input")
        return self._body.build(inputs, builder, path)

    def _outputs_for(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        body = self._body
        if isinstance(body, TensorGraph):
            return body.applied_to(inputs)
        ops = (Composite(self._build, place=i, ports=body.inputs) for i in range(len(body.outputs)))
        return [Tensor("model", op, inputs, layer=self) for op in ops]

    def get_inputs(self) -> list[Port]:
        return [port._replace(shape=list(port.shape)) for port in self._body.inputs]

    def get_outputs(self) -> list[Port]:
        return [port._replace(shape=list(port.shape)) for port in self._body.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        scratch: FilePath | None = None,
        pad_to_fit: str | None = None,
        precision: str | None = None,
    ) -> list[Any]:
        """As onnxruntime's `run`: a list of the named outputs, or of all of them for None."""
        names = self._body.output_names
        if isinstance(output_names, str) or not set(output_names or ()) <= set(names):
            raise GeometryError(f"output_names={output_names!r} must be a list from {names}")
        model = self if pad_to_fit is None else self._fitted(pad_to_fit)
        options = Options(threads, memory_limit, scratch=scratch, precision=precision)
        results = model._session.call(input_feed, options, model._lazy)
        return [results[names.index(name)] for name in output_names or names]

    def __getstate__(self) -> dict[str, Any]:
        return pickled(**self._body.record())

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        if "source" not in state:
            self._body = TensorGraph.from_record(state)
            return
        from rowband._importers.onnx.protos import body_from_record

        self._body = body = body_from_record(state["source"])
        if "module" in state:
            from rowband._importers.torch.per_size import PerSizeBody

            self._body = PerSizeBody.from_record(body, state)

    def __repr__(self) -> str:
        inputs, outputs = self._input_names, self._body.output_names
        return f"<{type(self).__name__} {inputs} -> {outputs}, {self._body!r}>"


def load(source: FilePath | bytes) -> Model:
    """Read an ONNX model from a path or from bytes. It takes any input size that its graph allows.

    Whatever is unsupported is listed in one UnsupportedError. A damaged file is a FormatError.
    """
    from rowband._importers.onnx.protos import read_onnx

    return model_of(read_onnx(source))


def model_of(body: Body) -> Model:
    model = Model.__new__(Model)
    model._body = body
    return model


def from_torch(module: Any, example_input: Any) -> Model:
    """A torch module as it is in eval mode, with each axis left open that takes other sizes.

    The example is a tensor or an array, or a tuple of them. The model is checked against the
    module at that size and at others. If no export holds for them all, it warns, keeps a copy of
    the module, and exports that for each size that it meets.
    """
    from rowband._importers.torch.modules import exported
    from rowband._importers.torch.per_size import body_of

    return model_of(body_of(exported(module, example_input)))


class Pipeline(Model):
    """A model that is a plain chain of layers, or of other models."""

    def __init__(self, layers: Iterable[Operator]) -> None:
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

    def __iter__(self) -> Iterator[Operator]:
        return iter(self.layers)

    def __getstate__(self) -> dict[str, Any]:
        return pickled(layers=self.layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        Pipeline.__init__(self, state["layers"])


class Fitted(Model):
    """A layer or model that pads its input to fit. It is pickled only on its way to a worker."""

    def __init__(self, operator: Any, mode: str, full_size: bool = False) -> None:
        from rowband._layers.fitting import FittedBody

        self._arguments: Sequence[Any] = operator, mode, full_size
        model = operator if isinstance(operator, Model) else Pipeline([operator])
        self._body = body = FittedBody(model._body, mode, full_size)
        self.fit = body.fit

    def _fitted(self, mode: Any) -> Operator:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return pickled(arguments=self._arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        Fitted.__init__(self, *state["arguments"])
