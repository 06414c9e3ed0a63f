"""A plan lowered to flat arrays of structs, with its weights attached."""
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free

from rowband.engine cimport structs as s
from rowband.engine.structs cimport Activation, Operand, Step, View, X, Y

from rowband.planner.buffers import STEP_STATE_BYTES

ACTIVATIONS = {
    "clip": s.CLIP, "leaky_relu": s.LEAKY_RELU, "prelu": s.PRELU, "sigmoid": s.SIGMOID,
    "tanh": s.TANH, "silu": s.SILU, "gelu": s.GELU, "gelu_tanh": s.GELU_TANH,
    "hard_sigmoid": s.HARD_SIGMOID, "hard_swish": s.HARD_SWISH, "c_function": s.C_FUNCTION,
    "numpy_function": s.NUMPY_FUNCTION, "mish": s.MISH, "elu": s.ELU, "exp": s.EXP, "abs": s.ABS,
    "square": s.SQUARE, "reciprocal": s.RECIPROCAL, "sqrt": s.SQRT, "log": s.LOG, "erf": s.ERF,
    "softplus": s.SOFTPLUS, "power": s.POWER,
}
MODES = {
    "": s.PLAIN, "constant": s.CONSTANT, "reflect": s.REFLECT, "replicate": s.REPLICATE,
    "add": s.ADD, "subtract": s.SUBTRACT, "multiply": s.MULTIPLY, "sum": s.SUM,
    "mean_with_padding": s.MEAN_WITH_PADDING, "mean_of_pixels": s.MEAN_OF_PIXELS,
    "half_pixel": s.HALF_PIXEL, "align_corners": s.ALIGN_CORNERS, "divide": s.DIVIDE,
    "maximum": s.MAXIMUM, "minimum": s.MINIMUM, "softmax": s.SOFTMAX, "log_softmax": s.LOG_SOFTMAX,
    "standardise": s.STANDARDISE,
}

if sizeof(View) > STEP_STATE_BYTES:
    raise ImportError("the planner reserves too little for the state of a step")


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* data = calloc(count + 1, size)
    if data == NULL:
        raise MemoryError
    return data


cdef const float* attach(Program program, block) except? NULL:
    if block is None:
        return NULL
    program.buffers.append(block)
    return <const float*><size_t>block.address


cdef void lower_activation(Program program, Step* step, planned, attached) except *:
    cdef Activation* a = &step.activation
    a.kind, a.low, a.high = s.CLIP, -INFINITY, INFINITY
    if planned is None:
        return
    a.kind, a.low, a.high = ACTIVATIONS[planned.kind], planned.low, planned.high
    a.slope, a.offset = planned.slope, planned.offset
    a.slopes = attach(program, attached.slopes)
    a.function = <float (*)(float) noexcept nogil>attach(program, attached.c_function)
    program.functions[<size_t>step] = attached.function


cdef void lower_geometry(Step* step, planned, share, int axis) except *:
    cdef i64 i
    window, grid = planned.windows[axis], planned.grids[axis]
    step.axis[axis].extent = planned.shape[1 + axis]
    step.axis[axis].period, step.axis[axis].phase = grid.period, grid.phase
    step.axis[axis].share_num, step.axis[axis].share_den = share.numerator, share.denominator
    step.window[axis] = window._asdict()
    for i in range(step.input_count):
        step.inputs[i].reach[axis] = planned.inputs[i].reaches[axis]._asdict()


