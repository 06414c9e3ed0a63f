"""Caches that are safe across a fork."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class CachedProperty(Generic[T]):
    """Racing threads do the work twice and keep one result.

    Before Python 3.12, the one in functools holds a lock for the whole class while it works. A
    child that is forked meanwhile would wait for that lock for ever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class LRU(OrderedDict[K, T]):
    """It keeps the entries that were used last. Each of its operations on the dict is atomic, so
    threads need no lock, and none can be held at a fork."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def find(self, key: K) -> T | None:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def keep(self, key: K, value: T) -> T:
        self[key] = value
        while len(self) > self.most:
            with contextlib.suppress(KeyError):
                self.popitem(last=False)
        return value
