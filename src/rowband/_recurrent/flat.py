"""All of a network's weights as one buffer, in MegEngine's or MIOpen's order."""

import math
from typing import Any

import numpy as np

from rowband._calls.arguments import one_of
from rowband._calls.arrays import as_array
from rowband._recurrent.state_dicts import Place, Raw, places_of
from rowband.engine.weights import Floats
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.planner.recurrent.geometry import Recurrence

# Our gate at each of MIOpen's positions: i, f, o, g and z, r, n. Each order is its own inverse.
_MIOPEN_GATES = {"lstm": [0, 1, 3, 2], "gru": [1, 0, 2]}


def check_layout(label: str, net: Recurrence, layout: Any) -> None:
    megengine = one_of(layout, f"{label}: layout", ("miopen", "megengine")) == "megengine"
    features = {
        "projection": net.proj_size > 0,
        "peepholes": net.peepholes,
        "GRU": megengine and net.cell == "gru",
        "skip input": megengine and net.skip_input,
    }
    if absent := [name for name, used in features.items() if used]:
        raise UnsupportedError(f"{label}: the {layout} layout has no {' and no '.join(absent)}")


def _in_order(net: Recurrence, layout: str) -> list[tuple[Place, tuple[int, ...]]]:
    def position(entry: tuple[Place, tuple[int, ...]]) -> tuple[int, ...]:
        layer, direction, name = entry[0]
        return name.startswith("bias"), layer, name.endswith("hh"), direction

    return sorted(places_of(net), key=position) if layout == "miopen" else list(places_of(net))


def _regated(values: Floats, net: Recurrence, layout: str) -> Floats:
    gates = values.reshape(net.gates, -1)
    return gates[_MIOPEN_GATES.get(net.cell, [0])] if layout == "miopen" else gates


def flatten(net: Recurrence, raw: Raw, layout: str) -> Floats:
    return np.concatenate(
        [
            _regated(raw[layer * net.directions + direction][name], net, layout).ravel()
            for (layer, direction, name), _ in _in_order(net, layout)
        ]
    )


def unflatten(label: str, net: Recurrence, flat: Any, layout: Any) -> dict[str, Floats]:
    """A state dict. The buffer's own shape is only a size."""
    check_layout(label, net, layout)
    values = as_array(flat, f"{label}: the flat weights")
    first, later = (sum(map(math.prod, net.weight_shapes(layer).values())) for layer in (0, 1))
    needed = net.directions * (first + (net.num_layers - 1) * later)
    if values.size != needed:
        raise GeometryError(
            f"{label}: the flat weights hold {values.size} values, but {net} has {needed}"
        )
    values, start, found = values.reshape(-1), 0, {}
    for place, shape in _in_order(net, layout):
        end = start + math.prod(shape)
        found[place], start = _regated(values[start:end], net, layout).reshape(shape), end
    return {str(place): found[place] for place, _ in places_of(net)}
