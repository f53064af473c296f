"""The codes that select what the kernels do. This module imports no Numba."""

ADDRESS, HEIGHT, WIDTH, CHANNELS, Y_STEP, X_STEP, CHANNEL_STEP, PLACE = range(8)
"""The columns of an image's row in the table of a ragged batch. Steps are in bytes."""
FILE, FILE_SIZE, DECODING_SCRATCH = range(8, 11)
"""The columns for an image that is still encoded: where its file lies, and what decoding needs."""
COLUMNS = 11
FIRST_BUFFER, SECOND_BUFFER, WITH_SLACK, WITHOUT_SLACK, ENCODED, UNOPENED = range(6)
"""The places of an image.

Kernels write to each of two buffers in turn, and an address in those counts from their start. One
of an encoded image counts from its first pixel, as if it had been decoded whole.
"""
FUNCTION, ROW, PARAMETERS, SOURCE, TARGET = 0, 1, 2, 3, 3 + COLUMNS
"""The columns of a recorded call of a ragged kernel."""
CALL_COLUMNS = TARGET + COLUMNS
SLACK = 64
"""The bytes after a source that a kernel may read, and after the last target that it may write."""

CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
NEAREST, BILINEAR, BICUBIC, NEAREST_EXACT, BOX, HAMMING, LANCZOS = range(7)
PILLOW, TORCH = range(2)
"""The libraries whose arithmetic a kernel can follow. They round differently."""

IDENTITY, BRIGHTNESS, CONTRAST, INVERT, POSTERIZE, SOLARIZE, SOLARIZE_ADD = range(7)
AUTOCONTRAST, EQUALIZE, SATURATION, HUE, SHARPNESS = range(7, 12)
"""The colour adjustments."""
TERM_LANES = 51
"""The number of copies of each term that `scale` reads: a block of 48, at any of three phases."""
