"""Copying any loader with other options, and moving torch's onto our engine."""

from .copying import clone, register_loader
from .errors import CannotClone
from .upgrading import upgrade

__all__ = ["CannotClone", "clone", "register_loader", "upgrade"]
