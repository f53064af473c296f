"""What trainers need in order to follow a live loader. None is imported until it is used."""

from .transformers import TransformersMixin

__all__ = ["TransformersMixin"]
