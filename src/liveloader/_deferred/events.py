"""The names of what `Scope.counts` counts, beside the calls of each family of kernels.

An event with a detail is counted under its name followed by that detail.
"""

from __future__ import annotations

from collections.abc import Mapping

FAMILIES = {
    "layout": "planar.layout",
    "resample": "planar.resample",
    "colour": "planar.colour",
    "filters": "planar.filters",
    "warps": "planar.warps",
    "jpeg": "jpeg.decode",
}
"""The module of each family. All the others need the first."""
WORTH_COMPILING = 3000
"""The number of calls that Pillow takes before a family is compiled, which happens only once."""

BY_KERNEL, BY_PILLOW = "decoded by a kernel", "decoded by Pillow"
"""Two of the ways in which a file is "decoded". The rest are other libraries'."""
TENSORS = "tensors"
"""An image that a kernel has turned into a tensor."""
PIXEL_BYTES = "bytes of pixels"
"""The decoded size of the opened files."""
ARRAY_BYTES = "bytes of arrays"
"""The same for OpenCV's and torchvision's decoders, in a timed batch."""
UNDEFERRED = "not deferred: "
"""A file that Pillow has loaded by itself. The detail is its format."""
MISSED, REFUSED = "not compiled: ", "refused: "
"""A call that Pillow took instead. The detail is the family."""
LOADED = "loaded by: "
"""A call that made a deferred image an ordinary one, in a timed batch. The detail is the call."""


def details(counts: Mapping[str, int], event: str) -> dict[str, int]:
    """Return the count of each detail of an event, the commonest first."""
    items = list(counts.items())  # in one step, since another thread may be counting
    found = [(name.removeprefix(event), n) for name, n in items if name.startswith(event)]
    return dict(sorted(found, key=lambda each: -each[1]))
