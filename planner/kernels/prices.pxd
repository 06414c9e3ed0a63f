cpdef double overflow(double size_bytes, double cache_bytes)


cdef class Prices:
    cdef readonly double l2_bytes, l3_bytes, fma, depthwise_fma, planar_load, stencil_load
    cdef readonly double tile_vector, site, transform, move_vector, move_element, transpose_vector
    cdef readonly double activation_vector, function_element, plane_byte, l3_byte, hidden_byte
    cdef readonly double memory_byte, weight_l3_byte, weight_memory_byte, array_byte, array_run
    cdef readonly double step, barrier, wake, repartition_byte, region, call
    cdef readonly double scratch_write_byte, scratch_read_byte, scratch_run

    cpdef double weight_seconds(self, double size, double sites, double l2_miss, double l3_miss)
