"""The values whose last bit matters, since they are rounded or compared next.

Elsewhere a division by a constant becomes a product, and constants are merged. That would make
floor(49 / 49) zero.
"""

from collections.abc import Sequence

from rowband._graph.ops.elementwise import Binary, Cast, Mapped, Where
from rowband._graph.ops.movement import Move
from rowband._graph.ops.reductions import Reduce
from rowband._graph.values import Value


def before_thresholds(order: Sequence[Value]) -> set[Value]:
    """`order` has each value after its inputs. The search goes back through plain arithmetic."""
    found: set[Value] = set()
    for value in reversed(order):
        op = value.op
        jumps = isinstance(op, Mapped) or (isinstance(op, Cast) and value.dtype.kind != "f")
        if jumps or (value in found and isinstance(op, Binary | Cast | Move | Reduce | Where)):
            found.update(value.inputs)
    return found
