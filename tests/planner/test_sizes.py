"""What is worked out under a trace holds at every size that passes its guards."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from rowband.planner.sizes import (
    Trace,
    derived,
    evaluated,
    exact_quotient,
    pinned,
    resolved,
    size_in,
)

FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, max, min),
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else a,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: a if a <= b else -b,
    lambda a, b: derived(max, a, b),
    lambda a, b: int(a) - b,
]
LEAVES = st.sampled_from("hw") | st.integers(-4, 9)
FORMULAS = st.recursive(
    LEAVES, lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner), max_leaves=8
)


def computed(formula, height, width):
    if isinstance(formula, tuple):
        return formula[0](*(computed(each, height, width) for each in formula[1:]))
    return {"h": height, "w": width}.get(formula, formula)


def traced(function, *sizes):
    with Trace(sizes) as trace:
        return function(*map(size_in, range(len(sizes)))), trace.tape


@given(st.lists(FORMULAS, min_size=10, max_size=10), st.integers(1, 12), st.integers(1, 12))
def test_a_trace_agrees_with_plain_integers(formulas, height, width):
    for formula in formulas:
        result, guards = traced(lambda *sizes, f=formula: computed(f, *sizes), height, width)
        assert evaluated(guards, [height, width]) is not None
        for sizes in ((h, w) for h in range(1, 13) for w in range(1, 13, 3)):
            if (slots := evaluated(guards, sizes)) is not None:
                assert resolved(result, slots) == computed(formula, *sizes)


def test_arithmetic_ties_a_trace_to_no_size():
    result, guards = traced(lambda h, w: ((h + 2 - 3) // 2 + 1) * w, 10, 20)
    assert resolved(result, evaluated(guards, [1001, 7])) == 501 * 7


def test_a_decision_ties_it_to_the_sizes_that_decide_alike():
    _, guards = traced(lambda h: bool(h % 8 == 0 and h > 16), 32)
    assert [h for h in range(50) if evaluated(guards, [h])] == [24, 32, 40, 48]
    _, guards = traced(pinned, 32)
    assert [h for h in range(50) if evaluated(guards, [h])] == [32]


def test_exact_quotients():
    assert traced(lambda h, w: exact_quotient(6 * h * w + 2 * w, 2 * w) == 3 * h + 1, 4, 6)[0]
    assert traced(lambda h, w: exact_quotient(h * w, 2 * w), 4, 6)[0] is None
