"""The operators on arrays of any rank and type. Each has its NumPy form and its form on bands."""
