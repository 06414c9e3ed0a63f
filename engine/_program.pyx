"""A plan lowered to flat arrays of structs, with its weights attached."""
cimport cython
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free

from rowband.engine cimport structs as s
from rowband.engine.arrays cimport address_of as data_of
from rowband.engine.structs cimport Activation, Operand, Step, View, X, Y, Z
from rowband.planner.kernels.steps cimport Footprint, Link
from rowband.planner.kernels.steps cimport Step as PlannedStep
from rowband.planner.schedule.bands cimport Track
from rowband.planner.schedule.buffers cimport Buffer, StoredImage
from rowband.planner.schedule.pricing cimport StepModel
from rowband.planner.schedule.search cimport Outcome
from rowband.planner.schedule.tuning cimport Stage as PlannedStage

import numpy as np

from rowband.planner.schedule.buffers import STEP_STATE_BYTES

ACTIVATIONS = {
    "clip": s.CLIP, "leaky_relu": s.LEAKY_RELU, "prelu": s.PRELU, "sigmoid": s.SIGMOID,
    "tanh": s.TANH, "silu": s.SILU, "gelu": s.GELU, "gelu_tanh": s.GELU_TANH,
    "hard_sigmoid": s.HARD_SIGMOID, "hard_swish": s.HARD_SWISH, "c_function": s.C_FUNCTION,
    "numpy_function": s.NUMPY_FUNCTION, "mish": s.MISH, "elu": s.ELU, "exp": s.EXP, "abs": s.ABS,
    "square": s.SQUARE, "reciprocal": s.RECIPROCAL, "sqrt": s.SQRT, "log": s.LOG, "erf": s.ERF,
    "softplus": s.SOFTPLUS, "power": s.POWER, "floor": s.FLOOR, "ceil": s.CEIL, "round": s.ROUND,
    "truncate": s.TRUNCATE, "quotient": s.QUOTIENT, "nearest": s.NEAREST, "quantise": s.QUANTISE,
    "requantise": s.REQUANTISE, "sin": s.SIN, "cos": s.COS,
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


cdef const float* address_of(held) except? NULL:
    return NULL if held is None else <const float*><size_t>held.address


cdef void lower_activation(Activation* a, planned, attached) except *:
    a.kind, a.low, a.high = s.CLIP, -INFINITY, INFINITY
    if planned is None:
        return
    a.kind, a.low, a.high = ACTIVATIONS[planned.kind], planned.low, planned.high
    a.slope, a.offset = planned.slope, planned.offset
    a.scale, a.shift = planned.scale, planned.shift
    a.slopes = address_of(attached.slopes)
    a.function = <float (*)(float) noexcept nogil>address_of(attached.c_function)


@cython.final
cdef class Prototype:
    """A step but for its sizes and its place in a stage. It keeps alive what it points at."""

    cdef Step step
    cdef object attached
    cdef i64 (*scratch_bytes)(const Step*) noexcept nogil

    def __init__(self, PlannedStep planned, attached, kernels):
        cdef Step* step = &self.step
        cdef i64 i
        method, spec, self.attached = planned.method, planned.spec, attached
        self.scratch_bytes = <i64 (*)(const Step*) noexcept nogil><size_t>kernels.scratch_bytes
        step.kernel = <Kernel><size_t>kernels.addresses[method.name]
        step.input_channels, step.depth = spec.input_channels, method.depth
        for i, channel in enumerate(spec.first_channels):
            step.first_channels[i] = channel
        step.groups, step.has_residual, step.mode = spec.groups, spec.has_residual, MODES[spec.mode]
        step.planar, step.is_load, step.is_store = method.planar, method.is_load, method.is_store
        step.tile, step.taps = method.tiles, method.taps
        step.block_terms, step.fold = method.block_terms, method.fold
        step.arithmetic = <s.Arithmetic>method.arithmetic
        step.panel_channels = method.panel_channels
        step.weights, step.bias = address_of(attached.weights), address_of(attached.bias)
        step.raw_weights = address_of(attached.raw_weights)
        step.coherence = address_of(attached.coherence)
        step.shifts, step.totals = address_of(attached.shifts), address_of(attached.totals)
        step.offsets, step.residual_scale = address_of(attached.offsets), spec.residual_scale
        step.takes_scale = spec.integers is not None and spec.integers.takes_scale
        lower_activation(&step.rounding, spec.rounding, attached)
        lower_activation(&step.activation, spec.activation, attached)


cdef void lower_window(s.Window* window, Footprint footprint) noexcept:
    window.size, window.stride = footprint.size, footprint.stride
    window.dilation = footprint.dilation
    window.before, window.after = footprint.before, footprint.after


cdef void lower_geometry(Step* step, Footprint footprint, Track track, int axis) except *:
    cdef s.Axis* along = &step.axis[axis]
    cdef s.Reach* reach
    cdef Link link
    cdef i64 i
    along.extent, along.period, along.phase = track.extent, track.period, track.phase
    along.share_num, along.share_den = track.num, track.den
    lower_window(&step.window[axis], footprint)
    for i in range(step.input_count):
        link, reach = footprint.links[i], &step.inputs[i].reach[axis]
        reach.num, reach.den, reach.low, reach.high = link.num, link.den, link.low, link.high


cdef void lower_buffer(s.Buffer* buffer, Buffer planned) noexcept:
    buffer.pixel_stride, buffer.channel_stride = planned.pixel_stride, planned.channel_stride
    buffer.row_stride, buffer.columns = planned.row_stride, planned.columns
    buffer.band_offset, buffer.band_rows = planned.band_offset, planned.band_rows
    buffer.ring_offset, buffer.ring_rows = planned.ring_offset, planned.ring_rows
    buffer.table_offset, buffer.slot_rows = planned.table_offset, planned.slot_rows


cdef void lower_stage(Stage* stage, PlannedStage planned, i64 offset) noexcept:
    model, tiling, memory = planned.model, planned.tiling, planned.memory
    stage.extent[Y], stage.extent[X] = model.rows.extent, model.columns.extent
    stage.piece[Y], stage.piece[X] = tiling.piece_rows, tiling.strip_columns
    stage.band_rows = tiling.band_rows
    stage.teams, stage.team_size = tiling.teams, tiling.team_size
    stage.offset, stage.team_bytes = offset, memory.total_bytes
    stage.zeros_offset, stage.zeros_bytes = memory.zeros_offset, memory.zeros_bytes
    stage.scratch_offset, stage.scratch_bytes = memory.scratch_offset, memory.scratch_bytes


cdef void lower_steps(
    Program program, Stage* stage, PlannedStage planned, dict slots, dict prototypes, prototype_of
) except *:
    cdef list steps = planned.model.steps
    cdef PlannedStep own
    cdef StepModel model
    cdef Prototype prototype
    cdef Operand* operands
    cdef Step* step
    cdef i64 i, k, count = 0
    for own in steps:
        count += len(own.sources)
    cdef i64 size_bytes = len(steps) * sizeof(Step) + count * sizeof(Operand)
    stage.steps, stage.step_count = <Step*>zeroed(size_bytes, 1), len(steps)
    program.size_bytes += size_bytes
    operands = <Operand*>(stage.steps + stage.step_count)
    for i in range(stage.step_count):
        step, own, model = &stage.steps[i], steps[i], planned.model.models[i]
        prototype = prototypes.get(own.method) or prototype_of(own)
        program.prototypes.append(prototype)
        step[0] = prototype.step
        step.inputs, step.input_count = operands, len(own.sources)
        operands += step.input_count
        for k in range(step.input_count):
            step.inputs[k].step = own.sources[k]
        step.channels, step.fill = own.channels, own.fill
        lower_geometry(step, own.rows, planned.model.rows.tracks[i], Y)
        lower_geometry(step, own.columns, planned.model.columns.tracks[i], X)
        lower_window(&step.window[Z], own.lines)
        step.axis[Z].extent, step.last_axis = own.length, Z if own.has_lines else X
        lower_buffer(&step.buffer, planned.memory.buffers[i])
        step.by_channels, step.block_sites = planned.price.by_channels[i], model.effort.block_sites
        step.array = step.backing = -1
        if step.is_load or step.is_store:
            step.array = slots[own.image]
        elif own.lookup >= 0:
            step.array = slots[own.lookup]
        if model.backing >= 0:
            step.backing = slots[(<PlannedStep>steps[model.backing]).image]
        if step.activation.kind == s.NUMPY_FUNCTION:
            program.functions[<size_t>step] = prototype.attached.function
        if prototype.scratch_bytes(step) > stage.scratch_bytes:
            raise SystemError(f"the plan has too little scratch for {own.name}")


cdef void lower_stored(Stored* stored, StoredImage planned) noexcept:
    cdef s.Array* array = &stored.array
    stored.offset, stored.in_file = planned.offset, planned.in_file
    array.height, array.width, array.length = planned.height, planned.width, planned.length
    array.image_stride, array.channel_stride = planned.image_stride, planned.channel_stride
    array.row_stride, array.pixel_stride = planned.row_stride, planned.pixel_stride
    array.line_stride = array.length * array.pixel_stride
    array.element = s.EXACT_SUM if planned.is_sum else s.FLOAT32
    array.plain = array.padded = not planned.is_sum


cdef class Program:
    """Immutable, so any number of threads may run it at once.

    Array slots are the inputs, then the outputs, then the stored images. A step's prototype is in
    `prototypes`, by its method, or else `prototype_of` gives it.
    """

    def __init__(self, schedule, dict prototypes, prototype_of, kernels):
        cdef Outcome outcome = schedule.outcome
        cdef dict slots = schedule.slots
        cdef PlannedStage planned
        cdef Stage* stage
        cdef i64 i
        self.functions, self.prototypes = {}, []
        self.argument_count = len(slots) - len(outcome.stored)
        self.images, self.pass_images = schedule.request.images, outcome.pass_images
        self.lanes, self.form.channels_last = kernels.lanes, schedule.request.channels_last
        self.form.is_volume = schedule.request.is_volume
        self.load = <Kernel><size_t>kernels.addresses["load"]
        self.store = <Kernel><size_t>kernels.addresses["store"]
        self.stored = <Stored*>zeroed(len(outcome.stored), sizeof(Stored))
        self.stored_count = len(outcome.stored)
        for i, image in enumerate(outcome.stored.values()):
            lower_stored(&self.stored[i], image)
        self.stages = <Stage*>zeroed(len(outcome.stages), sizeof(Stage))
        self.stage_count = len(outcome.stages)
        for i, planned in enumerate(outcome.stages):
            stage = &self.stages[i]
            lower_stage(stage, planned, outcome.tops[i])
            lower_steps(self, stage, planned, slots, prototypes, prototype_of)
            self.pixels += self.images * stage.extent[Y] * stage.extent[X]
            self.workspace_bytes = max(
                self.workspace_bytes, stage.offset + stage.teams * stage.team_bytes
            )

    def start_timing(self):
        """Before its first run. For each stage, an array to which its steps' nanoseconds are added,
        by every team."""
        cdef i64 stage, i
        cdef list arrays = []
        for stage in range(self.stage_count):
            arrays.append(np.zeros(self.stages[stage].step_count, np.int64))
            for i in range(self.stages[stage].step_count):
                self.stages[stage].steps[i].nanoseconds = <i64*>data_of(arrays[stage]) + i
        self.prototypes.append(arrays)
        return arrays

    def __dealloc__(self):
        cdef i64 stage
        for stage in range(self.stage_count):
            free(self.stages[stage].steps)
        free(self.stages)
        free(self.stored)
