"""Numba kernels, which take and fill NumPy arrays with the GIL released."""
