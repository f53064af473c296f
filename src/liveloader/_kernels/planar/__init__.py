"""Kernels on one planar 8-bit image, which give Pillow's bytes exactly."""
