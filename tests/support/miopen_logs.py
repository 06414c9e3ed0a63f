"""Writes logs as MIOpen does, from formulas kept apart from the decoder's."""

import math
from dataclasses import dataclass

from rowband.miopen import LogError, scan

PREFIX = "MIOpen(HIP): "
CONV = "-n 2 -c 8 -H 9 -W 7 -k 4 -y 3 -x 3 -p 1 -q 1 -F 1"
GRU = "-n 4,3,2 -W 5 -H 6 -k 3 -m gru -F 1"
MODES = ("relu", "tanh", "lstm", "gru")


def split(log):
    """A log's problems and its errors."""
    items = list(scan(log))
    errors = [item for item in items if isinstance(item, LogError)]
    return [item for item in items if not isinstance(item, LogError)], errors


def only(log):
    (problem,), errors = split(log)
    assert not errors
    return problem


def refusal(log):
    problems, (error,) = split(log)
    assert not problems
    return str(error)


def logged(command, call="LogCmdConvolution"):
    return f"{PREFIX}Command [{call}] ./bin/MIOpenDriver {command} -t 1\n"


def tensor(lengths, old=False, strides=None):
    if old:
        return ", ".join(map(str, lengths))
    strides = strides or [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    return f"{{{tensor(lengths, True)}}}, {{{tensor(strides, True)}}}, packed, "


def block(function, arguments, old=False):
    """Tuples are tensors, and an argument that is None is left out."""
    if not old:
        arguments = {"handle": "stream: 0x5e10, device_id: 0", **arguments}
    lines = [f"miopenStatus_t {function}(miopenHandle_t, const void *, size_t){{"]
    for name, value in arguments.items():
        if value is not None:
            text = tensor(value, old) if isinstance(value, tuple) else value
            lines.append("\t" * (not old) + f"{name} = {text}")
    return "".join(f"{PREFIX * (not old)}{line}\n" for line in [*lines, "}"])


def set_tensor(lengths, code):
    values = f"{{ {' '.join(map(str, lengths))} }}"
    arguments = {"tensorDesc": "{}, {}, packed, ", "dataType": code, "dim.values": values}
    return block("miopenSetTensorDescriptor", arguments)


def conv_block(function="miopenConvolutionForward", old=False, **changes):
    """By default, the problem that CONV describes."""
    descriptor = "conv2d, miopenConvolution, miopenPaddingDefault, {1, 1}, {1, 1}, {1, 1}, "
    arguments = {"xDesc": (2, 8, 9, 7), "x": "0x7f10", "wDesc": (4, 8, 3, 3), "w": "0x7f20"}
    arguments |= {"convDesc": descriptor, "yDesc": (2, 4, 9, 7), "workSpaceSize": 4096}
    return block(function, arguments | changes, old)


@dataclass
class Net:
    mode: str = "lstm"
    inputs: int = 20
    hidden: int = 12
    layers: int = 3
    directions: int = 2
    bias: bool = True
    skip: bool = False
    batches: tuple = (5, 5, 4, 2)
    element_bytes: int = 4

    @property
    def gates(self):
        return {"lstm": 4, "gru": 3}.get(self.mode, 1)

    @property
    def scale(self):
        return {"lstm": 6, "gru": 4}.get(self.mode, 1)

    @property
    def weights(self):
        """Counted matrix by matrix."""
        widths = [self.inputs * (not self.skip)]
        widths += [self.directions * self.hidden] * (self.layers - 1)
        rows = self.directions * self.gates * self.hidden
        return sum(rows * (width + self.hidden + 2 * self.bias) for width in widths)

    @property
    def unit(self):
        return self.layers * sum(self.batches) * self.hidden * self.directions * self.element_bytes

    @property
    def workspace(self):
        return self.scale * self.unit

    @property
    def reserve(self):
        return 7 * self.unit if self.mode == "lstm" else 2 * self.workspace

    @property
    def state(self):
        return self.layers * self.directions, self.batches[0], self.hidden

    def descriptor(self, old=False):
        fields = [self.hidden, self.layers, self.gates, self.scale, MODES.index(self.mode)]
        fields += [self.directions - 1, 0, int(self.skip), int(self.bias), *["0x55d0"] * (not old)]
        return "".join(f"{field}, " for field in fields)

    def block(self, call="ForwardTraining", old=False, **changes):
        columns = self.directions * self.gates * self.hidden
        arguments = {"rnnDesc": self.descriptor(old), "sequenceLen": len(self.batches)}
        arguments |= {"xDesc": "0x61a0", "hxDesc": self.state, "hx": "nullptr"}
        matrix = self.weights // columns, columns
        if call == "BackwardWeights":
            reserve = 2 * self.workspace if old else self.reserve
            arguments |= {"dwDesc": matrix, "workSpaceNumBytes": self.workspace}
            arguments |= {"reserveSpaceNumBytes": reserve}
        else:
            final = "dhyDesc" if call == "BackwardData" else "hyDesc"
            arguments |= {"cxDesc": self.state, "wDesc": matrix, final: self.state, "w": "0x62b0"}
        return block(f"miopenRNN{call}", arguments | changes, old)

    def command(self, passes=0):
        return (
            f"rnn{'fp16' * (self.element_bytes == 2)} -n {','.join(map(str, self.batches))} "
            f"-W {self.inputs} -H {self.hidden} -l {self.layers} -b {int(self.bias)} "
            f"-m {self.mode} -p {int(self.skip)} -r {self.directions - 1} "
            f"-k {len(self.batches)} -F {passes}"
        )
