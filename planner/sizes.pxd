cimport cython

cdef frozenset _PLAIN


@cython.locals(total=object, product=tuple)
cdef _total(dict terms, slots)

cdef dict _terms(size)
cdef _size(dict terms)
cdef _parts(structure)
cpdef list slots_in(structure)
cpdef resolved(structure, slots)


@cython.final
cdef class _Guard:
    cdef public object least, most
    cdef readonly set excluded


@cython.final
cdef class Formula:
    cdef object _function, _arguments
    cdef public _Guard guard

    cpdef at(self, slots)


@cython.locals(formula=Formula, guard=_Guard, slots=list)
cpdef list evaluated(list tape, given)
