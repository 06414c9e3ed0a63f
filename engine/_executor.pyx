"""Runs a program: rectangles of a stage, in pieces, band by band, step by step.

Only the calling thread ever takes the GIL: between steps and between the turns of a long one, for
signals, progress and NumPy activations. A stage with a NumPy activation has one team, which that
thread drives.
"""
cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, getenv
from libc.string cimport memset

from rowband.engine cimport bands
from rowband.engine._memory cimport Block, BlockCache
from rowband.engine._pool cimport recruit_again, run_parts
from rowband.engine._program cimport Program, Stored
from rowband.engine.arrays cimport Form, acquire
from rowband.engine.atomics cimport atomic_add, atomic_get, atomic_swap
from rowband.engine.balance cimport MOST_PARTS, Balance, Report, begin_balance, leads, learn
from rowband.engine.bands cimport Stage
from rowband.engine.simd cimport KERNEL_MODE, get_mode, set_mode
from rowband.engine.structs cimport (
    EXACT_SUM, NUMPY_FUNCTION, WHOLE, Array, Job, Kernel, Step, View, X, Y, Z, ceil_div,
    element_at, i64, window_taps,
)
from rowband.engine.system cimport nanoseconds

import os

import numpy as np

from rowband.engine._memory import workspaces
from rowband.engine.scratch import ScratchError

cdef enum:
    PAUSE_NANOSECONDS = 40_000_000  # between pauses: taking the GIL can cost milliseconds
    NUMPY_ELEMENTS = 32768  # handed to a NumPy activation at once, so its temporaries stay small
    TURN_TERMS = 1 << 30  # summed by a thread before it looks up: a fraction of a second
    BY_PYTHON = 1  # reasons to stop
    BY_BOUNDS = 2  # a negative one is the errno of the scratch file


cdef struct Work:
    # One rectangle of one stage, for some images.
    const Stage* stage
    const Array* arrays
    char* workspace
    i64 lanes  # of a vector
    i64 first_image, images
    i64 start[2]
    i64 end[2]
    i64 next_piece, pixels_done, stopped
    i64 next_pause
    uint64_t caller_mode
    void* run


cdef struct Team:
    Work* work
    char* memory
    View* views
    bint on_caller
    i64 turns  # in which each thread takes its part of the job
    Job job
    Balance balance
    Report* reports  # of each part


cdef void pause(void* context) noexcept nogil:
    cdef Work* work = <Work*>context
    if nanoseconds() < work.next_pause or atomic_get(&work.stopped):
        return
    recruit_again()
    set_mode(work.caller_mode)
    with gil:
        (<Run>work.run).pause()
    set_mode(KERNEL_MODE)
    work.next_pause = nanoseconds() + PAUSE_NANOSECONDS


