"""Random numbers."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rowband._graph.values import Op, Value
from rowband.machine.records import record


class Unrepeatable(Op):
    """It may give another result each time. So it is never folded, and runs once in a call."""

    in_numpy = False


class Stream:
    """One operator's draws. With a seed they differ from call to call, but not between loads."""

    def __init__(self, seed: Sequence[int] | None) -> None:
        self._seed, self._draws = seed, itertools.count()

    def generator(self) -> "np.random.Generator":
        """Each draw has its own, so that threads share no lock and forks no state."""
        seed = None if self._seed is None else [*self._seed, next(self._draws)]
        return np.random.default_rng(seed)


@record
class Random(Unrepeatable):
    draw: Callable[..., Any]  # from a generator, the result's shape and the inputs' arrays
    stream: Stream
    shape: tuple[int, ...]
    extra_bytes: int

    def compute(self, *arrays: Any) -> Any:
        return self.draw(self.stream.generator(), self.shape, *arrays)

    def scratch_bytes(self, value: Value) -> int:
        return self.extra_bytes


def drawn(
    draw: Callable[..., Any],
    stream: Stream,
    shape: Iterable[int],
    dtype: Any,
    inputs: Sequence[Value] = (),
    extra_bytes: int = 0,
) -> Value:
    shape = tuple(shape)
    return Value(Random(draw, stream, shape, extra_bytes), tuple(inputs), shape, np.dtype(dtype))
