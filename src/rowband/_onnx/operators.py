"""The table of operators, filled."""

from rowband._onnx import (  # noqa: F401
    ops_elementwise,
    ops_indexing,
    ops_recurrent,
    ops_reducing,
    ops_resizing,
    ops_sampling,
    ops_shaping,
    ops_windows,
)
from rowband._onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
