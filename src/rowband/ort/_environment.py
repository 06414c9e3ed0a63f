"""What ONNX Runtime says of itself, and its settings for the whole process."""

import operator
from typing import Any

import rowband

# The release whose interface this follows. Programs compare it with the least that they need.
ORT_VERSION = "1.32.0"

CPU = "CPUExecutionProvider"

settings: dict[str, int] = {}


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return ORT_VERSION


def get_build_info() -> str:
    return f"rowband {rowband.__version__}, with the interface of ONNX Runtime {ORT_VERSION}"


def set_seed(seed: int) -> None:
    """For the random operators of later sessions, unless they have a seed of their own."""
    settings["seed"] = operator.index(seed)


def set_default_logger_severity(severity: int) -> None:
    """Nothing is logged, at any level."""
    if not 0 <= operator.index(severity) <= 4:
        raise RuntimeError("the logging severity must be from 0 (verbose) to 4 (fatal)")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Nothing is logged, at any level."""


def enable_telemetry_events() -> None:
    """There is no telemetry."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""


def preload_dlls(*arguments: Any, **named: Any) -> None:
    """No GPU library is needed."""
