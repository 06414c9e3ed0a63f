"""Checkpoints that have been converted, kept so that a run need not load torch again."""

import contextlib
import hashlib
import importlib.metadata
import sys
import warnings
from pathlib import Path
from typing import Any

import rowband
from rowband._cli.guards import Watch
from rowband._importers.torch.checkpoints import converted
from rowband._importers.torch.per_size import body_of
from rowband._io.staging import Staged
from rowband._layers.model import model_of
from rowband.machine.system import system

_CONVERTERS = "torch", "spandrel", "spandrel_extra_arches", "onnx", "onnxscript"


def _cached_path(checkpoint: str) -> Path:
    with open(checkpoint, "rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    found = ([d.version for d in importlib.metadata.distributions(name=n)] for n in _CONVERTERS)
    digest.update(repr([rowband.__version__, *found]).encode())
    return Path(system.cache_folder(), "rowband", f"{digest.hexdigest()}.onnx")


def load_checkpoint(path: str, may_write: bool) -> Any:
    """A cache that is damaged, or cannot be written, only costs time."""
    watch = Watch()
    watch.add([path])
    cached = _cached_path(path)
    with contextlib.suppress(OSError, rowband.FormatError):
        return rowband.load(cached)
    export = converted(path)
    if may_write and not export.gap:
        with contextlib.suppress(OSError):
            watch.check()
            cached.parent.mkdir(0o700, parents=True, exist_ok=True)
            with Staged(str(cached)) as staged:
                staged.unnamed().write(export.data)
                staged.flush()
                staged.commit()
    with warnings.catch_warnings(record=True, action="always") as said:
        model = model_of(body_of(export))
    for each in said:
        print(f"rowband: warning: {each.message}", file=sys.stderr)
    return model
