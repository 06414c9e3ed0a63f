"""Cython: weight reordering, kernels, the thread pool and the executor."""
