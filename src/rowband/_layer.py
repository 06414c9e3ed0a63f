"""The base of layers: one operator with its parameters."""

from collections.abc import Sequence
from typing import Any

from rowband._network import Network
from rowband._operator import Operator, check_pickle_version, pickled
from rowband._tensors import Input, Tensor
from rowband._tracing import trace
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner import ops


class Layer(Operator):
    """Called on an array it computes; called on a graph's tensor it extends the graph."""

    _kind = "layer"

    def _label(self, name: str | None) -> str:
        """What errors call the layer."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be text, not {name!r}")
        return name or self._kind

    def _define(
        self, op: ops.Op, parameters: Parameters, name: str | None, **arguments: Any
    ) -> None:
        """`arguments` and `name` must build the same layer again: they are what is pickled."""
        self.name = self._label(name)
        self._op, self._parameters = op, parameters
        self._arguments = {**arguments, "name": name}

    def _build(self) -> Network:
        source = Input()
        return trace([source], [self._apply([source])], ["input"], ["output"])

    def _apply(self, inputs: Sequence[Tensor]) -> Any:
        if len(inputs) != 1:
            raise GeometryError(f"{self.name} takes one input, not {len(inputs)}")
        return Tensor(self.name, self._op, inputs, self._parameters, self)

    def __getstate__(self) -> dict[str, Any]:
        return pickled(arguments=self._arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        type(self).__init__(self, **state["arguments"])

    def __repr__(self) -> str:
        shown = (
            f"{key}=<{'x'.join(map(str, value.shape))}>"
            if hasattr(value, "shape")
            else f"{key}={value!r}"
            for key, value in self._arguments.items()
            if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"
