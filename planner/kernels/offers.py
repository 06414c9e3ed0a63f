"""The methods that a convolution may choose from."""

from rowband.machine.isa import Isa
from rowband.planner.kernels.convolutions import (
    BLOCK_TERMS,
    Depthwise,
    Gemm,
    Planar,
    Stencil,
    Unfolded,
)
from rowband.planner.kernels.specs import (
    BYTES,
    FEWEST_SHORT_INPUTS,
    FLOATS,
    INTEGERS,
    INTERLEAVED,
    MOST_ROUNDED_TERMS,
    PLANAR,
    ROUNDED,
    StepSpec,
)
from rowband.planner.kernels.steps import Method
from rowband.planner.kernels.winograd import winograd_methods

_MOST_DEPTHWISE_ROWS = 64  # as in engine/kernels/depthwise.pxd
_MOST_DEPTHWISE_TAPS = 343
_MOST_STENCIL_ROWS = 8

# A window with so few outputs gains next to nothing by rounding, since its time goes to its
# transforms. Upscalers have hundreds of them in a row, whose errors would show on drawings.
MOST_NARROW_OUTPUTS = 64


def convolution_methods(spec: StepSpec, isa: Isa) -> list[Method]:
    """Each that can compute the step."""
    if known := spec.integers:
        of_bytes = isa.has_dot_products and (known.has_grid or known.zero_point is not None)
        direct = Unfolded(spec, isa, BYTES if of_bytes else INTEGERS)
        is_tiled = spec.window_taps > 1 and spec.input_channels >= FEWEST_SHORT_INPUTS
        return [direct, *(winograd_methods(spec, isa, INTEGERS) if is_tiled else ())]
    (rows, columns, lines), taps = spec.windows, spec.window_taps
    outputs, inputs = spec.shape.channels // spec.groups, spec.input_channels // spec.groups
    methods: list[Method] = [Gemm(spec, isa, INTERLEAVED, 1)]
    if inputs % 2 == 0 and 0 < outputs % isa.lanes <= isa.lanes // 2:
        methods.append(Gemm(spec, isa, INTERLEAVED, 2))
    if spec.input_channels <= isa.lanes or taps == 1:
        methods.append(Gemm(spec, isa, PLANAR, 1))
    if columns.stride <= 2:
        methods.append(Planar(spec, isa))
    is_small = rows.size * lines.size <= _MOST_DEPTHWISE_ROWS and taps <= _MOST_DEPTHWISE_TAPS
    if inputs == outputs == 1 and spec.groups > 1 and is_small:
        methods.append(Depthwise(spec, isa))
    if (
        inputs == 1
        and columns.stride <= 2
        and 0 < rows.size <= _MOST_STENCIL_ROWS
        and taps <= BLOCK_TERMS
    ):
        methods.append(Stencil(spec, isa))
    if not spec.direct_only:
        methods += winograd_methods(spec, isa, FLOATS)
    is_narrow = outputs <= MOST_NARROW_OUTPUTS and any([w.size > w.stride for w in spec.windows])
    if spec.may_round and isa.integer_share < 1 and inputs >= FEWEST_SHORT_INPUTS and not is_narrow:
        if not spec.direct_only:
            methods += winograd_methods(spec, isa, ROUNDED)
        if 0 < taps * inputs <= MOST_ROUNDED_TERMS:
            methods.append(Unfolded(spec, isa, ROUNDED))
    return methods
