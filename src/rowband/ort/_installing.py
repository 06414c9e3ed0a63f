"""Taking ONNX Runtime's name, for programs that import it or ask whether it is installed."""

import importlib.machinery
import sys
from collections.abc import Iterator
from typing import Any

from rowband.ort import backend, capi
from rowband.ort._environment import ORT_VERSION

# The packages of ONNX Runtime that are plain Python on top of its interface.
TOOLS = "datasets", "quantization", "tools", "transformers"


class _Finder:
    """Some programs run pip if they find no such distribution. A real one is found first."""

    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        import importlib.metadata  # which is slow, but whoever asks has imported it

        class Distribution(importlib.metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {ORT_VERSION}\n"
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(f"rowband stands in for onnxruntime, and has no {path}")

        if getattr(context, "name", None) == "onnxruntime":
            yield Distribution()


def install() -> None:
    """From now on `import onnxruntime` gives this module. Earlier imports keep what they got."""
    modules, own = sys.modules, sys.modules["rowband.ort"]
    if modules.get("onnxruntime") is own:
        return
    for name in [name for name in modules if name.startswith("onnxruntime.")]:
        del modules[name]
    modules["onnxruntime"], modules["onnxruntime.backend"] = own, backend
    for name in ("", *(f".{alias}" for alias in capi.ALIASES)):
        modules[f"onnxruntime.capi{name}"] = capi
    if real := importlib.machinery.PathFinder.find_spec("onnxruntime"):
        own.__path__ = [*own.__path__, *(real.submodule_search_locations or ())]
    sys.meta_path.append(_Finder())
