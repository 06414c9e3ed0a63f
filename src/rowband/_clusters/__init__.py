"""A model on several workers: its plan on a mesh, and its tasks for Dask."""
