"""Matrix products, in float32 on the recurrent engine's kernel. Ctrl-C stops any of them.

Callers have checked that the shapes agree.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowband._calls.allocation import FLOAT32, new_result
from rowband._calls.requests import conditions
from rowband.engine.kernel_set import kernels, recurrence_kernels
from rowband.engine.weights import Floats

# NumPy sees no signal during an operation, so long ones are cut into pieces of a tenth of a second.
_COPIED_ELEMENTS = 1 << 23
_BLAS_TERMS = 1 << 31
_LOOP_TERMS = 1 << 25  # for the types that NumPy multiplies in a plain loop


def _halves(array: NDArray[Any], axis: int) -> list[NDArray[Any]]:
    return np.array_split(array, 2, axis)


def _copy(source: NDArray[Any], target: Floats) -> None:
    if source.size <= _COPIED_ELEMENTS:
        target[...] = source
        return
    axis = int(np.argmax(source.shape))
    for pair in zip(_halves(source, axis), _halves(target, axis), strict=True):
        _copy(*pair)


def plain(array: NDArray[Any], order: Any = "K") -> Floats:
    """Aligned float32, copied only if need be."""
    flags = array.flags
    if array.dtype is FLOAT32 and flags.aligned and (order == "K" or flags.c_contiguous):
        return array
    copy = np.empty_like(array, FLOAT32, order)
    _copy(array, copy)
    return copy


@functools.lru_cache(256)
def threads_for(rows: int, depth: int, columns: int, ceiling: int | None) -> int:
    from rowband.planner.recurrent.pricing import product_threads

    under = conditions(ceiling)
    threads = min(under.threads, under.machine.cores)
    return product_threads(rows, depth * math.ceil(columns / kernels.lanes), threads, under.costs)


def _times_matrix(x: NDArray[Any], matrix: NDArray[Any], threads: int | None) -> Floats:
    rows, (depth, columns) = math.prod(x.shape[:-1]), matrix.shape
    y = new_result((*x.shape[:-1], columns), 4 * rows * columns)
    if y.size:
        packed = recurrence_kernels().Matrix(plain(matrix))
        packed.multiply(plain(x, "C"), y, rows, threads_for(rows, depth, columns, threads))
    return y


def _offsets(stack: Floats, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Floats from the start of a stack to each of its matrices, broadcast to `shape`."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(stack.shape[:-2], stack.strides[:-2], strict=True):
        offsets = offsets[..., None] + np.arange(size) * (stride // 4)
    return np.broadcast_to(offsets, shape).flatten()


def matmul(a: NDArray[Any], b: NDArray[Any], threads: int | None = None) -> Floats:
    """As NumPy's, in float32."""
    if b.ndim == 1:
        return matmul(a, b[:, None], threads)[..., 0]
    if b.ndim == 2:
        return _times_matrix(a, b, threads)
    if a.ndim == 1:
        return matmul(a[None], b, threads)[..., 0, :]
    a, b, stacked = plain(a), plain(b), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, count = (*stacked, a.shape[-2], b.shape[-1]), math.prod(stacked)
    y = new_result(shape, 4 * math.prod(shape))
    if y.size:
        parts = min(threads_for(count * a.shape[-2], *b.shape[-2:], threads), count)
        recurrence_kernels().multiply_stacks(
            a, _offsets(a, stacked), b, _offsets(b, stacked), y, parts
        )
    return y


def _multiply_in_pieces(a: NDArray[Any], b: NDArray[Any], y: NDArray[Any], terms: int) -> None:
    """The three have one shape of stack. Only the result is cut, so each sum stays whole."""
    if y.size * a.shape[-1] <= terms or y.size <= 1:
        np.matmul(a, b, out=y)
        return
    stacked = [axis for axis in range(y.ndim - 2) if y.shape[axis] > 1]
    axis = stacked[0] if stacked else y.ndim - 1 - (y.shape[-2] >= y.shape[-1])
    lefts = [a, a] if axis == y.ndim - 1 else _halves(a, axis)
    rights = [b, b] if axis == y.ndim - 2 else _halves(b, axis)
    for left, right, half in zip(lefts, rights, _halves(y, axis), strict=True):
        _multiply_in_pieces(left, right, half, terms)


def numpy_matmul(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """NumPy's own, in any type, for matrices and their stacks."""
    dtype = np.result_type(a, b)
    terms = _BLAS_TERMS if dtype.char in "fd" else _LOOP_TERMS
    if a.size * b.size <= terms:
        return np.matmul(a, b)  # type: ignore[no-any-return]
    stacked = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = np.empty((*stacked, a.shape[-2], b.shape[-1]), dtype)
    a, b = (np.broadcast_to(each, (*stacked, *each.shape[-2:])) for each in (a, b))
    _multiply_in_pieces(a, b, y, terms)
    return y
