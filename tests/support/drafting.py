"""ONNX models written node by node, with each tensor's value in float64."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import rowband as rb


def widened(array):
    return array.astype(float) if array.dtype.kind == "f" else array


class Draft:
    """A tensor is its name. Whatever else is given as an input becomes a constant."""

    def __init__(self, opset=20):
        self.opset, self.nodes, self.constants = opset, [], []
        self.feed, self.values = {}, {"": None}

    def _named(self, value):
        name = f"t{len(self.values)}"
        self.values[name] = value
        return name

    def input(self, array):
        name = self._named(widened(array))
        self.feed[name] = array
        return name

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == float else array
        name = self._named(widened(array))
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def known(self, op, inputs, results, **attributes):
        """A node whose results the caller has worked out."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = [self._named(result) for result in results]
        self.nodes.append(helper.make_node(op, names, outputs, f"{op}_{outputs[0]}", **attributes))
        return outputs

    def __call__(self, op, *inputs, outputs=1, **attributes):
        """A node whose results come from ONNX's reference evaluator."""
        names = self.known(op, inputs, [None] * outputs, **attributes)
        node = self.nodes[-1]
        graph = helper.make_graph(
            [node], "one", [], map(helper.make_empty_tensor_value_info, names)
        )
        feed = {name: self.values[name] for name in node.input if name}
        results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feed)
        self.values |= dict(
            zip(names, (widened(np.asarray(each)) for each in results), strict=True)
        )
        return names[0] if outputs == 1 else names

    def shape(self, name):
        return self.values[name].shape

    def proto(self, *outputs, free=False):
        """With `free`, the inputs' sizes are not declared."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if free else x.shape
            )
            for name, x in self.feed.items()
        ]
        ports = map(helper.make_empty_tensor_value_info, outputs)
        graph = helper.make_graph(self.nodes, "draft", inputs, ports, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def load(self, *outputs, free=False):
        return rb.load(self.proto(*outputs, free=free).SerializeToString())

    def check(self, *outputs, tolerance=5e-5):
        """Returns the model, once it has given the expected values."""
        model = self.load(*outputs)
        for name, actual in zip(outputs, model.run(None, self.feed), strict=True):
            expected = self.values[name]
            assert actual.shape == expected.shape
            scale = np.abs(expected).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
        return model


def algorithms(model, shapes):
    """What each layer of the plan does, without the moves between arrays and layouts."""
    stages = model.plan(shapes).to_dict()["stages"]
    layers = (layer for stage in stages for layer in stage["layers"])
    return [
        " + ".join([layer["algorithm"], *layer["fused"]])
        for layer in layers
        if layer["kind"] in ("layer", "whole")
    ]


class Sliced:
    """An array-like that notes the most elements that one slice has moved."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.most = array, array.shape, array.dtype, 0

    def __getitem__(self, key):
        self.most = max(self.most, self.array[key].size)
        return self.array[key].copy()

    def __setitem__(self, key, values):
        self.most = max(self.most, np.size(values))
        self.array[key] = values
