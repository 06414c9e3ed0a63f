"""Race rowband's recurrent layers against its peers, and print Markdown tables.

A case of one step is a stream's, so every engine is given a state and returns the next. Longer
cases start from zeros.
"""

from typing import Any, NamedTuple

import numpy as np
from contest import Part, Runner, Target, parse_options, race_group
from engines import onnx_bytes, onnxruntime_session, openvino_request
from measuring import fma_peak_gflops

# ONNX's gates, as positions among torch's.
GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


class Case(NamedTuple):
    cell: str
    inputs: int
    hidden: int
    steps: int
    batch: int
    layers: int = 1
    bidirectional: bool = False

    @property
    def suffixes(self) -> list[str]:
        return ["", "_reverse"][: 1 + self.bidirectional]

    def weights(self) -> dict[str, Any]:
        random, rows, shapes = np.random.default_rng(0), len(GATES[self.cell]) * self.hidden, {}
        for layer in range(self.layers):
            inputs = len(self.suffixes) * self.hidden if layer else self.inputs
            for end in (f"_l{layer}{suffix}" for suffix in self.suffixes):
                shapes |= {
                    f"weight_ih{end}": (rows, inputs),
                    f"weight_hh{end}": (rows, self.hidden),
                }
                shapes |= {f"bias_ih{end}": rows, f"bias_hh{end}": rows}
        bound = self.hidden**-0.5
        return {
            key: np.float32(random.uniform(-bound, bound, size)) for key, size in shapes.items()
        }

    def input(self) -> Any:
        return np.random.default_rng(0).standard_normal((self.steps, self.batch, self.inputs), "f")

    def state(self) -> dict[str, Any]:
        shape, random = (self.layers, self.batch, self.hidden), np.random.default_rng(1)
        names = "" if self.steps > 1 else "hc" if self.cell == "LSTM" else "h"
        return {name: random.standard_normal(shape, "f") for name in names}

    def flops(self) -> int:
        """Of the forward pass's matrix products."""
        matrices = (weight.size for weight in self.weights().values() if weight.ndim == 2)
        return 2 * self.steps * self.batch * sum(matrices)


RECURRENT = {
    "lstm 128 stream": Case("LSTM", 128, 128, 200, 1),
    "lstm one step": Case("LSTM", 128, 128, 1, 1),
    "gru 256 stream": Case("GRU", 80, 256, 100, 1, layers=2),
    "bilstm ocr": Case("LSTM", 512, 256, 64, 8, layers=2, bidirectional=True),
    "lstm 512 x3": Case("LSTM", 1024, 512, 10, 4, layers=3),
    "lstm batch 64": Case("LSTM", 256, 256, 50, 64),
    "tanh 256": Case("RNN", 64, 256, 100, 16),
}
# Other shapes of the same kinds, which show whether the tuning generalises.
OTHER = {
    "lstm 64 stream": Case("LSTM", 40, 64, 300, 1, layers=2),
    "lstm 384 stream": Case("LSTM", 200, 384, 80, 1),
    "gru one step": Case("GRU", 96, 200, 1, 2),
    "bigru 100": Case("GRU", 60, 100, 120, 3, layers=2, bidirectional=True),
    "bilstm 96 line": Case("LSTM", 288, 96, 80, 1, layers=2, bidirectional=True),
    "lstm 800": Case("LSTM", 320, 800, 20, 6),
    "gru batch 150": Case("GRU", 128, 192, 24, 150),
    "tanh 500": Case("RNN", 300, 500, 40, 5, layers=2),
}


def _as_given(parts: list[Any]) -> Any:
    return None if not parts else parts[0] if len(parts) == 1 else tuple(parts)


def _rowband_layer(case: Case) -> Any:
    import rowband as rb

    return getattr(rb, case.cell).from_state_dict(case.weights())


def rowband(case: Case, threads: int, precision: str = "float32") -> Runner:
    layer, state = _rowband_layer(case), _as_given(list(case.state().values()))
    return lambda x: layer(x, state, None, threads, precision=precision)[0]


def rowband_training(case: Case, threads: int) -> Runner:
    layer, state = _rowband_layer(case), _as_given(list(case.state().values()))

    def run(x: Any) -> Any:
        y, _, reserve = layer.forward_training(x, state, None, threads)
        return layer.backward(reserve, y, None, threads)[0]

    return run


