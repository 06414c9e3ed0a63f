"""Convolutional and recurrent networks on the CPU: exact, fast and within a memory limit."""

import importlib
from typing import TYPE_CHECKING

from rowband._hooks.threadpoolctl import register_when_imported as _register_when_imported

__version__ = "0.1.0"

_register_when_imported()
__path__.append(f"{__path__[0]}/_released")

if TYPE_CHECKING:
    from rowband._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Private names include the submodules that the API itself imports from here.
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("rowband._api")
            globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module 'rowband' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
