"""The layers around the models, which make one network with them.

Each function keeps what it made, so that the files of a folder share their traces.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import rowband as rb
from rowband._graph.bodies import Port
from rowband._graph.image_ports import axes_of, channels_first, channels_of, sides_of
from rowband._graph.ops.elementwise import activate, cast
from rowband._graph.ops.masking import at_size_of
from rowband._graph.ops.movement import Span, reshape, sliced, transpose
from rowband._graph.values import Value
from rowband._io.arrays import Array, arranged_shape
from rowband._layers.chains import Chain, Link, whole

_KEPT = 8


def extra_input(name: str, role: str) -> str:
    """The name of the "mask", "offset" or "spread" that goes with an input."""
    return f"{name} ({role})"


def scores_output(name: str) -> str:
    return f"{name} (scores)"


def _arranged(have: str, want: str, x: Value) -> Value:
    """An axis that only one side names has size 1."""
    if have == want:
        return x
    if set(have) != set(want):
        every = "".join(sorted({*have, *want}, key=(have + want).index))
        x = reshape(x, arranged_shape(x.shape, have, every))
        order = "".join(sorted(every, key=(want + every).index))
        return reshape(_arranged(every, order, x), arranged_shape(x.shape, every, want))
    return transpose(x, [have.index(axis) for axis in want])


def _arranging(name: str, have: str, want: str) -> Link:
    return Link(functools.partial(_arranged, have, want), [name], [name])


def _to_first(name: str, axes: str) -> Link:
    return _arranging(name, axes, channels_first(axes))


def _from_first(name: str, axes: str) -> Link:
    return _arranging(name, channels_first(axes), axes)


def as_channels_first(model: Any) -> Any:
    """Of a model with one input, and one output in the same axes."""
    (port,), (output,) = model.get_inputs(), model.get_outputs()
    if (axes := axes_of(port)) == channels_first(axes):
        return model
    links = [_from_first(port.name, axes), whole(model), _to_first(output.name, axes)]
    return Chain([port._replace(shape=[])], links, [output._replace(shape=[])])


def _rounded(x: Value, dtype: np.dtype[Any]) -> Value:
    limits = np.iinfo(dtype)
    return cast(activate(x, "nearest", low=float(limits.min), high=float(limits.max)), dtype)


class Preparation(NamedTuple):
    """From the values of an image in a file to those of an input."""

    channels: int
    white: float | None  # None if each image brings an offset and a spread
    range: tuple[float, float]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_masked: bool

    @property
    def roles(self) -> list[str]:
        """Of its extra inputs. Missing pixels are read as 0, so only a shift needs their mask."""
        shifts = self.white is None or self.range[0] or any(self.mean)
        return ["offset", "spread"] * (self.white is None) + ["mask"] * bool(
            self.is_masked and shifts
        )

    def scale(self, values: Array, channels: slice) -> None:
        """What `model` does beside its extra inputs, in place, to some channels of images."""
        low, high = self.range
        mean, std = (np.broadcast_to(x, self.channels)[channels] for x in (self.mean, self.std))
        values = np.moveaxis(values, 1, -1)
        values *= ((high - low) / (self.white or 1) / std).astype(np.float32)
        values += ((low - mean) / std).astype(np.float32)

    def model(self) -> Any:
        (low, high), extras = self.range, {role: rb.Input(name=role) for role in self.roles}
        stored = rb.Input()
        x: Any = stored
        if self.white is None:
            x = (x - extras["offset"]) / extras["spread"]
        x = rb.Normalize(0, (self.white or 1) / (high - low), name="range")(x)
        x = rb.Normalize(self.mean, self.std)(x + low if low else x)
        if "mask" in extras:
            x = x * rb.SelectChannels([0] * self.channels, name="mask")(extras["mask"])
        return rb.Model([stored, *extras.values()], x)


@functools.lru_cache(_KEPT)
def prepared(model: Any, preparations: tuple[tuple[str, Preparation], ...]) -> Any:
    """The model, taking the files' own values for the inputs that are named."""
    ports, links = {port.name: port for port in model.get_inputs()}, list[Link]()
    for name, preparation in preparations:
        port, extras = ports[name], [extra_input(name, role) for role in preparation.roles]
        ports |= {name: Port(name, port.shape)} | {each: Port(each, []) for each in extras}
        links += [
            _to_first(name, axes_of(port)),
            Link(preparation.model(), [name, *extras], [name]),
            _from_first(name, axes_of(port)),
        ]
        if port.dtype.kind in "iu":
            links.append(Link(functools.partial(_rounded, dtype=port.dtype), [name], [name]))
    return (
        Chain(list(ports.values()), [*links, whole(model)], model.get_outputs()) if links else model
    )


