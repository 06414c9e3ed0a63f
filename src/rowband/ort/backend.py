"""ONNX's backend interface, through which `onnx.backend.test` runs a runtime."""

from collections.abc import Mapping
from typing import Any

from rowband.ort._session import InferenceSession

__all__ = ["is_compatible", "prepare", "run", "run_model", "supports_device"]


class _Prepared:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **options: Any) -> list[Any]:
        """On a list or a dict of arrays, or on one array."""
        if not isinstance(inputs, Mapping):
            names = (port.name for port in self._session.get_inputs())
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(names, arrays, strict=True))
        return self._session.run(None, inputs)


def supports_device(device: str) -> bool:
    return device == "CPU"


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    return supports_device(device)


def prepare(model: Any, device: str | None = "CPU", **options: Any) -> _Prepared:
    """From a ModelProto, a path, bytes or a session."""
    if not supports_device(device or "CPU"):
        raise ValueError(f"the device {device!r} is not available; use 'CPU'")
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    return _Prepared(model if isinstance(model, InferenceSession) else InferenceSession(model))


def run(model: Any, inputs: Any, device: str | None = "CPU", **options: Any) -> list[Any]:
    return prepare(model, device).run(inputs)


run_model = run
