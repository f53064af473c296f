"""Every look at the call stack: who called us, and where an error was raised."""

import inspect
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

_HOOKING = "liveloader._compat.", "liveloader._install."


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside liveloader, however deep within it the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).startswith("liveloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)


def users_line() -> str:
    """Return the file and line of the nearest caller that is not a library, or ""."""
    frame = inspect.currentframe()
    while frame is not None:
        package, file = _package_of(frame), frame.f_code.co_filename
        is_installed = "site-packages" in file or "dist-packages" in file
        if not (is_installed or package == "liveloader" or package in sys.stdlib_module_names):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def entry_into(package: str) -> str | None:
    """Return the outermost function of a package through which liveloader has been called."""
    frame, name = inspect.currentframe(), None
    while frame is not None and (current := _package_of(frame)) in (package, "liveloader"):
        name = frame.f_code.co_name if current == package else name
        frame = frame.f_back
    return name


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def property_reader() -> tuple[str, str]:
    """Return the module and the function that read the property whose getter called our caller."""
    frame = sys._getframe(3)
    while frame.f_code.co_name == "<dictcomp>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def calling_object(module: str, class_name: str) -> Any:
    """Return the innermost object of this class that runs a method on this thread, or None."""
    kind = getattr(sys.modules.get(module), class_name, None)
    frame: FrameType | None = sys._getframe(1)  # its own would be a cycle that holds all callers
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


def constructing_module() -> str:
    """Return the module that has called the constructor which `install` has hooked into."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        is_lightnings_wrapper = module.endswith("fabric.utilities.data")
        if not (is_lightnings_wrapper or module.startswith(_HOOKING)):
            return module
        frame = frame.f_back
    return ""


def is_called_by(package: str) -> bool:
    """Return whether a module of this dotted package is among the callers, at any depth."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(f"{package}.") for module in modules)
