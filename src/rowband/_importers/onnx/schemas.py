"""What a node of each operator must look like, read once from the onnx package."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from rowband._importers.onnx.file import as_text, onnx_package
from rowband._importers.onnx.functions import DOMAINS
from rowband._importers.onnx.operators import OPERATORS
from rowband._importers.onnx.upgrades import UPGRADES

OLDEST_OPSET = 7

# ONNX Runtime's optimiser writes these into files of any opset.
_EARLY = {"LayerNormalization": 17}
_UNLISTED = {"SimplifiedLayerNormalization": "com.microsoft.SimplifiedLayerNormalization"}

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


def _from_signature(name: str) -> Schema:
    parameters = inspect.signature(OPERATORS[name].function).parameters.values()
    named = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
    placed = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    # An input that may be left out, but stands before one that may not, has no default.
    least = next((i for i, p in enumerate(placed) if p.default is not p.empty), len(placed))
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    inputs = range(least, sys.maxsize if is_variadic else len(placed) + 1)
    required = frozenset(p.name for p in named if p.default is p.empty)
    return Schema(name, 0, inputs, range(1, 5), {p.name: 0 for p in named}, required, {})


@functools.lru_cache(1024)
def schema_of(domain: str, op: str, opset: int) -> Schema | str:
    """Or else what is unsupported."""
    name = _UNLISTED.get(op, op) if domain in DOMAINS else f"{domain}.{op}"
    if name not in OPERATORS and name not in UPGRADES:
        return f"operator {name}"
    if "." in name:
        return _from_signature(name)
    defs, opset = onnx_package().defs, max(opset, _EARLY.get(op, 0))
    try:
        found = defs.get_schema(op, opset)
    except defs.SchemaError:
        return f"operator {op} in opset {opset}"
    if found.since_version != defs.get_schema(op, max(opset, OLDEST_OPSET)).since_version:
        return f"opset {opset}, which is older than {OLDEST_OPSET}"
    if op == "Scan" and opset < 9:
        return "Scan in opset 8"
    described = found.attributes.items()
    defaults = {key: plain_value(each.default_value) for key, each in described}
    return Schema(
        op,
        found.since_version,
        range(found.min_input, found.max_input + 1),
        range(found.min_output, found.max_output + 1),
        {key: int(each.type) for key, each in described},
        frozenset(key for key, each in described if each.required),
        {key: value for key, value in defaults.items() if value is not None},
    )
