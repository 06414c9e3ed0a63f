"""How a network runs: its stages, bands, strips, threads and buffers. None of it changes a bit."""
