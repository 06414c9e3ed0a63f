"""The table of ONNX's operators, each a function from the graph's values to its values."""

from rowband._importers.onnx.operators import (  # noqa: F401
    detection,
    elementwise,
    fused,
    indexing,
    loops,
    quantised,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    spectra,
    unpooling,
    windows,
)
from rowband._importers.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
