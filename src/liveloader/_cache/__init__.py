"""A budgeted store of deterministic work, which a machine's processes share."""

from .keeper import Keeper
from .options import Cache, as_cache

__all__ = ["Cache", "Keeper", "as_cache"]