cdef void lower_step(Program program, Step* step, scheduled, attached, kernels) except *:
    cdef i64 i
    planned = scheduled.step
    step.kernel = <Kernel><size_t>kernels.addresses[planned.kernel]
    step.inputs = <Operand*>zeroed(len(planned.inputs), sizeof(Operand))
    step.input_count = len(planned.inputs)
    for i in range(step.input_count):
        step.inputs[i].step = planned.inputs[i].source
    lower_geometry(step, planned, scheduled.shares[Y], Y)
    lower_geometry(step, planned, scheduled.shares[X], X)
    step.channels, step.input_channels = planned.shape.channels, planned.input_channels
    step.groups = planned.groups
    step.buffer = scheduled.buffer._asdict()
    step.planar = planned.layout == "planar"
    step.is_load, step.is_store = planned.kernel == "load", planned.kernel == "store"
    step.by_channels, step.has_residual = scheduled.by_channels, planned.has_residual
    step.mode, step.fill = MODES[planned.mode], planned.fill
    step.array, step.home = scheduled.array, scheduled.home
    step.tile, step.panel_channels = planned.method.tile, planned.method.panel_channels
    step.block_sites, step.block_terms = scheduled.block_sites, planned.method.block_terms
    step.fold = planned.method.fold
    step.weights = attach(program, attached.weights)
    step.raw_weights = attach(program, attached.raw_weights)
    step.bias = attach(program, attached.bias)
    lower_activation(program, step, planned.activation, attached)


cdef void lower_stage(Program program, Stage* stage, planned, attachments, kernels) except *:
    cdef i64 i
    stage.steps = <Step*>zeroed(len(planned.steps), sizeof(Step))
    stage.step_count = len(planned.steps)
    stage.extent[Y], stage.extent[X] = planned.extent
    layout, lane = planned.layout, planned.lane
    stage.piece[Y], stage.piece[X] = layout.piece_rows, layout.strip_columns
    stage.band_rows, stage.lanes, stage.team = layout.band_rows, layout.lanes, layout.team
    stage.offset, stage.lane_bytes = planned.offset, lane.total_bytes
    stage.zeros_offset, stage.zeros_bytes = lane.zeros_offset, lane.zeros_bytes
    stage.scratch_offset, stage.scratch_bytes = lane.scratch_offset, lane.scratch_bytes
    for i in range(stage.step_count):
        lower_step(program, &stage.steps[i], planned.steps[i], attachments[i], kernels)
        if kernels.scratch_bytes(<size_t>&stage.steps[i]) > stage.scratch_bytes:
            raise SystemError(f"the plan has too little scratch for {planned.steps[i].step.name}")


cdef void lower_stored(Stored* stored, planned) except *:
    stored.offset = planned.offset
    (
        stored.array.image_stride, stored.array.channel_stride,
        stored.array.row_stride, stored.array.pixel_stride,
    ) = planned.strides
    stored.array.element = s.EXACT_SUM if planned.is_sum else s.FLOAT32
    stored.array.plain = stored.array.padded = not planned.is_sum


cdef class Program:
    """Immutable, so any number of threads may run it at once.

    Array slots are the inputs, then the outputs, then the stored images. `attachments` holds the
    weights of each step of each stage.
    """

    def __init__(self, schedule, request, i64 argument_count, attachments, kernels):
        cdef i64 i
        self.functions, self.buffers = {}, []
        self.argument_count = argument_count
        self.images, self.pass_images = request.images, schedule.pass_images
        self.workspace_bytes, self.lanes = schedule.arena_bytes, kernels.lanes
        self.channels_last = request.channels_last
        self.load = <Kernel><size_t>kernels.addresses["load"]
        self.store = <Kernel><size_t>kernels.addresses["store"]
        self.stored = <Stored*>zeroed(len(schedule.stored), sizeof(Stored))
        self.stored_count = len(schedule.stored)
        for i in range(self.stored_count):
            lower_stored(&self.stored[i], schedule.stored[i])
        self.stages = <Stage*>zeroed(len(schedule.stages), sizeof(Stage))
        self.stage_count = len(schedule.stages)
        for i in range(self.stage_count):
            lower_stage(self, &self.stages[i], schedule.stages[i], attachments[i], kernels)

    def __dealloc__(self):
        cdef i64 stage, step
        for stage in range(self.stage_count):
            for step in range(self.stages[stage].step_count):
                free(self.stages[stage].steps[step].inputs)
            free(self.stages[stage].steps)
        free(self.stages)
        free(self.stored)
