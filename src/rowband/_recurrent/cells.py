"""The three recurrent layers, which differ in their cell and its options."""

from collections.abc import Mapping
from typing import Any

from rowband._calls.arguments import one_of
from rowband._recurrent.layer import Recurrent


class RNN(Recurrent):
    """h' = f(W x + U h + b), where f is "tanh", "relu" or "identity".

    `prefix` picks this layer's keys from a larger state dict. `reverse` runs from the last step to
    the first. `skip_input` adds x itself to every gate of the first layer, which then has no
    weight_ih. `clip` bounds the sum that enters each gate.
    """

    _cell = "tanh"

    def __init__(
        self,
        weights: Mapping[str, Any],
        batch_first: bool = False,
        *,
        nonlinearity: str = "tanh",
        prefix: str | None = None,
        reverse: bool = False,
        skip_input: bool = False,
        clip: float | None = None,
    ) -> None:
        cell = one_of(nonlinearity, "RNN: nonlinearity", ("tanh", "relu", "identity"))
        self._define(
            weights, batch_first, cell, prefix, clip, reverse=reverse, skip_input=skip_input
        )


class LSTM(Recurrent):
    """Gates i, f, g, o, and a state (h, c). The options are as for `RNN`.

    A weight_hr in each layer projects h. A weight_peephole of (3 * hidden,), in the order i, f, o,
    lets those gates see c.
    """

    _cell = "lstm"

    def __init__(
        self,
        weights: Mapping[str, Any],
        batch_first: bool = False,
        *,
        prefix: str | None = None,
        reverse: bool = False,
        skip_input: bool = False,
        clip: float | None = None,
    ) -> None:
        self._define(
            weights, batch_first, "lstm", prefix, clip, reverse=reverse, skip_input=skip_input
        )


class GRU(Recurrent):
    """Gates r, z, n. The options are as for `RNN`.

    The reset gate scales the recurrent product, as in torch. With `reset_after=False` it scales
    the state before that product, which is ONNX's default.
    """

    _cell = "gru"

    def __init__(
        self,
        weights: Mapping[str, Any],
        batch_first: bool = False,
        *,
        reset_after: bool = True,
        prefix: str | None = None,
        reverse: bool = False,
        skip_input: bool = False,
        clip: float | None = None,
    ) -> None:
        switches = {"reverse": reverse, "skip_input": skip_input, "reset_after": reset_after}
        self._define(weights, batch_first, "gru", prefix, clip, **switches)
