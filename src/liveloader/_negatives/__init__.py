"""Which rows serve as an anchor's negatives. Reading them is the maker's job."""

from .layout import Fields, Layout
from .options import Negatives, field_list, is_indexed
from .pool import Pool

__all__ = ["Fields", "Layout", "Negatives", "Pool", "field_list", "is_indexed"]
