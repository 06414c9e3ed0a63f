"""Lets threadpoolctl see and limit the pool, whichever of the two packages is imported first.

threadpoolctl has no entry point for other pools and is slow to import, so it is never imported
here: a finder waits until someone else does so.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAME = "threadpoolctl"


class _Unlimited(int):
    """The default thread count. Given back at the end of a `with` block, it lifts the limit."""


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before 3.2
        return
    from rowband.engine import _pool  # only a loaded library is found
    from rowband.machine.system import system, threads_from_environment

    class RowbandController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "rowband"
        filename_prefixes = ("_pool.",)
        check_symbols = ("rowband_thread_limit",)

        def get_num_threads(self) -> int:
            cores = system.usable_cores()
            default = min(threads_from_environment() or cores, cores)
            return _pool.thread_limit() or _Unlimited(default)

        def set_num_threads(self, count: int) -> None:
            _pool.limit_threads(0 if isinstance(count, _Unlimited) else max(count, 1))

        def get_version(self) -> str:
            return str(sys.modules["rowband"].__version__)

    threadpoolctl.register(RowbandController)


class _RegisteringLoader:
    """Stands in for threadpoolctl's own loader until the module has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _RegisteringLoader(spec.loader)
                return spec  # type: ignore[no-any-return]
        return None


def register_when_imported() -> None:
    if _NAME in sys.modules:
        _register(sys.modules[_NAME])
    else:
        sys.meta_path.insert(0, _Finder())
