"""Recurrent passes and matrix products. This source is compiled once for each instruction set.

Callers have checked every shape. Unless said otherwise, arrays are aligned, contiguous float32.
"""
cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from rowband.engine._memory cimport Block, BlockCache
from rowband.engine._pool cimport recruit_again, run_parts
from rowband.engine.arrays cimport Form, acquire, address_of
from rowband.engine.atomics cimport atomic_get, atomic_swap
from rowband.engine.recurrent cimport layout, stepped
from rowband.engine.recurrent.backward cimport run_backward
from rowband.engine.recurrent.forward cimport run_forward
from rowband.engine.recurrent.layout cimport Pass, Sequence, Weights
from rowband.engine.recurrent.matrices cimport Whole, dense_part, pause_whole, stack_part
from rowband.engine.recurrent.product cimport Packed, panel_columns, product
from rowband.engine.recurrent.quantised cimport Factor
from rowband.engine.recurrent.rounded cimport round_packed, rounded_floats
from rowband.engine.recurrent.stepped cimport Stepping, run_steps
from rowband.engine.recurrent.watch cimport Watch, pack_watched
from rowband.engine.recurrent.weight_gradients cimport Targets, run_weight_gradients
from rowband.engine.simd cimport KERNEL_MODE, LANES, get_mode, has_vnni, set_mode
from rowband.engine.structs cimport Array, ceil_div, i64
from rowband.engine.system cimport nanoseconds

import numpy as np

from rowband.engine import _memory
from rowband.machine.limits import this_isa
from rowband.planner.recurrent import memory

cdef enum:
    PAUSE_NANOSECONDS = 40_000_000

has_vnni = this_isa().has_dot_products

cdef BlockCache workspaces = _memory.workspaces
cdef object ndarray = np.ndarray, FLOAT32 = np.dtype(np.float32)

CELLS = {
    "tanh": layout.TANH, "relu": layout.RELU, "identity": layout.IDENTITY, "lstm": layout.LSTM,
    "gru": layout.GRU,
}
FUNCTIONS = {
    "relu": stepped.RELU, "tanh": stepped.TANH, "sigmoid": stepped.SIGMOID,
    "affine": stepped.AFFINE, "leakyrelu": stepped.LEAKY_RELU,
    "thresholdedrelu": stepped.THRESHOLDED_RELU, "scaledtanh": stepped.SCALED_TANH,
    "hardsigmoid": stepped.HARD_SIGMOID, "elu": stepped.ELU, "softsign": stepped.SOFTSIGN,
    "softplus": stepped.SOFTPLUS,
}

if (memory.CHUNK_VECTORS, memory.GRADIENT_BLOCK) != (layout.CHUNK_VECTORS, layout.GRADIENT_BLOCK):
    raise ImportError("the planner and the recurrent kernels differ in their block sizes")


cdef struct Caller:
    # The calling thread, from `enter` to `leave`. Both need the GIL.
    Watch watch  # first, so that its address is the caller's
    uint64_t mode
    i64 next_pause  # 0 until the first look at the clock
    void* error  # a reference to what a signal's handler raised


cdef void check_signals(Caller* caller) noexcept:
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        Py_INCREF(error)
        caller.error = <void*>error
        atomic_swap(&caller.watch.stopped, 1)


cdef void pause(Watch* watch) noexcept nogil:
    cdef Caller* caller = <Caller*>watch
    if nanoseconds() < caller.next_pause or atomic_get(&watch.stopped):
        return
    if caller.next_pause:
        recruit_again()
        set_mode(caller.mode)
        with gil:
            check_signals(caller)
        set_mode(KERNEL_MODE)
    caller.next_pause = nanoseconds() + PAUSE_NANOSECONDS


cdef Watch* enter(Caller* caller) noexcept:
    caller.watch.stopped, caller.watch.pause, caller.next_pause = 0, pause, 0
    caller.mode = get_mode()
    set_mode(KERNEL_MODE)
    return &caller.watch


