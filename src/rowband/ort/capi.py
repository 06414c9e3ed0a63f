"""What programs import from `onnxruntime.capi` and its modules: mostly the errors."""

import sys as _sys

from rowband.ort._environment import get_available_providers, get_device
from rowband.ort._errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from rowband.ort._options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from rowband.ort._ports import NodeArg
from rowband.ort._session import InferenceSession, ModelMetadata
from rowband.ort._values import IOBinding, OrtValue

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]

# This module stands for each of those.
ALIASES = "onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection"
globals().update(dict.fromkeys(ALIASES, _sys.modules[__name__]))
