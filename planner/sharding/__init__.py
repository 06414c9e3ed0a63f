"""How tensors are split over a mesh of workers or threads, and what it costs to change a split.

A mapping has an entry for each axis of a tensor: the mesh dimension that splits it, or -1.
"""

from rowband.planner.sharding.einsum import Inference
from rowband.planner.sharding.mesh import even_split
from rowband.planner.sharding.repartition import Repartition, repartitions
from rowband.planner.sharding.rules import infer_backward, infer_forward

__all__ = [
    "Inference",
    "Repartition",
    "even_split",
    "infer_backward",
    "infer_forward",
    "repartitions",
]
