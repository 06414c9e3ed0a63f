"""Reading a torch state dict: which weights it holds, and the network that they make."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rowband._calls.arrays import as_array, own_floats
from rowband.engine.weights import Floats
from rowband.machine.errors import GeometryError
from rowband.planner.recurrent.geometry import GATES, Recurrence

_KEY = re.compile(
    r"(?P<prefix>.*?)(?P<name>weight_(?:ih|hh|hr|peephole)|bias_(?:ih|hh))"
    r"(?:_l(?P<layer>0|[1-9][0-9]{0,8}))?(?P<reverse>_reverse)?",
    re.DOTALL,
)
_MOST_LISTED = 8

Raw: TypeAlias = Sequence[Mapping[str, Floats]]


class Place(NamedTuple):
    layer: int
    direction: int
    name: str

    def __str__(self) -> str:
        return f"{self.name}_l{self.layer}" + "_reverse" * self.direction


class Keys(NamedTuple):
    """The user's key for each weight."""

    prefix: str
    places: dict[Place, str]

    def keyed(self, net: Recurrence, raw: Raw) -> dict[str, Floats]:
        return {
            key: raw[layer * net.directions + direction][name]
            for (layer, direction, name), key in self.places.items()
        }


def places_of(net: Recurrence) -> Iterable[tuple[Place, tuple[int, ...]]]:
    for layer in range(net.num_layers):
        for direction in range(net.directions):
            for name, shape in net.weight_shapes(layer).items():
                yield Place(layer, direction, name), shape


def _listed(keys: Iterable[Any]) -> str:
    first = list(itertools.islice(keys, _MOST_LISTED + 1))
    return ", ".join(map(repr, first[:_MOST_LISTED])) + " and more" * (len(first) > _MOST_LISTED)


def _prefix_of(label: str, keys: Sequence[Any], prefix: Any) -> str:
    matches = (_KEY.fullmatch(key) for key in keys if isinstance(key, str))
    found = list(dict.fromkeys(match["prefix"] for match in matches if match))
    if prefix is not None and not isinstance(prefix, str):
        raise TypeError(f"{label}: prefix must be text, not {prefix!r}")
    if not found:
        raise GeometryError(
            f"{label}: weight_hh_l0 is missing; the keys are {_listed(keys) or 'none'}"
        )
    wanted = found if prefix is None else [p for p in found if p in (prefix, f"{prefix}.")]
    if len(wanted) != 1:
        problem = "several networks" if prefix is None else f"none under prefix={prefix!r}"
        raise GeometryError(f"{label}: the weights hold {problem}; give one of {_listed(found)}")
    return wanted[0]


def read_keys(label: str, weights: Any, prefix: Any) -> Keys:
    """Keys outside the prefix are another layer's. Without a prefix given, it is found."""
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"{label}: weights must be a dict of arrays, such as a module's state_dict(), not "
            f"{type(weights).__name__}"
        )
    prefix = _prefix_of(label, list(weights), prefix)
    places: dict[Place, str] = {}
    extra = []
    for key in weights:
        if not str(key).startswith(prefix):
            continue
        match = _KEY.fullmatch(str(key))
        if match is None or match["prefix"] != prefix:
            extra.append(key)
            continue
        place = Place(int(match["layer"] or 0), int(bool(match["reverse"])), match["name"])
        if places.setdefault(place, key) != key:
            raise GeometryError(f"{label}: {places[place]!r} and {key!r} name the same weight")
    if extra:
        raise GeometryError(
            f"{label}: unexpected weights {_listed(extra)}; remove them, or select with prefix="
        )
    return Keys(prefix, places)


def _matrix_shape(label: str, weights: Mapping[str, Any], keys: Keys, name: str) -> Any:
    place = Place(0, 0, name)
    if place not in keys.places:
        raise GeometryError(f"{label}: missing weights {keys.prefix + str(place)!r}")
    key = keys.places[place]
    shape = as_array(weights[key], f"{label}: {key}").shape
    if len(shape) != 2 or 0 in shape:
        raise GeometryError(f"{label}: {key} has shape {shape}; it must be a matrix, not empty")
    return shape


def infer_network(
    label: str, weights: Mapping[str, Any], keys: Keys, cell: str, **traits: Any
) -> Recurrence:
    """`traits` are the fields of the network that its weights do not show."""
    names = {place.name for place in keys.places}
    rows, hidden = _matrix_shape(label, weights, keys, "weight_hh")
    projected = 0
    if cell == "lstm" and "weight_hr" in names:
        projected, hidden = _matrix_shape(label, weights, keys, "weight_hr")
    elif rows != GATES[cell] * hidden:
        owner = {1: "an RNN", 3: "a GRU", 4: "an LSTM"}.get(rows / hidden)
        raise GeometryError(
            f"{label}: {keys.places[Place(0, 0, 'weight_hh')]} has shape {(rows, hidden)}, but "
            f"{hidden} hidden units need {(GATES[cell] * hidden, hidden)}"
            + (f"; these fit {owner}" if owner else "; or weight_hr is missing" * (cell == "lstm"))
        )
    skips = traits["skip_input"]
    return Recurrence(
        cell,
        hidden if skips else _matrix_shape(label, weights, keys, "weight_ih")[1],
        hidden,
        num_layers=1 + max(place.layer for place in keys.places),
        bidirectional=any(place.direction for place in keys.places),
        bias=not names.isdisjoint(("bias_ih", "bias_hh")),
        proj_size=projected,
        peepholes=cell == "lstm" and "weight_peephole" in names,
        **traits,
    )


def read_weights(label: str, weights: Mapping[str, Any], keys: Keys, net: Recurrence) -> Raw:
    """Private copies, made once every weight is known to fit the network."""
    absent = (keys.prefix + str(place) for place, _ in places_of(net) if place not in keys.places)
    if missing := _listed(absent):
        raise GeometryError(f"{label}: missing weights {missing}")
    shapes = dict(places_of(net))
    if extra := _listed(key for place, key in keys.places.items() if place not in shapes):
        raise GeometryError(f"{label}: unexpected weights {extra}, for {net}")
    arrays = {
        place: as_array(weights[key], f"{label}: {key}") for place, key in keys.places.items()
    }
    for place, shape in shapes.items():
        if arrays[place].shape != shape:
            raise GeometryError(
                f"{label}: {keys.places[place]} has shape {arrays[place].shape}, but {net} "
                f"needs {shape}"
            )
    raw: list[dict[str, Floats]] = [{} for _ in range(net.num_layers * net.directions)]
    for place, array in arrays.items():
        raw[place.layer * net.directions + place.direction][place.name] = own_floats(array, label)
    return raw