cdef void leave(Caller* caller) except *:
    set_mode(caller.mode)
    if caller.watch.stopped:
        error = <object>caller.error
        Py_DECREF(error)
        raise error


cdef Packed packed_shape(i64 depth, i64 columns) except *:
    cdef Packed shape
    shape.data, shape.first, shape.depth, shape.columns = NULL, 0, depth, columns
    shape.rounded, shape.pitch = NULL, memory.pitch(depth * panel_columns())
    return shape


@cython.final
cdef class Matrix:
    """A [depth, columns] matrix of any strides, packed to be the right side of products.

    If it `rounds`, it must be the transpose of a contiguous array.
    """

    cdef Packed packed
    cdef Block block, rounded

    def __init__(self, values, bint rounds=False):
        cdef const float* source = <const float*>address_of(values)
        cdef i64 term_stride = values.strides[0] // 4, column_stride = values.strides[1] // 4
        self.packed = packed_shape(values.shape[0], values.shape[1])
        self.block = _memory.weights.take(
            4 * self.packed.pitch * ceil_div(self.packed.columns, panel_columns())
        )
        self.packed.data = <float*>self.block.data
        cdef Caller caller
        cdef Watch* watch = enter(&caller)
        with nogil:
            pack_watched(source, term_stride, column_stride, self.packed, watch, True)
        leave(&caller)
        if rounds:
            self.rounded = _memory.weights.take(4 * rounded_floats(&self.packed))
            enter(&caller)
            with nogil:
                round_packed(&self.packed, source, <float*>self.rounded.data)
            leave(&caller)

    def multiply(self, left, out, i64 rows, i64 threads):
        """out = left * self, in float32."""
        cdef Whole whole
        cdef Caller caller
        whole.parts = threads
        whole.p = product(
            <const float*>address_of(left), self.packed.depth, rows, self.packed,
            <float*>address_of(out), self.packed.columns,
        )
        whole.watch = enter(&caller)
        with nogil:
            run_parts(dense_part, pause_whole, &whole, threads)
        leave(&caller)


def multiply_stacks(lefts, left_offsets, rights, right_offsets, out, i64 threads):
    """The stacks may have any strides. Offsets are int64, and count floats to each matrix."""
    cdef Packed right = packed_shape(rights.shape[-2], rights.shape[-1])
    cdef Whole whole
    cdef Caller caller
    whole.parts, whole.count = threads, len(left_offsets)
    whole.scratch_floats = right.pitch * ceil_div(right.columns, panel_columns())
    cdef Block scratch = workspaces.take(4 * threads * whole.scratch_floats)
    right.data = <float*>scratch.data
    whole.p = product(
        <const float*>address_of(lefts), lefts.strides[-2] // 4, lefts.shape[-2], right,
        <float*>address_of(out), right.columns,
    )
    whole.p.term_stride = lefts.strides[-1] // 4
    whole.rights = <const float*>address_of(rights)
    whole.right_term_stride = rights.strides[-2] // 4
    whole.right_column_stride = rights.strides[-1] // 4
    whole.left_offsets = <const i64*>address_of(left_offsets)
    whole.right_offsets = <const i64*>address_of(right_offsets)
    whole.watch = enter(&caller)
    with nogil:
        run_parts(stack_part, pause_whole, &whole, threads)
    leave(&caller)


cdef void place(Packed* target, Matrix matrix) noexcept:
    if matrix is not None:
        target[0] = matrix.packed


cdef void place_factor(Factor* target, factor) except *:
    place(&target.packed, factor.matrix)
    target.arithmetic, target.depth = factor.arithmetic, factor.depth
    target.scales = <const float*>address_of(factor.scales)
    target.totals = <const float*>address_of(factor.totals)
    target.offsets = <const float*>address_of(factor.offsets)


