"""Checking the arrays that users pass. Nothing here copies an image that is already an array."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowband.engine.slicing import computed
from rowband.engine.weights import Floats
from rowband.machine.documents import identity
from rowband.machine.errors import GeometryError

# Deciding overlap exactly is hard in general; past this much work, the arrays are taken to overlap.
_OVERLAP_WORK = 1_000_000

# A float32 copy of this many fits in the slack of the memory promise.
_MOST_WIDENED_ELEMENTS = 1 << 18


def _is_added_type(dtype: Any) -> bool:
    """Whether it is a narrow real type from another library, such as ml_dtypes' bfloat16."""
    return np.dtype(dtype).isbuiltin == 2 and np.can_cast(dtype, np.float32)


def _check_real(dtype: Any, name: str) -> None:
    if np.dtype(dtype).kind not in "fiub":
        raise TypeError(f"{name} has dtype {dtype}; it must hold real numbers")


class _Widened:
    """An array of an added type, read by slices as float32, so that it is never copied whole."""

    dtype = np.dtype(np.float32)

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, tuple(array.shape)

    def __getitem__(self, key: Any) -> Any:
        return np.asanyarray(self.array[key]).astype(self.dtype)


def _holds_masks(value: Any, depth: int = 3) -> bool:
    if isinstance(value, list | tuple):
        return depth > 0 and any(_holds_masks(item, depth - 1) for item in value)
    subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    return subclass and isinstance(value, np.ma.MaskedArray)


def as_array(value: Any, name: str) -> NDArray[Any]:
    """A real NumPy array, sharing the value's memory where it can."""
    value = computed(value)
    if _holds_masks(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use its filled()")
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if not isinstance(value, np.ndarray) and str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()  # NumPy has no such type
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        try:
            value = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            if not hasattr(value, "__array__"):
                raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError as error:
        raise GeometryError(f"{name} is not a rectangular array: {error}") from None
    if _is_added_type(array.dtype):
        array = array.astype(np.float32)
    _check_real(array.dtype, name)
    return array


def own_floats(value: Any, name: str) -> Floats:
    """A private, read-only, contiguous float32 copy."""
    copy = np.array(as_array(value, name), np.float32, order="C")
    copy.flags.writeable = False
    return copy


def per_channel(value: Any, name: str) -> Floats:
    """One value, or one for each channel: (C,), or as for an image, such as (C, 1, 1)."""
    values = own_floats(value, name)
    shape = values.shape
    fits = len(shape) < 2 or (
        3 <= len(shape) <= 5 and values.size in shape[: min(len(shape) - 2, 2)]
    )
    if not fits or not values.size:
        raise GeometryError(
            f"{name} has shape {shape}; give a number, or a value per channel as (C,) or (C, 1, 1)"
        )
    return values.reshape(-1)


def _is_sliced(value: Any, method: str) -> bool:
    """Whether this is an array-like that is better read by regions than converted whole."""
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        return False
    return all(hasattr(value, attribute) for attribute in ("shape", "dtype", method))


def as_input(value: Any, name: str) -> Any:
    if not _is_sliced(value, "__getitem__"):
        large = type(value) in (np.ndarray, np.memmap) and value.size > _MOST_WIDENED_ELEMENTS
        return _Widened(value) if large and _is_added_type(value.dtype) else as_array(value, name)
    if _is_added_type(value.dtype):
        return value.astype(np.float32) if hasattr(value, "__dask_graph__") else _Widened(value)
    _check_real(value.dtype, name)
    return value


def _overlaps_itself(array: NDArray[Any]) -> bool:
    reach = array.itemsize
    for stride, size in sorted(
        (abs(s), n) for s, n in zip(array.strides, array.shape, strict=True)
    ):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False


def as_output(value: Any, name: str, shape: tuple[int, ...]) -> Any:
    dtype = getattr(value, "dtype", None)
    if (isinstance(dtype, np.dtype) and _is_added_type(dtype)) or str(dtype) == "torch.bfloat16":
        raise TypeError(f"{name} has dtype {dtype}, which can be read but not written; use float32")
    if _is_sliced(value, "__setitem__"):
        _check_real(value.dtype, name)
        read_only = getattr(value, "read_only", False) is True
    elif isinstance(value, np.ndarray) or hasattr(value, "__dlpack__"):
        given, value = value, as_array(value, name)
        # An older NumPy takes all that comes through DLPack for read-only.
        if not value.flags.writeable and hasattr(given, "__array__"):
            other = np.asarray(given.detach() if getattr(given, "requires_grad", False) else given)
            value = other if _address(other) == _address(value) else value
        read_only = not value.flags.writeable
    else:
        raise TypeError(f"{name} must be an array that can be written, not {type(value).__name__}")
    if tuple(value.shape) != shape:
        raise GeometryError(f"{name} has shape {tuple(value.shape)}, but the result has {shape}")
    if read_only:
        raise GeometryError(f"{name} is read-only; pass an array that can be written")
    if isinstance(value, np.ndarray) and _overlaps_itself(value):
        raise GeometryError(
            f"{name} has strides {value.strides} that put several elements in the same memory"
        )
    return value


def mapping_of(array: Any) -> "np.memmap[Any, Any] | None":
    """The memmap that an array is a view of."""
    found = None
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            found = array
        array = array.base
    return found


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _file_range(array: NDArray[Any], mapping: "np.memmap[Any, Any]") -> range:
    first = _address(array) - _address(mapping) + mapping.offset
    steps = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    below, above = sum(s for s in steps if s < 0), sum(s for s in steps if s > 0)
    return range(first + below, first + above + array.itemsize)


def _share_a_file(first: NDArray[Any], second: NDArray[Any]) -> bool:
    one, other = mapping_of(first), mapping_of(second)
    if one is None or other is None or one is other or not first.size:
        return False
    same = identity(str(one.filename)) == identity(str(other.filename))
    a, b = _file_range(first, one), _file_range(second, other)
    return same and a.start < b.stop and b.start < a.stop


def _identity(value: Any) -> object:
    """What two handles of one h5py dataset or zarr array have in common."""
    library = type(value).__module__.partition(".")[0]
    if library == "h5py":
        return value.id
    if library == "zarr":
        return str(getattr(value, "store_path", None) or id(value))
    return id(value)


def _overlap(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return type(first) is type(second) and _identity(first) == _identity(second)
    try:
        shared = np.shares_memory(first, second, _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    return shared or _share_a_file(first, second)


def check_apart(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    for index, output in enumerate(outputs):
        if any(_overlap(output, x.array if isinstance(x, _Widened) else x) for x in inputs):
            raise GeometryError(
                "out overlaps the input, whose rows are still needed after the first are written; "
                "pass a separate array"
            )
        if any(_overlap(output, other) for other in outputs[:index]):
            raise GeometryError("two of the arrays in out overlap; pass separate arrays")


def is_dask(value: Any) -> bool:
    """Imports nothing: whoever holds a Dask array has imported Dask. Under query planning the two
    modules hold different classes, and Dask hands out arrays of both."""
    homes = (sys.modules.get(name) for name in ("dask.array", "dask.array.core"))
    return any(isinstance(value, getattr(home, "Array", ())) for home in homes)
