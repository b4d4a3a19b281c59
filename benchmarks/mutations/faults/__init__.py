"""Faulty kernels. Each differs from the NumPy backend's in one way, and its docstring is `Class: the fault`."""
