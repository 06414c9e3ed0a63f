"""The plan of an operator that is computed on whole arrays, and not on bands."""

from typing import NamedTuple

from rowband.planner.costs import Costs

# What NumPy takes for each element of an operator's largest array, beyond moving the bytes, in the
# price of a value that is moved on its own. By the operator's label.
_ELEMENT_MOVES = {
    label: moves
    for moves, labels in {
        0: "add subtract multiply divide maximum minimum clip abs square concat pad cast expand "
        "slice floor ceil round less greater equal triangle item",
        0.7: "sum mean max min prod take sign copy",
        2: "argmax argmin sin cos fft",
        6: "cumsum scatter",
        20: "remainder power arctanh arcsinh arccosh erf",
        40: "sort",
    }.items()
    for label in labels.split()
} | {"grid sample": 80, "deformable convolution": 200, "roi align": 250}
_USUAL_ELEMENT_MOVES = 3


def numpy_seconds(label: str, elements: int, moved_bytes: int, costs: Costs) -> float:
    moves = _ELEMENT_MOVES.get(label, _USUAL_ELEMENT_MOVES)
    return costs.call + moved_bytes * costs.memory_byte + elements * moves * costs.move_element


class WholePlan(NamedTuple):
    name: str
    algorithm: str
    shape: tuple[int, ...]
    result_bytes: int
    workspace_bytes: int
    predicted_seconds: float
    memory_limit: int
    threads: int = 1
    weight_bytes: int = 0
    precision: str = "float32"  # of its products, as a report names it
    streamed: bool = False  # whether it may meet arrays that are read or written by slices
    scratch_bytes: int = 0
    lacked_disk: bool = False
    blended_bytes: int = 0  # of sliding windows: all their scores, were those whole

    @property
    def layer_by_layer_bytes(self) -> int:
        return self.workspace_bytes + self.blended_bytes

    @property
    def binding_limit(self) -> str:
        return self.algorithm