@cython.final
cdef class SteppedCell:
    """See recurrent/stepped.pxd. `functions` has each one's name and two numbers."""

    cdef Stepping stepping
    cdef tuple owners

    def __init__(self, cell, functions, factors, bias, candidate_bias, peepholes):
        cdef Stepping* s = &self.stepping
        self.owners = factors, bias, candidate_bias, peepholes
        place_factor(&s.inputs, factors[0])
        place_factor(&s.recurrent, factors[1])
        place_factor(&s.candidate, factors[-1])
        s.hidden, s.gates = s.recurrent.depth, s.inputs.packed.columns // s.recurrent.depth
        s.reset_after, s.couples_gates = cell.reset_after, cell.couples_gates
        s.clip = INFINITY if cell.clip is None else cell.clip
        for index, (name, a, b) in enumerate(functions):
            s.functions[index] = stepped.Function(FUNCTIONS[name], a, b)
        s.bias, s.peepholes = <const float*>address_of(bias), <const float*>address_of(peepholes)
        s.candidate_bias = <const float*>address_of(candidate_bias)

    def run(self, x, y, states, lengths, bint reverse, i64 input_threads, i64 threads):
        """From `x`, which is not empty, to `y`, whose rows may lie apart. The states change in
        place."""
        cdef Stepping s = self.stepping
        cdef Caller caller
        cdef i64 steps = len(x), y_stride = y.strides[1] // 4
        s.samples, s.lengths = x.shape[1], <const i64*>address_of(lengths)
        s.input_threads, s.threads = input_threads, threads
        s.state, s.cells = <float*>address_of(states[0]), <float*>address_of(states[-1])
        cdef i64 states_floats = s.samples * s.hidden, words = 0
        cdef i64 floats = ((steps + 1) * s.gates + 1) * states_floats
        if s.inputs.scales != NULL:
            words = s.samples * max(steps * s.inputs.packed.depth, s.recurrent.packed.depth) + LANES
        cdef Block scratch = workspaces.take(4 * (floats + words))
        s.left = <float*>scratch.data
        s.sums, s.words = s.left + states_floats, s.left + floats
        cdef const float* source = <const float*>address_of(x)
        cdef float* target = <float*>address_of(y)
        cdef float* input_sums = s.sums + s.gates * states_floats
        s.watch = enter(&caller)
        with nogil:
            run_steps(&s, source, input_sums, steps, reverse, target, y_stride)
        leave(&caller)


@cython.final
cdef class Stack:
    """The prepared weights of each direction of each layer, in the order of `Weights`."""

    cdef Weights* weights
    cdef list owners

    def __cinit__(self, list prepared):
        cdef Weights* each
        cdef i64 index
        self.owners = prepared
        self.weights = <Weights*>calloc(len(prepared), sizeof(Weights))
        if self.weights == NULL:
            raise MemoryError
        for index in range(len(prepared)):
            each, given = &self.weights[index], prepared[index]
            place(&each.inputs, given.inputs)
            place(&each.recurrent, given.recurrent)
            place(&each.second, given.second)
            each.input_bias = <const float*>address_of(given.input_bias)
            each.recurrent_bias = <const float*>address_of(given.recurrent_bias)
            each.second_bias = <const float*>address_of(given.second_bias)
            each.peepholes = <const float*>address_of(given.peepholes)

    def __dealloc__(self):
        free(self.weights)


cdef bint is_plain(array, tuple shape) except -1:
    cdef Py_buffer buffer
    cdef int axis
    if type(array) is not ndarray or array.dtype is not FLOAT32:
        return False
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef bint plain = buffer.ndim == len(shape) and PyBuffer_IsContiguous(&buffer, b"C")
    for axis in range(buffer.ndim):
        plain = plain and buffer.shape[axis] == <Py_ssize_t>shape[axis]
    PyBuffer_Release(&buffer)
    return plain


def are_plain(states, tuple h_shape, tuple c_shape):
    """Whether (h, c) can be used as they are. Asked in Python, this costs a tenth of a step."""
    if type(states) is not tuple or len(states) != 2 or not is_plain(states[0], h_shape):
        return False
    return c_shape is None or is_plain(states[1], c_shape)


