"""Convolutions of any geometry, and each method that the planner is offered for them."""

from hypothesis import assume
from hypothesis import strategies as st
from scaffold import only_methods

from rowband.planner.kernels.specs import FLOATS, ROUNDED

CHANNELS = st.sampled_from([8, 9, 15, 16, 17, 24, 33, 48, 65])
KINDS = {
    "winograd": (FLOATS, "winograd", 5e-5),
    "rounded winograd": (ROUNDED, "winograd", 2e-3),
    "rounded gemm": (ROUNDED, "unfolded", 2e-3),
}


@st.composite
def problems(draw, fewest_inputs=8):
    size = draw(st.sampled_from([1, 2, 3, 3, 4, 5, 6, 7, 9, 11]))
    rows = draw(st.sampled_from([size, size, size, 1, 3]))
    stride = draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (2, 2), (3, 3), (1, 2), (2, 1)]))
    dilation = draw(st.sampled_from([(1, 1), (2, 3)])) if stride == (1, 1) else (1, 1)
    groups, inputs = draw(st.sampled_from([1, 1, 1, 2])), draw(CHANNELS | st.just(fewest_inputs))
    outputs = draw(CHANNELS) if groups == 1 else 16
    inputs = min(inputs, 17) if size > 5 else inputs
    height, width = (
        (taps - 1) * spacing + draw(st.integers(1, most))
        for taps, spacing, most in zip((rows, size), dilation, (30, 70), strict=True)
    )
    padding = draw(
        st.sampled_from([((0, 0), (0, 0)), ((rows // 2,) * 2, (size // 2,) * 2), ((0, 3), (2, 0))])
    )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (1, groups * inputs, height, width), (groups * outputs, inputs, rows, size), options


@st.composite
def volume_problems(draw, fewest_inputs=8):
    sizes = [(3, 3, 3)] * 4 + [
        (1, 3, 3),
        (3, 3, 1),
        (3, 1, 1),
        (1, 1, 1),
        (2, 2, 2),
        (3, 5, 4),
        (5, 5, 5),
    ]
    size = draw(st.sampled_from(sizes))
    stride = draw(st.sampled_from([(1, 1, 1)] * 3 + [(2, 2, 2), (1, 2, 2), (2, 2, 1), (1, 1, 3)]))
    dilation = draw(st.sampled_from([(1, 1, 1), (2, 1, 3)])) if max(stride) == 1 else (1, 1, 1)
    groups, inputs = draw(st.sampled_from([1, 1, 1, 2])), draw(CHANNELS | st.just(fewest_inputs))
    outputs = draw(CHANNELS) if groups == 1 else 16
    inputs = min(inputs, 17) if max(size) > 3 else inputs
    extents = [
        (taps - 1) * spacing + draw(st.integers(1, most))
        for taps, spacing, most in zip(size, dilation, (10, 18, 14), strict=True)
    ]
    halves = tuple((taps // 2,) * 2 for taps in size)
    padding = draw(st.sampled_from([((0, 0),) * 3, halves, ((0, 3), (2, 0), (1, 2))]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (1, groups * inputs, *extents), (groups * outputs, inputs, *size), options


def one_of(kind, number=0, assuming=False):
    def choose(offered):
        own = [each for each in offered if (each.arithmetic, each.name) == KINDS[kind][:2]]
        if assuming:
            assume(own)
        return [own[number % len(own)]]

    return only_methods(choose)
