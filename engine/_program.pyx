"""A plan lowered to flat arrays of structs, with its weights attached."""
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free

from rowband.engine cimport structs as s
from rowband.engine.structs cimport Activation, Operand, Step, View, X, Y

from rowband.planner.schedule.buffers import STEP_STATE_BYTES

ACTIVATIONS = {
    "clip": s.CLIP, "leaky_relu": s.LEAKY_RELU, "prelu": s.PRELU, "sigmoid": s.SIGMOID,
    "tanh": s.TANH, "silu": s.SILU, "gelu": s.GELU, "gelu_tanh": s.GELU_TANH,
    "hard_sigmoid": s.HARD_SIGMOID, "hard_swish": s.HARD_SWISH, "c_function": s.C_FUNCTION,
    "numpy_function": s.NUMPY_FUNCTION, "mish": s.MISH, "elu": s.ELU, "exp": s.EXP, "abs": s.ABS,
    "square": s.SQUARE, "reciprocal": s.RECIPROCAL, "sqrt": s.SQRT, "log": s.LOG, "erf": s.ERF,
    "softplus": s.SOFTPLUS, "power": s.POWER, "floor": s.FLOOR, "ceil": s.CEIL, "round": s.ROUND,
    "truncate": s.TRUNCATE, "quotient": s.QUOTIENT, "nearest": s.NEAREST, "quantise": s.QUANTISE,
}
MODES = {
    "": s.PLAIN, "constant": s.CONSTANT, "reflect": s.REFLECT, "replicate": s.REPLICATE,
    "add": s.ADD, "subtract": s.SUBTRACT, "multiply": s.MULTIPLY, "sum": s.SUM,
    "mean_with_padding": s.MEAN_WITH_PADDING, "mean_of_pixels": s.MEAN_OF_PIXELS,
    "half_pixel": s.HALF_PIXEL, "align_corners": s.ALIGN_CORNERS, "divide": s.DIVIDE,
    "maximum": s.MAXIMUM, "minimum": s.MINIMUM, "softmax": s.SOFTMAX, "log_softmax": s.LOG_SOFTMAX,
    "standardise": s.STANDARDISE, "argmax": s.ARGMAX, "less": s.LESS, "less_equal": s.LESS_EQUAL,
    "equal": s.EQUAL,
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
    a.scale, a.shift = planned.scale, planned.shift
    a.slopes = attach(program, attached.slopes)
    a.function = <float (*)(float) noexcept nogil>attach(program, attached.c_function)
    if a.kind == s.NUMPY_FUNCTION:
        program.functions[<size_t>step] = attached.function


cdef void lower_geometry(Step* step, footprint, track, int axis) except *:
    cdef s.Axis* along = &step.axis[axis]
    cdef s.Window* window = &step.window[axis]
    cdef s.Reach* reach
    cdef i64 i
    along.extent, along.period, along.phase = track.extent, track.period, track.phase
    along.share_num, along.share_den = track.num, track.den
    window.size, window.stride = footprint.size, footprint.stride
    window.dilation = footprint.dilation
    window.before, window.after = footprint.before, footprint.after
    for i, link in enumerate(<list>footprint.links):
        reach = &step.inputs[i].reach[axis]
        reach.num, reach.den, reach.low, reach.high = link.num, link.den, link.low, link.high


cdef void lower_buffer(s.Buffer* buffer, planned) except *:
    buffer.pixel_stride, buffer.channel_stride = planned.pixel_stride, planned.channel_stride
    buffer.row_stride, buffer.columns = planned.row_stride, planned.columns
    buffer.band_offset, buffer.band_rows = planned.band_offset, planned.band_rows
    buffer.ring_offset, buffer.ring_rows = planned.ring_offset, planned.ring_rows
    buffer.table_offset, buffer.slot_rows = planned.table_offset, planned.slot_rows


cdef void lower_step(Program program, Step* step, planned, attached, dict addresses) except *:
    cdef i64 i
    cdef list sources = planned.sources
    method, spec = planned.method, planned.spec
    step.kernel = <Kernel><size_t>addresses[method.name]
    step.inputs = <Operand*>zeroed(len(sources), sizeof(Operand))
    step.input_count = len(sources)
    for i in range(step.input_count):
        step.inputs[i].step = sources[i]
    step.channels, step.input_channels = planned.channels, spec.input_channels
    step.depth = method.depth
    for i, channel in enumerate(spec.first_channels):
        step.first_channels[i] = channel
    step.groups, step.has_residual = spec.groups, spec.has_residual
    step.planar, step.is_load, step.is_store = method.planar, method.is_load, method.is_store
    step.mode, step.fill = MODES[spec.mode], planned.fill
    step.tile[Y], step.tile[X] = method.tile_rows, method.tile
    step.taps[Y], step.taps[X] = method.row_taps, method.taps
    step.block_terms, step.fold = method.block_terms, method.fold
    step.arithmetic, step.panel_channels = method.arithmetic, method.panel_channels
    step.weights = attach(program, attached.weights)
    step.raw_weights = attach(program, attached.raw_weights)
    step.bias, step.coherence = attach(program, attached.bias), attached.coherence
    lower_activation(program, step, spec.activation, attached)


cdef void lower_stage(Stage* stage, planned, i64 offset) except *:
    model, tiling, memory = planned.model, planned.tiling, planned.memory
    stage.steps = <Step*>zeroed(len(model.steps), sizeof(Step))
    stage.step_count = len(model.steps)
    stage.extent[Y], stage.extent[X] = model.rows.extent, model.columns.extent
    stage.piece[Y], stage.piece[X] = tiling.piece_rows, tiling.strip_columns
    stage.band_rows = tiling.band_rows
    stage.teams, stage.team_size = tiling.teams, tiling.team_size
    stage.offset, stage.team_bytes = offset, memory.total_bytes
    stage.zeros_offset, stage.zeros_bytes = memory.zeros_offset, memory.zeros_bytes
    stage.scratch_offset, stage.scratch_bytes = memory.scratch_offset, memory.scratch_bytes


cdef void lower_steps(
    Program program, Stage* stage, planned, dict slots, dict attachments, attach_step, kernels
) except *:
    cdef list steps = planned.model.steps, models = planned.model.models
    cdef list rows = planned.model.rows.tracks, columns = planned.model.columns.tracks
    cdef list buffers = planned.memory.buffers, by_channels = planned.price.by_channels
    cdef dict addresses = kernels.addresses
    cdef Step* step
    cdef i64 i, backing
    for i in range(stage.step_count):
        step, own, model = &stage.steps[i], steps[i], models[i]
        lower_step(program, step, own, attachments.get(own.method) or attach_step(own), addresses)
        lower_geometry(step, own.rows, rows[i], Y)
        lower_geometry(step, own.columns, columns[i], X)
        lower_buffer(&step.buffer, buffers[i])
        step.by_channels, step.block_sites = by_channels[i], model.effort.block_sites
        step.array = step.backing = -1
        if step.is_load or step.is_store:
            step.array = slots[own.image]
        elif own.lookup >= 0:
            step.array = slots[own.lookup]
        backing = model.backing
        if backing >= 0:
            step.backing = slots[steps[backing].image]
        if step.block_sites and kernels.scratch_bytes(<size_t>step) > stage.scratch_bytes:
            raise SystemError(f"the plan has too little scratch for {own.name}")


cdef void lower_stored(Stored* stored, planned) except *:
    cdef s.Array* array = &stored.array
    stored.offset, stored.in_file = planned.offset, planned.in_file
    array.height, array.width = planned.height, planned.width
    array.image_stride, array.channel_stride = planned.image_stride, planned.channel_stride
    array.row_stride, array.pixel_stride = planned.row_stride, planned.pixel_stride
    array.element = s.EXACT_SUM if planned.is_sum else s.FLOAT32
    array.plain = array.padded = not planned.is_sum


cdef class Program:
    """Immutable, so any number of threads may run it at once.

    Array slots are the inputs, then the outputs, then the stored images. A step's weights are in
    `attachments`, by its method, or else `attach_step` gives them.
    """

    def __init__(self, schedule, dict attachments, attach_step, kernels):
        cdef i64 i
        outcome, slots = schedule.outcome, schedule.slots
        self.functions, self.buffers = {}, []
        self.argument_count = len(slots) - len(outcome.stored)
        self.images, self.pass_images = schedule.request.images, outcome.pass_images
        self.workspace_bytes, self.lanes = schedule.arena_bytes, kernels.lanes
        self.channels_last = schedule.request.channels_last
        self.load = <Kernel><size_t>kernels.addresses["load"]
        self.store = <Kernel><size_t>kernels.addresses["store"]
        self.stored = <Stored*>zeroed(len(outcome.stored), sizeof(Stored))
        self.stored_count = len(outcome.stored)
        for i, image in enumerate(outcome.stored.values()):
            lower_stored(&self.stored[i], image)
        self.stages = <Stage*>zeroed(len(outcome.stages), sizeof(Stage))
        self.stage_count = len(outcome.stages)
        for i, stage in enumerate(outcome.stages):
            lower_stage(&self.stages[i], stage, outcome.tops[i])
            lower_steps(self, &self.stages[i], stage, slots, attachments, attach_step, kernels)

    def __dealloc__(self):
        cdef i64 stage, step
        for stage in range(self.stage_count):
            for step in range(self.stages[stage].step_count):
                free(self.stages[stage].steps[step].inputs)
            free(self.stages[stage].steps)
        free(self.stages)
        free(self.stored)
