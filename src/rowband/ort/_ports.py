"""A session's inputs and outputs as ONNX Runtime describes them."""

import math
from collections.abc import Callable
from typing import Any

from rowband._graph.bodies import Port
from rowband._importers.onnx.file import onnx_package
from rowband._importers.onnx.nodes import ELEMENTS
from rowband.machine.caching import CachedProperty

_MOST_SHAPE_VALUES = 64  # a larger constant is taken for a weight, of which only the shape matters


class NodeArg:
    """Most programs want only the name, so the rest is worked out when it is asked for."""

    def __init__(self, name: str, describe: Callable[[], Port]) -> None:
        self.name, self._describe = name, describe

    @property
    def type(self) -> str:
        return self._describe().type

    @property
    def shape(self) -> list[int | str | None]:
        return self._describe().shape

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def _without_weights(model: Any) -> bytes:
    constants = (node for node in model.graph.node if node.op_type == "Constant")
    for tensor in (*model.graph.initializer, *(a.t for node in constants for a in node.attribute)):
        if math.prod(tensor.dims) > _MOST_SHAPE_VALUES:
            for field in "raw_data", "float_data", "double_data", "int32_data", "int64_data":
                tensor.ClearField(field)
    return bytes(model.SerializeToString())


class Inference:
    """What ONNX's own inference adds to the outputs' declarations. It spoils `model`."""

    def __init__(self, model: Any) -> None:
        self._outline = _without_weights(model)
        ports = *model.graph.input, *model.graph.output
        self._names = {dim.dim_param for port in ports for dim in port.type.tensor_type.shape.dim}

    @CachedProperty
    def _types(self) -> dict[str, Any]:
        onnx = onnx_package()
        try:
            graph = onnx.shape_inference.infer_shapes(self._outline).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}  # it is stricter than runtimes are
        return {port.name: port.type.tensor_type for port in (*graph.output, *graph.value_info)}

    def _size(self, dim: Any) -> int | str | None:
        """The names that inference makes up are left out."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return dim.dim_param if dim.dim_param and dim.dim_param in self._names else None

    def completed(self, port: Port) -> Port:
        found = self._types.get(port.name)
        if found is None or found.elem_type not in ELEMENTS:
            return port
        kind = f"tensor({ELEMENTS[found.elem_type][0]})"
        return Port(port.name, list(map(self._size, found.shape.dim)), kind)
