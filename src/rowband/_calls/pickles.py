"""The format version of pickled layers and models."""

from collections.abc import Mapping
from typing import Any

from rowband.machine.errors import FormatError

# Version 2 added records, and changed none: a model from a file is a `Model`, and may be a layer.
_VERSION = 2


def pickled(**state: Any) -> dict[str, Any]:
    return {"version": _VERSION, **state}


def check_pickle_version(state: Mapping[str, Any]) -> None:
    if state.get("version") not in range(1, _VERSION + 1):
        raise FormatError(
            f"pickle format version {state.get('version')!r} is unknown; this release reads "
            f"versions up to {_VERSION}"
        )
