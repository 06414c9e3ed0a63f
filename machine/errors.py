"""The errors that rowband raises for input it cannot take."""

import importlib
from types import ModuleType


class RowbandError(Exception):
    """The base of rowband's own errors."""


class GeometryError(RowbandError, ValueError):
    """Shapes or arguments that do not fit together."""


class CapacityError(RowbandError, MemoryError):
    """A job that exceeds a memory limit or an index bound.

    `smallest_limit_bytes` is the lowest `memory_limit` that would work, if one would.
    """

    def __init__(self, message: str, smallest_limit_bytes: int | None = None) -> None:
        super().__init__(message)
        self.smallest_limit_bytes = smallest_limit_bytes


class UnsupportedError(RowbandError, NotImplementedError):
    """A valid request that this release or this CPU cannot serve."""


class FormatError(RowbandError, ValueError):
    """A stored file that is not what it should be."""


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
