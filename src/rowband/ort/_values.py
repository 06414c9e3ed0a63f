"""Arrays as ONNX Runtime wraps them, and their binding to a session's inputs and outputs."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.values import Array
from rowband._importers.onnx.file import onnx_package
from rowband.ort import _errors


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise _errors.NotImplemented(f"the device {device_type!r} is not available; use 'cpu'")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type, or ONNX's number for it."""
    if isinstance(element_type, int):
        element_type = onnx_package().helper.tensor_dtype_to_np_dtype(element_type)
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype


class OrtValue:
    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """It shares a contiguous array's memory."""
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        name = self._array.dtype.name
        return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(name, name) })"

    def element_type(self) -> int:
        return int(onnx_package().helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        given, own = np.asarray(data), self._array
        if (given.size, given.dtype) != (own.size, own.dtype):
            raise _errors.InvalidArgument(
                f"{given.dtype} of shape {given.shape} does not fit {own.dtype} of {own.shape}"
            )
        own[...] = given.reshape(own.shape)


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


def _can_take(target: OrtValue, array: Array) -> bool:
    return (target.numpy().shape, target.numpy().dtype) == (array.shape, array.dtype)


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None until a run makes the array
        self._fixed: set[str] = set()  # the outputs whose memory is the caller's

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
            self._fixed.discard(name)
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, _at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._fixed.add(name)

    def _run(self, run_options: Any) -> None:
        """An array that an earlier run made is written again, for whoever holds it."""
        if not self._outputs:
            raise _errors.BindingError("no output is bound")
        try:
            arrays = self._session.run(list(self._outputs), self._inputs, run_options)
        except _errors.InvalidArgument as error:
            raise _errors.BindingError(str(error)) from None
        results = list(zip(self._outputs.items(), arrays, strict=True))
        for (name, target), array in results:
            if target and name in self._fixed and not _can_take(target, array):
                raise _errors.BindingError(
                    f"the output {name!r} is {array.dtype} of shape {list(array.shape)}, but is "
                    f"bound to {target.numpy().dtype} of shape {target.shape()}"
                )
        for (name, target), array in results:
            if target and _can_take(target, array):
                target.update_inplace(array)
            else:
                self._outputs[name] = OrtValue(array)

    def get_outputs(self) -> list[OrtValue]:
        return [each for each in self._outputs.values() if each]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [each.numpy().copy() for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._fixed = {}, set()

    def synchronize_inputs(self) -> None:
        """The CPU's memory needs none."""

    synchronize_outputs = synchronize_inputs
