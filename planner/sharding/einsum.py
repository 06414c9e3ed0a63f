"""The one mechanism behind every rule: name the axes with letters, merge the splits, read them off.

The conventions are those of Paddle's auto-parallel rules.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair
from rowband.planner.sharding.mesh import WHOLE

UNSPLIT = "1"  # the letter of every axis that must stay whole


class Inference(NamedTuple):
    """What a rule found."""

    inputs: list[list[int]]  # the mappings that the inputs must be brought to
    output: list[int]
    partial: list[int]  # mesh dimensions along which the output's pieces must still be summed
    # For conv2d, the most (top, bottom) rows and (left, right) columns that a piece of the input
    # needs from its neighbours.
    halo: tuple[Pair, Pair] = ((0, 0), (0, 0))


class Notation(NamedTuple):
    """Such as (("mk", "kn"), "mn")."""

    inputs: tuple[str, ...]
    output: str

    def keeping_whole(self, letters: str) -> "Notation":
        table = str.maketrans(dict.fromkeys(letters, UNSPLIT))
        return Notation(
            tuple(axes.translate(table) for axes in self.inputs), self.output.translate(table)
        )

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


def _merge(notation: Notation, tensors: Iterable[tuple[str, Sequence[int]]]) -> dict[str, int]:
    """The mesh dimension of each split letter. The first letter seen with a dimension keeps it."""
    seen: dict[str, int] = {}
    for letters, mapping in tensors:
        for letter, dimension in zip(letters, mapping, strict=True):
            if dimension == WHOLE or letter == UNSPLIT:
                continue
            if seen.setdefault(letter, dimension) != dimension:
                raise GeometryError(
                    f"axis {letter} of {notation} is split by mesh dimensions {seen[letter]} and "
                    f"{dimension}; use the same one in every input, or -1"
                )
    keepers = {dimension: letter for letter, dimension in reversed(seen.items())}
    return {letter: dimension for dimension, letter in keepers.items()}


def _read_off(notation: Notation, splits: dict[str, int]) -> Inference:
    *inputs, output = (
        [splits.get(letter, WHOLE) for letter in letters]
        for letters in (*notation.inputs, notation.output)
    )
    summed = sorted(splits[letter] for letter in splits if letter not in notation.output)
    return Inference(inputs, output, summed)


def forward(notation: Notation, mappings: Sequence[Sequence[int]]) -> Inference:
    return _read_off(notation, _merge(notation, zip(notation.inputs, mappings, strict=True)))


def backward(notation: Notation, mapping: Sequence[int]) -> Inference:
    return _read_off(notation, _merge(notation, [(notation.output, mapping)]))
