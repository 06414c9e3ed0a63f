from rowband.engine.arrays cimport Form
from rowband.engine.bands cimport Stage
from rowband.engine.structs cimport Array, Kernel, i64


cdef struct Stored:
    # An image that one stage leaves for later ones, in the workspace or in the scratch file.
    Array array
    i64 offset
    bint in_file


cdef class Program:
    cdef Stage* stages
    cdef Stored* stored
    cdef i64 stage_count, stored_count, argument_count
    cdef i64 images, pass_images, lanes
    cdef readonly i64 workspace_bytes  # without the regions of arrays that are not in memory
    cdef readonly i64 pixels  # of all its stages and images
    cdef readonly i64 size_bytes  # of its own structs
    cdef Form form
    cdef Kernel load, store
    cdef dict functions  # NumPy activations, by the address of their step
    cdef list prototypes  # which keep all that the steps point into
