"""Replacements, labels and exclusions, held in columns."""

from .saving import load_edits, save_edits
from .schema import Schema, Template, check_count
from .store import Edits, Layer, Place

__all__ = [
    "Edits",
    "Layer",
    "Place",
    "Schema",
    "Template",
    "check_count",
    "load_edits",
    "save_edits",
]
