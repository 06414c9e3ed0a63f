"""ONNX Runtime's Python interface for inference on the CPU.

Use `import rowband.ort as onnxruntime` in your own code. For other people's, call `install()`
before importing it.
"""

import sys as _sys
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import Any as _Any

from rowband.ort import backend, capi
from rowband.ort._environment import (
    ORT_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from rowband.ort._installing import TOOLS as _TOOLS
from rowband.ort._installing import install
from rowband.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from rowband.ort._ports import NodeArg
from rowband.ort._session import InferenceSession, ModelMetadata
from rowband.ort._values import IOBinding, OrtValue

__version__ = ORT_VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def __getattr__(name: str) -> _Any:
    """`from onnxruntime import quantization` would import a second copy, under this name."""
    is_installed = _sys.modules.get("onnxruntime") is _sys.modules[__name__]
    if name in _TOOLS and is_installed and _find_spec(f"onnxruntime.{name}"):
        return _import_module(f"onnxruntime.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