@functools.lru_cache(_KEPT)
def with_idle_input(model: Any, name: str) -> Any:
    return Chain([*model.get_inputs(), Port(name, [])], [whole(model)], model.get_outputs())


@functools.lru_cache(_KEPT)
def followed(network: Any, axes: str, is_gray: bool, model: Any) -> Any:
    """`axes` are those of the network's one result. Gray is repeated for a colour model.

    A second input of the model is the network's mask.
    """
    (name,), (port, *masks) = network._body.output_names, model.get_inputs()
    links = [whole(network), _to_first(name, axes)]
    links += [Link(at_size_of, [mask.name, name], [mask.name]) for mask in masks]
    if is_gray and channels_of(port) == 3:
        links.append(Link(rb.Pipeline([rb.SelectChannels([0, 0, 0])]), [name], [name]))
    last = whole(model)._replace(reads=[name, *(mask.name for mask in masks)])
    links += [_from_first(name, axes_of(port)), last]
    return Chain(network.get_inputs(), links, model.get_outputs())


class Finish(NamedTuple):
    """From one result of the models to what is written."""

    axes: str
    size: tuple[int, ...] | None = None
    resampling: str = "nearest"
    activation: str | None = None
    labels: bool = False
    threshold: float | None = None
    keeps_scores: bool = False
    part: tuple[Span, ...] | None = None  # along each side

    def _layers(self) -> Iterator[Any]:
        if self.size:
            smooths = self.resampling != "nearest" and sides_of(self.axes) == "HW"
            yield rb.Resize(self.size, mode=self.resampling, antialias=smooths, name="scale")
        if self.activation:
            yield rb.Softmax() if self.activation == "softmax" else rb.Activation(self.activation)

    def _decision(self) -> Any:
        """It gives NaN where the scores have one."""
        if self.threshold is not None:
            return rb.Pipeline([rb.GreaterThan(self.threshold, name="threshold")])
        scores = rb.Input()
        largest = rb.ReduceChannels("max", name="labels")(scores)
        return rb.Model(
            scores, rb.ArgMax(name="labels")(scores) + rb.Clip(0, 0, name="labels")(largest)
        )

    def links(self, port: Port) -> tuple[list[Link], list[Port]]:
        name, decides = port.name, self.labels or self.threshold is not None
        links = [_to_first(name, self.axes)]
        if layers := list(self._layers()):
            links.append(Link(rb.Pipeline(layers), [name], [name]))
        if decides or self.activation:
            port = Port(name, [])
        rounds = self.size and self.resampling != "nearest" and port.dtype.kind != "f"
        typed = functools.partial(_rounded if rounds else cast, dtype=port.dtype)
        links.append(Link(typed, [name], [name]))
        # Last, since sliding windows take in only the pointwise steps that follow them directly.
        crop = functools.partial(sliced, kept=dict(enumerate(self.part or (), 2)))
        ports = [port._replace(shape=[])]
        if self.keeps_scores:
            ports.append(Port(scores_output(name), []))
            links.append(Link(crop, [name], [ports[1].name]))
            links.append(_from_first(ports[1].name, self.axes))
        if decides:
            links.append(Link(self._decision(), [name], [name]))
        return [*links, Link(crop, [name], [name]), _from_first(name, self.axes)], ports


@functools.lru_cache(_KEPT)
def finished(network: Any, finishes: tuple[tuple[str, Finish], ...]) -> Any:
    """With only the results that are named, and their scores."""
    own = {port.name: port for port in network.get_outputs()}
    links, ports = [whole(network)], list[Port]()
    for name, finish in finishes:
        more, made = finish.links(own[name])
        links, ports = links + more, ports + made
    return Chain(network.get_inputs(), links, ports)
