"""A cached property that is safe across a fork."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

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
