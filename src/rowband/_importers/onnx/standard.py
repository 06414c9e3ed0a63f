"""What the ONNX standard says of each operator's inputs, outputs and attributes.

The onnx package has it, but takes long to import. So `standard.json` lists it for the operators
that we have, and the package is asked only about newer opsets. To write that file again, run
`python tests/support/onnx_standard.py`.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rowband._importers.onnx.file import as_text, onnx_package

LISTING = Path(__file__).with_suffix(".json")

# By the number of an attribute's type: the field that holds it.
_SINGLE = {1: "f", 2: "i", 3: "s"}
_REPEATED = {6: "floats", 7: "ints", 8: "strings"}


class Schema(NamedTuple):
    name: str  # in the table of operators, or of upgrades
    since: int
    inputs: range  # how many there may be
    outputs: range
    types: Mapping[str, int]  # of each attribute; 0 for any
    required: frozenset[str]
    defaults: Mapping[str, Any]


def plain_value(attribute: Any) -> Any:
    """Of numbers or text; otherwise None."""
    kind = attribute.type
    if kind in _SINGLE:
        return as_text(getattr(attribute, _SINGLE[kind]))
    if kind in _REPEATED:
        values = tuple(getattr(attribute, _REPEATED[kind])[:])
        return tuple(map(as_text, values)) if _REPEATED[kind] == "strings" else values
    return None


@functools.cache
def _listed() -> Any:
    return json.loads(LISTING.read_bytes())


def newest_opset(wanted: int) -> int:
    listed: int = _listed()["opset"]
    return listed if wanted <= listed else max(listed, onnx_package().defs.onnx_opset_version())


def entry_from_package(op: str, opset: int) -> list[Any] | None:
    """Its first opset, its least and most inputs and outputs, and its attributes. Each of those
    has its type, whether it is required, and its default."""
    defs = onnx_package().defs
    try:
        found = defs.get_schema(op, opset)
    except defs.SchemaError:
        return None
    attributes = {
        key: [int(each.type), int(each.required), plain_value(each.default_value)]
        for key, each in sorted(found.attributes.items())
    }
    counts = found.min_input, found.max_input, found.min_output, found.max_output
    return [found.since_version, *counts, attributes]


def standard_schema(op: str, opset: int) -> Schema | None:
    if opset <= _listed()["opset"]:
        entry = next((each for each in _listed().get(op, ()) if each[0] <= opset), None)
    else:
        entry = entry_from_package(op, opset)
    if entry is None:
        return None
    since, fewest_inputs, most_inputs, fewest_outputs, most_outputs, attributes = entry
    defaults = ((key, value) for key, (_, _, value) in attributes.items() if value is not None)
    return Schema(
        op,
        since,
        range(fewest_inputs, most_inputs + 1),
        range(fewest_outputs, most_outputs + 1),
        {key: kind for key, (kind, _, _) in attributes.items()},
        frozenset(key for key, (_, is_required, _) in attributes.items() if is_required),
        {key: tuple(value) if isinstance(value, list) else value for key, value in defaults},
    )
