"""Running a maker: inline, on threads or in processes."""

from .base import Death, Job, WorkerLost, Workers
from .child import Launch
from .devices import Courier, courier_to
from .inline import Inline
from .pinning import choose_pinning
from .processes import Processes
from .threads import Threads

__all__ = [
    "Courier",
    "Death",
    "Inline",
    "Job",
    "Launch",
    "Processes",
    "Threads",
    "WorkerLost",
    "Workers",
    "choose_pinning",
    "courier_to",
]
