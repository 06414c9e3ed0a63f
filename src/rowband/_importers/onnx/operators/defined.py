"""The operators that the standard defines as functions of others.

Many of their bodies depend on the inputs' types and shapes, so each is made when it is first met.
"""

from typing import Any

from rowband._importers.onnx.file import onnx_package
from rowband.machine.errors import GeometryError

DEFINED = frozenset(
    {
        "Attention", "BlackmanWindow", "CausalConvWithState",
        "CenterCropPad", "GeGLU", "GroupedMatMul", "HammingWindow", "HannWindow",
        "LinearAttention", "LogCumSumExp", "MeanVarianceNormalization",
        "NegativeLogLikelihoodLoss", "RMSNormalization", "RotaryEmbedding", "Shrink",
        "SoftmaxCrossEntropyLoss", "SwiGLU",
    }
)  # fmt: skip


def _function(node: Any, opset: int, types: list[bytes]) -> Any:
    onnx = onnx_package()
    schema = onnx.defs.get_schema(node.op_type, opset)
    for key, described in schema.attributes.items():
        if described.default_value.type and all(each.name != key for each in node.attribute):
            node.attribute.append(described.default_value)
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if dependent:
        make = schema.get_context_dependent_function_with_opset_version
        data = make(version, node.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise GeometryError("the standard does not define it for these inputs and attributes")
    function.name, function.domain = node.op_type, ""
    return function


def model_calling(data: bytes, opset: int, forms: tuple[Any, ...]) -> Any:
    """Of one node and its function. `forms` have the type and the shape of each input."""
    onnx, types = onnx_package(), []
    helper, node = onnx.helper, onnx.NodeProto.FromString(data)
    for form in forms:
        element = form and helper.np_dtype_to_tensor_dtype(form[0])
        types.append(form and helper.make_tensor_type_proto(element, form[1]).SerializeToString())
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in side if name]
        for side in (node.input, node.output)
    )
    functions, opsets = [_function(node, opset, types)], [helper.make_opsetid("", opset)]
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, functions=functions)
