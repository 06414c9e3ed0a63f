"""The table of ONNX's operators, each a function from the graph's values to its values."""

import importlib

from rowband._importers.onnx.operators import (  # noqa: F401
    elementwise,
    indexing,
    reductions,
    resize,
    shapes,
    windows,
)
from rowband._importers.onnx.registry import OPERATORS

__all__ = ["OPERATORS", "add_rare_operators"]

_RARE = (
    "detection", "fused", "loops", "quantised", "random", "recurrent", "sampling", "selection",
    "spectra",
)  # fmt: skip


def add_rare_operators() -> None:
    """Most models have none of them, and start sooner without."""
    for name in _RARE:
        importlib.import_module(f"{__name__}.{name}")