def _torch_module(case: Case, threads: int) -> tuple[Any, Any, Any]:
    import torch

    torch.set_num_threads(threads)
    sizes = case.inputs, case.hidden, case.layers
    module = getattr(torch.nn, case.cell)(*sizes, bidirectional=case.bidirectional)
    module.load_state_dict({key: torch.from_numpy(w) for key, w in case.weights().items()})
    return torch, module, _as_given(list(map(torch.from_numpy, case.state().values())))


def torch_inference(case: Case, threads: int) -> Runner:
    torch, module, state = _torch_module(case, threads)
    torch.set_grad_enabled(False)
    module.eval()
    return lambda x: module(torch.from_numpy(x), state)[0].numpy()


def torch_training(case: Case, threads: int) -> Runner:
    torch, module, state = _torch_module(case, threads)

    def run(x: Any) -> Any:
        given = torch.from_numpy(x).requires_grad_()
        y = module(given, state)[0]
        return torch.autograd.grad(y, [given, *module.parameters()], y.detach())[0].numpy()

    return run


def _onnx(case: Case) -> bytes:
    """The graph that torch's exporter writes, with every size fixed."""
    from onnx import helper

    weights, state, nodes = case.weights(), case.state(), []
    constants = {"axis": np.array([1]), "joined": np.array([case.steps, case.batch, -1])}
    attributes = {"direction": "bidirectional" if case.bidirectional else "forward"}
    attributes |= {"hidden_size": case.hidden} | (
        {"linear_before_reset": 1} if case.cell == "GRU" else {}
    )

    def stacked(name: str) -> Any:
        both = np.stack([weights[name + suffix] for suffix in case.suffixes])
        gates = both.reshape(len(both), len(GATES[case.cell]), -1)
        return gates[:, GATES[case.cell]].reshape(both.shape)

    for n in range(case.layers):
        biases = np.hstack([stacked(f"bias_ih_l{n}"), stacked(f"bias_hh_l{n}")])
        own = {
            f"w{n}": stacked(f"weight_ih_l{n}"),
            f"r{n}": stacked(f"weight_hh_l{n}"),
            f"b{n}": biases,
        }
        constants |= own
        inputs = [f"x{n}", *own, *["", *state] * bool(state)]
        outputs = [f"y{n}", *(f"next {name}" for name in state)]
        nodes.append(helper.make_node(case.cell, inputs, outputs, **attributes))
        if case.bidirectional:
            nodes.append(helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [f"t{n}", "joined"], [f"x{n + 1}"]))
        else:
            nodes.append(helper.make_node("Squeeze", [f"y{n}", "axis"], [f"x{n + 1}"]))
    del constants["axis" if case.bidirectional else "joined"]
    shapes = {name: array.shape for name, array in {"x0": case.input(), **state}.items()}
    results = dict.fromkeys([f"x{case.layers}", *outputs[1:]], (None,) * 3)
    return onnx_bytes(nodes, shapes, results, constants)


def onnxruntime(case: Case, threads: int) -> Runner:
    session, state = onnxruntime_session(_onnx(case), threads), case.state()
    return lambda x: session.run(None, {"x0": x, **state})[0]


def openvino(case: Case, threads: int) -> Runner:
    request, state = openvino_request(_onnx(case), threads), case.state().values()
    return lambda x: request.infer([x, *state], share_inputs=True, share_outputs=True)[0]


def main() -> None:
    options = parse_options(__doc__, ["recurrent", "other recurrent", "training", "other training"])
    inference = {
        "rowband": rowband,
        "onnxruntime": onnxruntime,
        "openvino": openvino,
        "torch": torch_inference,
    }
    training = {"rowband": rowband_training, "torch": torch_training}
    for group in options.groups:
        cases = OTHER if group.startswith("other") else RECURRENT
        if group.endswith("training"):
            race_group(group, cases, training, Target(1.0, 1.0), options)
        else:
            longer = [name for name, case in cases.items() if case.steps > 1]
            parts, peak = [Part("Sequences", longer, Target(1.4, 1.05))], fma_peak_gflops()
            race_group(group, cases, inference, Target(1.3, 0.95), options, peak, parts=parts)


if __name__ == "__main__":
    main()
