"""What a module would give if rounding had settled its max pools' near-ties otherwise.

The largest value hardly changes then. Its index does, and so does all that follows from that.
"""

import functools
from collections.abc import Iterator
from typing import Any

from rowband._graph.values import Array
from rowband._importers.torch.samples import Sample, intercepting, sample_of, torch_package

_ROUNDING = 4e-6  # of a tensor's largest value
_DRAWS = 128  # enough for each of nine equal values to win, in thousands of windows


def _shaking(
    random: Any, pools: list[str], name: str, function: Any, given: Any, keywords: Any
) -> Any:
    if "max_pool" not in name or not name.endswith("with_indices") or not given:
        return function(*given, **keywords)
    pools.append(name)
    x, *others = given
    # Zeros, as a ReLU leaves them, are exact in any arithmetic.
    noise = torch_package().empty_like(x).normal_(generator=random) * (x != 0)
    return function(x + _ROUNDING * x.abs().max() * noise, *others, **keywords)


def with_ties_upset(sample: Sample) -> Iterator[list[Array]]:
    """None at all, if the module takes no indices."""
    for seed in range(_DRAWS) if sample.module is not None else ():
        random, pools = torch_package().Generator().manual_seed(seed), list[str]()
        with intercepting(functools.partial(_shaking, random, pools)):
            outputs = sample_of(sample.module, sample.inputs).outputs
        if not pools:
            return
        yield outputs
