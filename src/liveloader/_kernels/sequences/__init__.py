"""Kernels on sequences of differing lengths."""