@cython.final
cdef class _Call:
    """One pass's workspace, and the state of its calling thread."""

    cdef Pass work
    cdef Caller caller
    cdef Block workspace

    def __cinit__(self, Program program, lengths, order, Block reserve, Block gradients):
        self.work = program.work
        self.workspace = workspaces.take(4 * self.work.at.workspace_floats)
        self.work.workspace = <float*>self.workspace.data
        self.work.lengths = <const i64*>address_of(lengths)
        self.work.order = <const i64*>address_of(order)
        self.work.reserve = NULL if reserve is None else <float*>reserve.data
        self.work.gradients = NULL if gradients is None else <float*>gradients.data


@cython.final
cdef class Program:
    """A plan in the engine's terms. It is immutable, so any number of threads may run it.

    Its sequences are [sample][step][feature], or time-major, or packed as [row][1][feature].
    """

    cdef Pass work
    cdef bint packed, time_major

    def __init__(self, net, batch, split, offsets, bint packed, bint time_major):
        cdef layout.Sizes* sizes = &self.work.net
        sizes.cell = CELLS[net.cell] if net.reset_after else layout.GRU_RESET_BEFORE
        sizes.gates, sizes.layers, sizes.directions = net.gates, net.num_layers, net.directions
        sizes.inputs, sizes.hidden, sizes.state = net.input_size, net.hidden_size, net.state_size
        sizes.units = ceil_div(sizes.hidden, LANES)
        sizes.projected, sizes.reverse = net.proj_size > 0, net.reverse
        sizes.clip = INFINITY if net.clip is None else net.clip
        self.work.split, self.work.at = split._asdict(), offsets._asdict()
        self.work.pitch = memory.pitches(net, LANES)._asdict()
        self.work.steps, self.work.samples, self.work.rows = batch
        self.packed, self.time_major = packed, time_major

    cdef Sequence sequence_of(self, array) except *:
        cdef Py_buffer buffer
        cdef Sequence rows
        cdef Array* a = &rows.array
        a[0], rows.packed = acquire(array, &buffer, False, Form(False, False)), self.packed
        rows.first_row = 0
        PyBuffer_Release(&buffer)
        if self.time_major:
            a.channel_stride, a.row_stride = a.row_stride, a.channel_stride
        return rows

    def walk(
        self, Stack stack, source, target, lengths, order, tuple first, tuple last,
        Block reserve=None, Block gradients=None,
    ):
        """From x to y or, given a block for `gradients`, from dy to dx. There must be a row.

        `source` may have any real type and strides. `first` and `last` are the (h, c) that the
        walk starts from and ends with, or their gradients. `lengths` and `order` are int64 or
        None; see recurrent/layout.pxd.
        """
        cdef Sequence given = self.sequence_of(source), made = self.sequence_of(target)
        cdef _Call call = _Call.__new__(_Call, self, lengths, order, reserve, gradients)
        cdef Pass* work = &call.work
        work.weights = stack.weights
        work.first_state = <const float*>address_of(first[0])
        work.first_cells = <const float*>address_of(first[1])
        work.last_state, work.last_cells = <float*>address_of(last[0]), <float*>address_of(last[1])
        work.watch = enter(&call.caller)
        with nogil:
            if work.gradients == NULL:
                run_forward(work, given, made)
            else:
                run_backward(work, given, made)
        leave(&call.caller)

    def weight_gradients(self, Block reserve, Block gradients, list results):
        """`results` has a dict of arrays for each direction of each layer. There must be a row."""
        cdef _Call call = _Call.__new__(_Call, self, None, None, reserve, gradients)
        cdef Targets to
        cdef i64 index, directions = self.work.net.directions
        for index in range(len(results)):
            find = results[index].get
            to.weight_ih = <float*>address_of(find("weight_ih"))
            to.weight_hh = <float*>address_of(find("weight_hh"))
            to.weight_hr = <float*>address_of(find("weight_hr"))
            to.bias_ih = <float*>address_of(find("bias_ih"))
            to.bias_hh = <float*>address_of(find("bias_hh"))
            call.work.layer = index // directions
            call.work.watch = enter(&call.caller)
            with nogil:
                run_weight_gradients(&call.work, index % directions, &to)
            leave(&call.caller)
            PyErr_CheckSignals()
