"""Einstein's summation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import broadcast
from rowband._graph.ops.movement import reshape, transpose
from rowband._graph.ops.products import product
from rowband._graph.values import FLOAT32, Value, computed_by


def _as_product(terms: Sequence[str], result: str, inputs: Sequence[Value]) -> Value | None:
    """For two tensors whose letters are each a batch, a row, a term or a column of a product."""
    if len(terms) != 2 or any(x.dtype != FLOAT32 or x.is_empty for x in inputs):
        return None
    if any("." in term or len(set(term)) < len(term) for term in terms):
        return None
    first, second = (
        dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, inputs, strict=True)
    )
    shared = [letter for letter in first if letter in second]
    rows, columns = ([letter for letter in term if letter not in shared] for term in terms)
    if not {*rows, *columns} <= set(result) or any(first[c] != second[c] for c in shared):
        return None
    batch, summed = ([c for c in shared if (c in result) == kept] for kept in (True, False))
    sizes = first | second

    def matrices(place: int, *sides: list[str]) -> Value:
        x = transpose(inputs[place], map(terms[place].index, itertools.chain(batch, *sides)))
        merged = (math.prod(map(sizes.__getitem__, side)) for side in sides)
        return reshape(x, (*map(sizes.__getitem__, batch), *merged))

    y, letters = (
        product(matrices(0, rows, summed), matrices(1, summed, columns)),
        batch + rows + columns,
    )
    return transpose(reshape(y, map(sizes.__getitem__, letters)), map(letters.index, result))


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
    if (found := _as_product(terms.split(","), result, inputs)) is not None:
        return found
    shape = (size for letter in result for size in sizes.get(letter, ()))

    def function(*arrays: Any) -> Any:
        # The order of NumPy's sums follows the layout.
        contiguous = (np.asarray(array, order="C") for array in arrays)
        return np.array(np.einsum(equation, *contiguous, optimize=True), order="C")

    extra = 2 * sum(x.size_bytes for x in inputs)
    return computed_by("einsum", function, inputs, shape, inputs[0].dtype, extra_bytes=extra)
