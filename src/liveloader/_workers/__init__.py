"""Running a maker: inline, on threads or in processes."""

from .base import Job, Workers
from .child import Launch
from .devices import Courier, courier_to
from .inline import Inline
from .pinning import choose_pinning
from .processes import Processes
from .threads import Threads

__all__ = [
    "Courier",
    "Inline",
    "Job",
    "Launch",
    "Processes",
    "Threads",
    "Workers",
    "choose_pinning",
    "courier_to",
]
