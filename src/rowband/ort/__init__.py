"""ONNX Runtime's Python interface for inference on the CPU.

Use `import rowband.ort as onnxruntime` in your own code. For other people's, call `install()`
before importing it.
"""

import sys as _sys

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
from rowband.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from rowband.ort._session import InferenceSession, ModelMetadata, NodeArg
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


def install() -> None:
    """From now on `import onnxruntime` gives this module. Earlier imports keep what they got."""
    modules = _sys.modules
    for name in [name for name in modules if name.startswith("onnxruntime.")]:
        del modules[name]
    modules["onnxruntime"] = modules[__name__]
    modules["onnxruntime.backend"] = backend
    for name in ("", *(f".{alias}" for alias in capi.ALIASES)):
        modules[f"onnxruntime.capi{name}"] = capi
