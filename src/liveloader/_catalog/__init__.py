"""One field's value for every sample, found without reading any, and arrays of such values."""

from .finding import CAMERA, LABEL, LABEL_KEYS, Relabelling, key_of, stored_values
from .values import as_values, equal_values, factorize, is_same, joined, ranks, sorted_by, spans

__all__ = [
    "CAMERA",
    "LABEL",
    "LABEL_KEYS",
    "Relabelling",
    "as_values",
    "equal_values",
    "factorize",
    "is_same",
    "joined",
    "key_of",
    "ranks",
    "sorted_by",
    "spans",
    "stored_values",
]
