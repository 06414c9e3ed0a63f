"""From a file or bytes to ONNX's protocol buffers, and from its tensors to arrays."""

import functools
import importlib.machinery
import importlib.util
import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from rowband._graph.values import Array
from rowband._importers.onnx.nodes import ELEMENTS
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

_EXTERNAL = 1  # the number of that location of a tensor's data
_LFS_POINTER = b"version https://git-lfs"
_CONVERT = (
    ". `rowband convert` turns an upscaler's weights into one, and rb.from_torch takes any module"
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x80\x02": "a pickle, such as an old PyTorch checkpoint",
    b"\x80\x04": "a pickle",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG picture",
    b"\xff\xd8\xff": "a JPEG picture",
    b"\x93NUMPY": "a NumPy array",
    b"<": "a web page or XML",
}


# Where a tensor's values are if they are not raw: by its type, or else in `int32_data`.
_FIELDS = {
    "float": "float_data", "double": "double_data", "int64": "int64_data",
    "uint32": "uint64_data", "uint64": "uint64_data",
}  # fmt: skip


def onnx_package() -> Any:
    """Importing it takes half a second, so a model is read without it."""
    return import_extra("onnx", "onnx", "Reading ONNX models")


@functools.cache
def messages() -> Any:
    """ONNX's protocol buffer classes, from the one module of its package that defines them."""
    package = importlib.util.find_spec("onnx") or onnx_package().__spec__
    folders = package.submodule_search_locations
    spec: Any = importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", folders)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def as_text(value: Any) -> Any:
    """Protocol buffers give bytes for an attribute's string, and for a name that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_stored_with(data: Path, model: Path) -> bool:
    """Whether a model that is a link leads to the store that holds `data`.

    In the Hugging Face cache, links lead to a repository's blobs, and each of those may be a link
    into a store that all repositories share, with a folder for each start of a hash.
    """
    if not model.is_symlink():
        return False
    blobs = (model.parent / model.readlink()).parent.resolve()
    shared = blobs.parent.parent / "blobs"
    if data.parent.parent == shared and (shared / ".huggingface-shared-blobs").is_file():
        return True
    return data.parent in (blobs, model.resolve().parent)


def _read(path: Path) -> memoryview:
    """Mapped, which saves a copy. The mapping ends with the view, once the model is parsed."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # as for a pipe
            return memoryview(file.read())
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class File:
    def __init__(self, source: Any) -> None:
        self.path: Path | None = None
        self.external_paths: set[str] = set()  # that have been read
        if isinstance(source, str | os.PathLike):
            path = Path(os.fsdecode(source))
            data, self.label, self.path = _read(path), repr(str(path)), path
        elif isinstance(source, bytes | bytearray | memoryview):
            data, self.label = memoryview(bytes(source)), "the data"
        else:
            raise TypeError(
                f"load takes the path or the bytes of an ONNX file, not {type(source).__name__}"
            )
        self.model = self._parse(data)

    def _parse(self, whole: memoryview) -> Any:
        if not (data := bytes(whole[:64])):
            raise FormatError(f"{self.label} is empty, so it is not an ONNX model")
        if data.startswith(_LFS_POINTER):
            raise FormatError(
                f"{self.label} is a Git LFS pointer, not the model; fetch it with `git lfs pull`"
            )
        for start, kind in _OTHER_FORMATS.items():
            if data.startswith(start):
                advice = _CONVERT * ("PyTorch" in kind)
                raise FormatError(
                    f"{self.label} is not an ONNX model: it looks like {kind}{advice}"
                )
        if data[8:10] == b'{"' and int.from_bytes(data[:8], "little") < len(whole):
            raise FormatError(
                f"{self.label} is not an ONNX model: it looks like a safetensors file{_CONVERT}"
            )
        if data[4:8] == b"ORTM":
            raise FormatError(f"{self.label} is in ONNX Runtime's own format; use the .onnx file")
        model = messages().ModelProto()
        errors = import_extra("google.protobuf.message", "onnx", "Reading ONNX models")
        try:
            model.ParseFromString(whole)
        except (errors.DecodeError, UnicodeDecodeError):
            raise FormatError(
                f"{self.label} is not an ONNX model, or is truncated, corrupt or nested too deeply"
            ) from None
        if not model.graph.output or not model.opset_import:
            raise FormatError(
                f"{self.label} is not an ONNX model, or is truncated: it lacks a graph with "
                "outputs, or an opset"
            )
        return model

    def _external(self, tensor: Any, size_bytes: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        what = f"external data {location!r} of tensor {tensor.name!r}"
        if self.path is None:
            raise FormatError(f"{what} cannot be found from bytes; pass the model's path")
        # Links are followed first, so that none leads out of the folder.
        folder = self.path.parent.resolve()
        path, leaves = Path(os.path.realpath(folder / location)), ".." in Path(location).parts
        inside = path.is_relative_to(folder) or (not leaves and _is_stored_with(path, self.path))
        if Path(location).is_absolute() or not inside:
            raise FormatError(f"{what} is outside the model's folder, and is refused")
        if not os.path.isfile(path):
            raise FormatError(f"{what} is missing; it must be in the same folder as the model")
        self.external_paths.add(str(path))
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size_bytes))
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FormatError(f"{what} is a Git LFS pointer; fetch it with `git lfs pull`")
            if length < size_bytes or not 0 <= offset <= path.stat().st_size - size_bytes:
                raise FormatError(f"{what} is truncated: {size_bytes} bytes at {offset} are needed")
            file.seek(offset)
            return file.read(size_bytes)

    def array(self, tensor: Any) -> Array:
        """Read-only, with 16-bit floats widened."""
        if tensor.data_type not in ELEMENTS:
            raise UnsupportedError(f"tensors of type {element_name(tensor.data_type)}")
        name, dtype = ELEMENTS[tensor.data_type]
        stored = np.dtype({"float16": "<f2", "bfloat16": "<u2"}.get(name, dtype))
        shape = tuple(tensor.dims[:])
        try:
            if min(shape, default=0) < 0:
                raise ValueError(f"its shape is {shape}")
            if tensor.data_location == _EXTERNAL:
                data = self._external(tensor, math.prod(shape) * stored.itemsize)
                array = np.frombuffer(data, stored)
            elif tensor.HasField("raw_data"):
                array = np.frombuffer(tensor.raw_data, stored)
            elif name.endswith("float16"):
                array = np.array(tensor.int32_data).astype(np.uint16).view(stored)
            else:
                array = np.array(getattr(tensor, _FIELDS.get(name, "int32_data")))
            array = array.reshape(shape)
        except FormatError:
            raise
        except ValueError as error:
            raise FormatError(f"tensor {tensor.name!r} is corrupt: {error}") from None
        if name == "bfloat16":
            array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        array = array.astype(dtype, copy=False)
        array.flags.writeable = False
        return array


def element_name(number: int) -> str:
    names = {value: key for key, value in messages().TensorProto.DataType.items()}
    return str(names.get(number, number)).lower()
