"""From the weights of an upscaler or restorer to an ONNX model. spandrel finds its architecture."""

import contextlib
import importlib
import os
import pickle
import pickletools
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

from rowband._importers.torch.exports import first_line
from rowband._importers.torch.modules import Exported, exported
from rowband._importers.torch.samples import torch_package
from rowband.machine.documents import FilePath
from rowband.machine.errors import FormatError, RowbandError, UnsupportedError, import_extra

SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")

_PURPOSE = "Reading a checkpoint"
_EXAMPLE_SIDES = 32, 48

# A smaller least size is left to the network, since to pad for it costs every picture a copy.
_LEAST_PADDED_MINIMUM = 5


def is_checkpoint(path: FilePath) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def _import_spandrel() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return import_extra("spandrel", "spandrel", _PURPOSE)
        except RuntimeError as error:
            if "torchvision::nms" not in str(error):
                raise
        # A torchvision that was built for another torch cannot load its own operators. spandrel
        # calls none, so they need only be declared, and the broken import be done again.
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch_package().library.define(f"torchvision::{name}", schema)
        for name in [name for name in sys.modules if name.startswith("spandrel.")]:
            del sys.modules[name]
        return importlib.import_module("spandrel")


def _is_intact(path: Path) -> bool:
    """An archive whose checksums hold, or torch's older format in a newer protocol of pickle's."""
    with contextlib.suppress(Exception), path.open("rb") as file:  # damage has errors of many kinds
        if zipfile.is_zipfile(path):
            return zipfile.ZipFile(file).testzip() is None
        first = next(operations := pickletools.genops(file))
        return first[0].name == "PROTO" and first[1] != 2 and bool(list(operations))
    return False


def _why_unread(path: Path, error: Exception) -> str:
    advice = "if you trust it, load it in torch and save its state_dict() alone"
    if "TorchScript" in str(error):
        return f"it is a TorchScript program, and only weights are read; {advice}"
    if isinstance(error, pickle.UnpicklingError) and re.search("GLOBAL|but got", str(error)):
        return f"it holds Python objects beside weights, which could run any code; {advice}"
    if _is_intact(path):
        return f"it is in a form that torch does not read as weights only; {advice}"
    return "it is not a checkpoint, or is truncated or corrupt"


def _weights(path: Path) -> Any:
    """No code in the file is run."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer, not the weights; fetch it with `git lfs pull`")
    torch = torch_package()
    safe = start[8:9] == b"{" and import_extra("safetensors.torch", "safetensors", _PURPOSE)
    try:
        if safe:
            return safe.load_file(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file raises errors of many kinds
        raise FormatError(_why_unread(path, error)) from None


def _described(weights: Any) -> Any:
    spandrel = _import_spandrel()
    with contextlib.suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("spandrel_extra_arches").install(ignore_duplicates=True)
    if not isinstance(weights, dict):
        raise FormatError(f"it holds a {type(weights).__name__}, and no state_dict")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = spandrel.ModelLoader().load_from_state_dict(weights)
    except spandrel.UnsupportedModelError:
        raise UnsupportedError(
            "spandrel knows no architecture with these weights; build the module yourself and "
            "use rb.from_torch, or try `pip install spandrel_extra_arches`"
        ) from None
    except Exception as error:  # each architecture reads the weights in its own way
        raise FormatError(
            f"its weights do not fit their architecture: {first_line(error)}"
        ) from None
    if not isinstance(found, spandrel.ImageModelDescriptor):
        raise UnsupportedError(f"{found.architecture.name} needs a mask; use rb.from_torch")
    return found


def _greater(a: Any, b: Any) -> Any:
    """By arithmetic, since tracing would keep the outcome of a comparison."""
    return (a + b + abs(a - b)) // 2


def _padded(x: Any, reflected: Any, rest: Any, mode: str) -> Any:
    pad = torch_package().nn.functional.pad
    return pad(
        pad(x, (0, reflected[1], 0, reflected[0]), "reflect"), (0, rest[1], 0, rest[0]), mode
    )


def _as_spandrel_pads(x: Any, needs: Any) -> Any:
    sizes, step = x.shape[2:], needs.multiple_of
    wanted = [(_greater(size, needs.minimum) + step - 1) // step * step for size in sizes]
    wanted = [_greater(*wanted)] * 2 if needs.square else wanted
    rest = [_greater(new - 2 * old + 1, 0) for new, old in zip(wanted, sizes, strict=True)]
    reflected = [new - old - n for new, old, n in zip(wanted, sizes, rest, strict=True)]
    return _padded(x, reflected, rest, "replicate")


def _own_multiple(described: Any) -> int:
    """Two networks pad to one in a way that no exporter follows, so that is done for them."""
    name = described.architecture.id
    return int(described.model.pad_size) if name == "GRL" else 8 if name == "FBCNN" else 1


def _as_it_pads(x: Any, described: Any) -> Any:
    sizes, step = x.shape[2:], _own_multiple(described)
    added = [(step - size % step) % step for size in sizes]
    if described.architecture.id == "FBCNN":
        return _padded(x, (0, 0), added, "replicate")
    excess = sum(_greater(n - size + 1, 0) for n, size in zip(added, sizes, strict=True))
    reflects = 1 // (1 + excess)  # zeros serve if either side is too short
    return _padded(x, [n * reflects for n in added], [n - n * reflects for n in added], "constant")


def _as_spandrel_calls(described: Any) -> Any:
    """It pads a picture to a size that the network takes, and crops and clamps the result."""
    torch, needs, scale = torch_package(), described.size_requirements, described.scale
    pads = needs.multiple_of > 1 or needs.square or needs.minimum >= _LEAST_PADDED_MINIMUM
    pads_itself = _own_multiple(described) > 1

    def forward(self: Any, x: Any) -> Any:
        rows, columns = x.shape[2:]
        x = _as_spandrel_pads(x, needs) if pads else x
        x = _as_it_pads(x, described) if pads_itself else x
        y = described._call_fn(self.model, x).clamp(0, 1)
        return y[..., : rows * scale, : columns * scale] if pads or pads_itself else y

    module = type(described.architecture.name, (torch.nn.Module,), {"forward": forward})()
    module.model = described.model.float()
    return module


def _example_sides(described: Any) -> tuple[int, int]:
    """Just under a size that it pads to, or else the checks would all be made at that one."""
    if described.architecture.id == "CodeFormer":  # which takes no other, and is slow to say so
        return _EXAMPLE_SIDES
    needs = described.size_requirements
    unit = max(needs.minimum, needs.multiple_of, _own_multiple(described))
    return max(_EXAMPLE_SIDES, (unit - 16, unit - 8))


def converted(path: FilePath) -> Exported:
    """It takes RGB from 0 to 1 in NCHW, at any size. Like spandrel, it may take no batches."""
    path = Path(os.fsdecode(path))
    try:
        described = _described(_weights(path))
        torch = torch_package()
        shape = 1, described.input_channels, *_example_sides(described)
        example = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return exported(_as_spandrel_calls(described), example, only_spatial=True)
    except RowbandError as error:
        raise type(error)(f"{str(path)!r}: {error}") from None


def onnx_file(path: FilePath) -> bytes:
    if not (export := converted(path)).is_open:
        raise UnsupportedError(
            f"{os.fsdecode(path)!r}: no one ONNX file takes every size, but `rowband run` takes "
            f"the checkpoint itself: {export.gap}"
        )
    return export.data
