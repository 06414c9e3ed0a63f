"""Sharing weights between the traces of a model, so that none is folded or reordered twice."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

_Made = TypeVar("_Made")
_SAMPLES = 32


def same_array(a: Any, b: Any) -> bool:
    if a is b or a is None or b is None:
        return a is b
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b, equal_nan=True)


def _fingerprint(array: Any) -> Hashable:
    return array is None or (array.shape, array.flat[:: array.size // _SAMPLES + 1].tobytes())


class _Entry:
    def __init__(self, arrays: Sequence[Any], made: Any) -> None:
        self.arrays, self.made = arrays, made


class Store:
    """One trace's. It finds what the model's other traces have made, for as long as they live."""

    def __init__(self, shared: "weakref.WeakValueDictionary[Hashable, Any]") -> None:
        self._shared, self._own = shared, list[_Entry]()

    def made_from(
        self, arrays: Sequence[Any], recipe: Hashable, make: Callable[[], _Made]
    ) -> _Made:
        """`recipe` is all else that the result depends on."""
        key: Hashable = recipe, *map(_fingerprint, arrays)
        while (entry := self._shared.get(key)) and not all(map(same_array, entry.arrays, arrays)):
            key = (key,)
        if entry is None:
            entry = self._shared[key] = _Entry(arrays, make())
        self._own.append(entry)
        made: _Made = entry.made
        return made
