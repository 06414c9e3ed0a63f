"""Readers of model files. Each translates a file into the graph, and does nothing else."""
