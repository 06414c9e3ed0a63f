"""Whether Python code in a torch module reads the values of its input.

Tracing keeps what such code saw in the example: a branch on `x.max() > 1`, or `x.std().item()`.
No comparison at other sizes would show that.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from rowband._importers.torch.samples import intercepting, tensors_in

_TESTS = frozenset({"__bool__", "__contains__", "is_nonzero", "equal", "allclose"})
_READS = _TESTS | {"item", "tolist", "numpy", "__array__", "__int__", "__float__"}

# Their results take nothing but a shape or a type from their first argument.
_BLANKS = frozenset(
    form.format(kind)
    for form in ("new_{}", "{}_like")
    for kind in ("zeros", "ones", "full", "empty")
)


def _run(module: Any, inputs: Sequence[Any], reads: list[str], negated: int | None) -> None:
    """It notes each read of a tensor that follows from the inputs, and negates one of them."""
    given = [x.clone() for x in inputs]
    following = {id(x): weakref.ref(x) for x in given}
    opposed: list[Any] = []  # the tensor of the negated test, which may be tested again

    def follows(x: Any) -> bool:
        return id(x) in following and following[id(x)]() is x

    def call(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        sources = tensors_in([arguments[name in _BLANKS :], keywords])
        if not any(map(follows, sources)):
            return result
        if name in _READS:
            reads.append(name)
            opposed.extend(sources[:1] * (len(reads) - 1 == negated))
            return not result if any(sources[0] is x for x in opposed) else result
        changed = arguments[0] if name == "__setitem__" else result
        following.update({id(x): weakref.ref(x) for x in tensors_in(changed)})
        return result

    with intercepting(call):
        module(*given)


def reading_of_values(module: Any, inputs: Sequence[Any]) -> str | None:
    """The first function by which it reads them, other than for a check that raises if it fails."""
    reads: list[str] = []
    _run(module, inputs, reads, None)
    for number, name in enumerate(reads):
        if name not in _TESTS:
            return name
        with contextlib.suppress(Exception):  # whatever the module raises for a failed check
            _run(module, inputs, [], number)
            return name
    return None
