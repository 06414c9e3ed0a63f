"""What the planner knows of the engine's kernels, and the choice of one for each step."""
