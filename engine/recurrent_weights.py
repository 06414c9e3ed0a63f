"""A recurrent network's weights, and their reordering for each pass."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband.engine.kernel_set import kernels, recurrence_kernels
from rowband.engine.weights import Floats
from rowband.machine.caching import CachedProperty
from rowband.machine.limits import this_machine
from rowband.planner.geometry import round_up
from rowband.planner.recurrent.geometry import Recurrence
from rowband.planner.recurrent.memory import rounds

recurrence = recurrence_kernels()


class _Prepared(NamedTuple):
    """`Weights` in recurrent/layout.pxd."""

    inputs: Any
    recurrent: Any
    second: Any
    input_bias: Floats | None = None
    recurrent_bias: Floats | None = None
    second_bias: Floats | None = None
    peepholes: Floats | None = None


def _by_unit(values: Floats, units: int) -> Floats:
    """From rows ordered [gate][unit] to [unit vector][gate][lane], with zeros in unused lanes."""
    rest, lanes = values.shape[1:], kernels.lanes
    gates = values.reshape(-1, units, *rest)
    if unused := round_up(units, lanes) - units:
        gates = np.concatenate([gates, np.zeros((len(gates), unused, *rest), np.float32)], 1)
    return gates.reshape(len(gates), -1, lanes, *rest).swapaxes(0, 1).reshape(-1, *rest)


def _forward(net: Recurrence, raw: Mapping[str, Floats], fast: bool, is_first: bool) -> _Prepared:
    """The first layer's inputs are never rounded, since they may lie far from 0."""
    units, isa = net.hidden_size, this_machine().vectors

    def packed(rows: Floats, may_round: bool = True) -> Any:
        if fast and may_round and rounds(rows.shape[1], len(rows), isa):
            return recurrence.Matrix(np.ascontiguousarray(rows).T, True)
        return recurrence.Matrix(rows.T)

    def matrix(values: Floats, may_round: bool = True) -> Any:
        return packed(_by_unit(values, units), may_round)

    zeros = np.zeros(net.gates * units, np.float32)
    recurrent, bias = raw["weight_hh"], raw.get("bias_hh", zeros)
    second = second_bias = None
    if net.proj_size:
        second = packed(raw["weight_hr"])
    elif not net.reset_after:
        second, second_bias = matrix(recurrent[-units:]), _by_unit(bias[-units:], units)
        recurrent, bias = recurrent[:-units], bias[:-units]
    return _Prepared(
        matrix(raw["weight_ih"], not is_first) if "weight_ih" in raw else None,
        matrix(recurrent),
        second,
        _by_unit(raw.get("bias_ih", zeros), units),
        _by_unit(bias, units),
        second_bias,
        _by_unit(raw["weight_peephole"], units) if net.peepholes else None,
    )


def _backward(net: Recurrence, raw: Mapping[str, Floats]) -> _Prepared:
    inputs, recurrent = (
        recurrence.Matrix(_by_unit(raw[name], net.hidden_size)) if name in raw else None
        for name in ("weight_ih", "weight_hh")
    )
    second = recurrence.Matrix(raw["weight_hr"]) if net.proj_size else None
    return _Prepared(inputs, recurrent, second)


class RecurrentWeights:
    """Immutable. `raw` has the arrays of each direction of each layer, under torch's names."""

    def __init__(self, net: Recurrence, raw: Sequence[Mapping[str, Floats]]) -> None:
        self.net, self.raw = net, raw

    def _stack(self, fast: bool) -> Any:
        net, ways = self.net, enumerate(self.raw)
        return recurrence.Stack([_forward(net, raw, fast, i < net.directions) for i, raw in ways])

    @CachedProperty
    def forward(self) -> Any:
        return self._stack(False)

    @CachedProperty
    def rounded(self) -> Any:
        return self._stack(True)

    @CachedProperty
    def backward(self) -> Any:
        return recurrence.Stack([_backward(self.net, each) for each in self.raw])
