"""Einstein's summation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import broadcast
from rowband._graph.values import Value, computed_by


def einsum(equation: str, inputs: Sequence[Value]) -> Value:
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Sizes] = {}
    for term, x in zip(terms.split(","), inputs, strict=True):
        rest = x.shape
        for letter in term:
            count = x.rank - len(term) + 1 if letter == "." else 1
            sizes[letter], rest = broadcast([sizes.get(letter, ()), rest[:count]]), rest[count:]
    if not arrow:
        result = "".join(c for c in sorted(sizes) if c == "." or terms.count(c) == 1)
    # On one element of each, NumPy checks the equation.
    np.einsum(equation, *(np.zeros((1,) * x.rank) for x in inputs))
    shape = (size for letter in result for size in sizes.get(letter, ()))

    def function(*arrays: Any) -> Any:
        # The order of NumPy's sums follows the layout.
        contiguous = (np.asarray(array, order="C") for array in arrays)
        return np.array(np.einsum(equation, *contiguous, optimize=True), order="C")

    extra = 2 * sum(x.size_bytes for x in inputs)
    return computed_by("einsum", function, inputs, shape, inputs[0].dtype, extra_bytes=extra)
