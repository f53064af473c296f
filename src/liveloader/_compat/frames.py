"""Every look at the call stack: who called us, and where an error was raised."""

import inspect
import sys
import traceback
import warnings
from types import FrameType
from typing import Any


def warn_caller(message: str) -> None:
    """Warn at the nearest line outside liveloader, however deep within it the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).startswith("liveloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def property_reader() -> tuple[str, str]:
    """Return the module and the function that read the property whose getter called our caller."""
    frame = sys._getframe(3)
    while frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def calling_object(module: str, class_name: str) -> Any:
    """Return the innermost object of this class that runs a method on this thread, or None."""
    kind = getattr(sys.modules.get(module), class_name, None)
    frame: FrameType | None = sys._getframe()
    while kind is not None and frame is not None:
        is_in_module = frame.f_globals.get("__name__") == kind.__module__
        if is_in_module and isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    return None


def was_raised_in_iterator(error: BaseException) -> bool:
    """Return whether the error was raised inside an iterator, and not between two calls of one."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(c.co_flags & inspect.CO_GENERATOR or c.co_name == "__next__" for c in codes)
