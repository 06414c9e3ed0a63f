"""What a node of each operator must look like."""

import functools
import inspect
import sys

from rowband._importers.onnx.functions import DOMAINS
from rowband._importers.onnx.operators import OPERATORS, add_rare_operators
from rowband._importers.onnx.standard import Schema, standard_schema
from rowband._importers.onnx.upgrades import UPGRADES

OLDEST_OPSET = 7

# ONNX Runtime's optimiser writes these into files of any opset.
_EARLY = {"LayerNormalization": 17}
_UNLISTED = {"SimplifiedLayerNormalization": "com.microsoft.SimplifiedLayerNormalization"}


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
    if name not in OPERATORS:
        add_rare_operators()
    if name not in OPERATORS and name not in UPGRADES:
        return f"operator {name}"
    if "." in name:
        return _from_signature(name)
    opset = max(opset, _EARLY.get(op, 0))
    found = standard_schema(op, max(opset, OLDEST_OPSET))
    if found is None:
        return f"operator {op} in opset {opset}"
    if found.since > opset:
        return f"opset {opset}, which is older than {OLDEST_OPSET}"
    return "Scan in opset 8" if op == "Scan" and opset < 9 else found
