"""The codes that select what the ragged kernels do. This module imports no Numba.

Each such kernel is `run(sources, targets, parameters, scratch)`. `sources` and `targets` have a row
for each image, `parameters` has one of floats, and `scratch` is an address. Targets are contiguous.
"""

ADDRESS, HEIGHT, WIDTH, CHANNELS, Y_STEP, X_STEP, CHANNEL_STEP = range(7)
"""The columns of an image's row. Steps are in bytes."""
SLACK = 64
"""The bytes after a source that a kernel may read, and after the last target that it may write."""

CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
NEAREST, BILINEAR, BICUBIC, NEAREST_EXACT, BOX, HAMMING, LANCZOS = range(7)
PILLOW, TORCH = range(2)
"""The libraries whose arithmetic a kernel can follow. They round differently."""

IDENTITY, BRIGHTNESS, CONTRAST, INVERT, POSTERIZE, SOLARIZE, SOLARIZE_ADD = range(7)
AUTOCONTRAST, EQUALIZE, SATURATION, HUE, SHARPNESS = range(7, 12)
"""The colour adjustments. Those up to EQUALIZE are lookup tables of a channel's values."""
TERM_LANES = 51
"""The number of copies of each term that `scale` reads: a block of 48, at any of three phases."""