cdef void compute_part(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Team* team = <const Team*>context
    cdef const Stage* stage = team.work.stage
    cdef Job job = team.job
    cdef i64 rows = job.bottom - job.top, first = 0, length = WHOLE, turn
    cdef Report* report = &team.reports[part]
    job.done, report.done = &report.done, 0
    if job.parts > 1:
        first, report.nanoseconds = team.balance.cuts[part], nanoseconds()
        length = team.balance.cuts[part + 1] - first
    job.scratch = team.memory + stage.scratch_offset + part * stage.scratch_bytes
    if not job.step.is_store and not job.out.in_place:
        bands.zero_margins(
            job.step, job.out,
            job.top + rows * part // job.parts, job.top + rows * (part + 1) // job.parts,
        )
    if job.left >= job.right:
        return
    job.parts *= team.turns
    for turn in range(team.turns):
        if turn:
            if on_caller and team.on_caller:
                pause(team.work)
            if atomic_get(&team.work.stopped):
                return
        job.cuts[0] = first + length * turn // team.turns
        job.cuts[1] = first + length * (turn + 1) // team.turns
        job.step.kernel(&job)
    if stage.team_size > 1:
        report.nanoseconds = nanoseconds() - report.nanoseconds
        if part and on_caller:
            report.done = 0


cdef void pause_team(void* context) noexcept nogil:
    cdef const Team* team = <const Team*>context
    if team.on_caller:
        pause(team.work)


cdef inline i64 count_turns(const Job* job, i64 lanes) noexcept nogil:
    """With large windows or deep sums, one band of one step can take many seconds."""
    cdef const Step* step = job.step
    cdef double terms = window_taps(step)
    terms *= (job.bottom - job.top) * (job.right - job.left) * (step.channels + lanes)
    if step.input_channels:
        terms *= <double>step.input_channels / step.groups
    if terms < TURN_TERMS or step.is_store:
        return 1
    cdef i64 turns = 1 + <i64>(terms / TURN_TERMS / job.parts), tiles
    if not step.tile[X]:
        return turns
    # A tile saves most of its terms, and every block of tiles takes a pass over the weights.
    tiles = (job.bottom - job.top) * (job.right - job.left)
    tiles //= step.tile[Y] * step.tile[X] * step.tile[Z]
    return max(min(turns // 4, tiles // (2 * step.block_sites * job.parts)), 1)


cdef inline const Array* backing_of(const Work* work, const Step* step) noexcept nogil:
    return &work.arrays[step.backing] if step.backing >= 0 else NULL


cdef void advance(Team* team, i64 index) noexcept nogil:
    """Bring one step to its goal."""
    cdef Work* work = team.work
    cdef const Step* step = &work.stage.steps[index]
    cdef View* view = &team.views[index]
    cdef Job* job = &team.job
    job.step = step
    job.out = &team.views[step.inputs[0].step] if step.is_store else view
    job.array = &work.arrays[step.array] if step.array >= 0 else NULL
    job.top, job.bottom = view.done, view.goal
    job.first_column, job.last_column = view.span[X].start, view.span[X].end
    job.left, job.right = job.first_column * view.length, job.last_column * view.length
    if not step.is_store and not bands.place_rows(
        step, view, team.memory, backing_of(work, step), job.image, job.parts
    ):
        atomic_swap(&work.stopped, BY_BOUNDS)
        return
    view.done = view.goal
    if job.out.in_place and (step.is_store or step.is_load):
        return
    team.turns = count_turns(job, work.lanes)
    run_parts(compute_part, pause_team, team, job.parts)
    if atomic_get(&work.stopped):
        return
    if job.parts > 1 and job.left < job.right:
        learn(&team.balance, team.reports)
    if step.activation.kind == NUMPY_FUNCTION and job.left < job.right:
        set_mode(work.caller_mode)
        with gil:
            (<Run>work.run).activate(job)
        set_mode(KERNEL_MODE)


cdef void compute_piece(Team* team, const i64* start, const i64* end) noexcept nogil:
    cdef Work* work = team.work
    cdef const Stage* stage = work.stage
    cdef View* views = team.views
    cdef const Array* array
    cdef i64 rows = stage.band_rows, index, reached = start[Y], band_end = end[Y], started
    cdef i64* spent
    for index in range(stage.step_count):
        array = backing_of(work, &stage.steps[index])
        views[index].in_place = (
            array != NULL and bands.fits_in_place(&stage.steps[index], array, work.lanes)
        )
    while True:
        bands.find_spans(stage, views, Y, start[Y], end[Y])
        bands.find_spans(stage, views, X, start[X], end[X])
        if not bands.withdraw_overlaps(stage, views):
            break
    for index in range(stage.step_count):
        array = backing_of(work, &stage.steps[index])
        if not bands.open_view(stage, &stage.steps[index], &views[index], team.memory, array):
            atomic_swap(&work.stopped, BY_BOUNDS)
    if rows:
        # Early steps lead the stores, so the first bands lie above the piece.
        band_end = (start[Y] // rows + 1) * rows
        while bands.set_goals(stage, views, band_end - rows):
            band_end -= rows
    while reached < end[Y]:
        bands.set_goals(stage, views, band_end)
        for index in range(stage.step_count):
            if atomic_get(&work.stopped):
                return
            if views[index].goal > views[index].done:
                spent = stage.steps[index].nanoseconds
                started = nanoseconds() if spent != NULL else 0
                advance(team, index)
                if spent != NULL:
                    atomic_add(spent, nanoseconds() - started)
                if team.on_caller:
                    pause(work)
        for index in range(stage.step_count):
            bands.drop_rows(&views[index])
        if band_end > reached:
            atomic_add(&work.pixels_done, (min(band_end, end[Y]) - reached) * (end[X] - start[X]))
            reached = band_end
        band_end += rows


cdef void drive_team(void* context, i64 number, bint on_caller) noexcept nogil:
    """Take pieces until none is left. Pieces are the cells of a lattice, clipped to the work."""
    cdef Work* work = <Work*>context
    cdef const Stage* stage = work.stage
    cdef i64 first[2]
    cdef i64 count[2]
    cdef i64 start[2]
    cdef i64 end[2]
    cdef i64 piece, cell
    cdef int axis
    cdef bint zeroed = False
    cdef Team team
    cdef Report reports[MOST_PARTS]
    team.reports = reports
    if stage.team_size > 1:
        begin_balance(&team.balance, stage.team_size)
    team.work, team.on_caller = work, on_caller
    team.memory = work.workspace + stage.offset + number * stage.team_bytes
    team.views = <View*>team.memory
    team.job.steps, team.job.views, team.job.parts = stage.steps, team.views, stage.team_size
    for axis in range(2):
        first[axis] = work.start[axis] // stage.piece[axis]
        count[axis] = ceil_div(work.end[axis], stage.piece[axis]) - first[axis]
    while not atomic_get(&work.stopped):
        piece = atomic_add(&work.next_piece, 1)
        if piece >= work.images * count[Y] * count[X]:
            return
        if not zeroed:
            memset(team.memory + stage.zeros_offset, 0, stage.zeros_bytes)
            zeroed = True
        for axis in range(X, Y - 1, -1):
            cell = first[axis] + piece % count[axis]
            piece //= count[axis]
            start[axis] = max(cell * stage.piece[axis], work.start[axis])
            end[axis] = min((cell + 1) * stage.piece[axis], work.end[axis])
        team.job.image = work.first_image + piece
        compute_piece(&team, start, end)


@cython.final
cdef class Run:
    """One call's workspace and arrays. `on_pause` is given the pixels done, summed over stages.

    `file` is the descriptor of the scratch file, if the program keeps images in one.
    """

    cdef Program program
    cdef Block workspace
    cdef Array* arrays
    cdef Py_buffer* buffers
    cdef Work work
    cdef object on_pause, error

    def __cinit__(self, Program program, on_pause=None, int file=-1):
        cdef i64 arguments = program.argument_count, slots = arguments + program.stored_count, i
        cdef Array* array
        self.program, self.on_pause = program, on_pause
        self.buffers = <Py_buffer*>calloc(1, arguments * sizeof(Py_buffer) + slots * sizeof(Array))
        if self.buffers == NULL:
            raise MemoryError
        self.arrays = <Array*>(self.buffers + arguments)
        self.workspace = (<BlockCache>workspaces).take(program.workspace_bytes)
        for i in range(program.stored_count):
            array = &self.arrays[arguments + i]
            array[0] = program.stored[i].array
            if program.stored[i].in_file:
                array.file, array.stopped = file, &self.work.stopped
            else:
                array.data = self.workspace.data + program.stored[i].offset
        self.work.arrays, self.work.workspace = self.arrays, self.workspace.data
        self.work.lanes, self.work.run = program.lanes, <void*>self
        if on_pause is None:
            self.work.next_pause = nanoseconds() + PAUSE_NANOSECONDS

    def __dealloc__(self):
        cdef i64 slot
        if self.buffers != NULL:
            for slot in range(<Py_buffer*>self.arrays - self.buffers):
                PyBuffer_Release(&self.buffers[slot])
            free(self.buffers)

    cpdef bind(self, i64 slot, array, bint writable, i64 image=0, i64 top=0, i64 left=0):
        """Give a slot its array: the whole of it, or a window that starts at (image, top, left)."""
        cdef Array* bound = &self.arrays[slot]
        PyBuffer_Release(&self.buffers[slot])
        bound[0] = acquire(array, &self.buffers[slot], writable, self.program.form)
        bound.origin = -(
            image * bound.image_stride + top * bound.row_stride + left * bound.line_stride
        )

    def unbind(self, i64 slot):
        """Let go of a window, so that it and the next need not be in memory together."""
        PyBuffer_Release(&self.buffers[slot])

    cpdef begin_stage(self, i64 number, i64 first_image):
        """Point the stored images that a stage writes at this pass, and clear its sums."""
        cdef const Stage* stage = &self.program.stages[number]
        cdef Array* array
        cdef const Stored* stored
        cdef i64 i
        for i in range(stage.step_count):
            if stage.steps[i].is_store and stage.steps[i].array >= self.program.argument_count:
                array = &self.arrays[stage.steps[i].array]
                stored = &self.program.stored[stage.steps[i].array - self.program.argument_count]
                array.origin = stored.offset * stored.in_file - first_image * array.image_stride
                if array.element == EXACT_SUM:
                    memset(array.data, 0, self.program.pass_images * array.image_stride)

    cpdef compute(
        self, i64 number, i64 first_image, i64 images, i64 top, i64 bottom, i64 left, i64 right
    ):
        """Compute a rectangle of a stage. The bound windows must hold all that it reads."""
        cdef Work* work = &self.work
        work.stage = &self.program.stages[number]
        work.first_image, work.images, work.next_piece = first_image, images, 0
        work.start[Y], work.end[Y], work.start[X], work.end[X] = top, bottom, left, right
        with nogil:
            work.caller_mode = get_mode()
            set_mode(KERNEL_MODE)
            run_parts(drive_team, pause, work, work.stage.teams)
            set_mode(work.caller_mode)
        if work.stopped == BY_BOUNDS:
            raise SystemError("a band exceeds the buffer that was planned for it")
        if work.stopped < 0:
            raise ScratchError(-work.stopped, os.strerror(-work.stopped))
        if work.stopped:
            try:
                raise self.error
            finally:
                self.error = None

    cdef void stop(self, error) noexcept:
        self.error = error
        atomic_swap(&self.work.stopped, BY_PYTHON)

    cdef void pause(self) noexcept:
        try:
            PyErr_CheckSignals()
            if self.on_pause is not None:
                self.on_pause(atomic_get(&self.work.pixels_done))
        except BaseException as error:
            self.stop(error)

    cdef void activate(self, const Job* whole) noexcept:
        """Pass what a job wrote through its NumPy activation, as copies that it may keep."""
        cdef Job job = whole[0]
        cdef Step step = whole.step[0]
        cdef i64 columns = min(whole.right - whole.left, max(1, NUMPY_ELEMENTS // step.channels))
        cdef i64 rows = max(1, NUMPY_ELEMENTS // (step.channels * columns)), top, left
        step.by_channels = False
        job.step, job.parts = &step, 1
        try:
            function = self.program.functions[<size_t>whole.step]
            for top in range(whole.top, whole.bottom, rows):
                for left in range(whole.left, whole.right, columns):
                    job.top, job.bottom = top, min(top + rows, whole.bottom)
                    job.left, job.right = left, min(left + columns, whole.right)
                    values = np.empty(
                        (step.channels, job.bottom - top, job.right - left), np.float32
                    )
                    exchange(self.program.store, job, values)
                    exchange(self.program.load, job, function(values))
        except BaseException as error:
            self.stop(error)


cdef void exchange(Kernel kernel, Job job, values) except *:
    """Load or store a job's rectangle, with `values` as its CHW array."""
    cdef Py_buffer buffer
    cdef Array array = acquire(values, &buffer, False, Form(False, False))
    array.line_stride = job.out.length * array.pixel_stride
    array.origin = array.data - element_at(&array, 0, 0, job.top, job.left)
    job.array = &array
    kernel(&job)
    PyBuffer_Release(&buffer)


def run_whole(Program program, inputs, outputs, on_pause=None, int file=-1):
    """Run every stage on arrays that are in memory, and that the caller has checked."""
    cdef Run run = Run.__new__(Run, program, on_pause, file)
    cdef i64 slot = 0, first = 0, number
    cdef const Stage* stage
    for array in inputs:
        run.bind(slot, array, False)
        slot += 1
    for array in outputs:
        run.bind(slot, array, True)
        slot += 1
    while first < program.images:
        for number in range(program.stage_count):
            stage = &program.stages[number]
            run.begin_stage(number, first)
            run.compute(
                number, first, min(program.pass_images, program.images - first),
                0, stage.extent[Y], 0, stage.extent[X],
            )
        first += program.pass_images


def assume_leads(values):
    """Let this thread's teams start from these leads, as if they had learnt them."""
    cdef i64 part
    for part in range(MOST_PARTS):
        leads[part] = values[part] if part < len(values) else 0


def precision_variable():
    """ROWBAND_PRECISION. Every call reads it, and `os.environ` would take a microsecond."""
    cdef const char* value = getenv("ROWBAND_PRECISION")
    return b"" if value == NULL else <bytes>value


cdef object ARRAY = np.ndarray, FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)


cpdef exact_key(tuple arguments):
    """Equal for arguments that pass the same checks, with arrays of floats known by their shapes.
    None for any other kind: True and 1.0 equal 1, yet are refused."""
    cdef list key = []
    for each in arguments:
        kind = type(each)
        if kind is tuple:
            each = exact_key(each)
            if each is None:
                return None
        elif kind is ARRAY and (each.dtype is FLOAT32 or each.dtype is FLOAT64):
            each = ARRAY, each.shape
        elif kind is not int and kind is not str and each is not None:
            return None
        key.append(each)
    return tuple(key)
