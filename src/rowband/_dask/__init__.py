"""Dask arrays in and out. Scheduling, transport and retries are all Dask's."""
