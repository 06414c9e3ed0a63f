"""The plan of an operator that is computed on whole arrays, and not on bands."""

from typing import NamedTuple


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

    @property
    def scratch_bytes(self) -> int:
        return 0

    @property
    def layer_by_layer_bytes(self) -> int:
        return self.workspace_bytes

    @property
    def binding_limit(self) -> str:
        return self.algorithm
