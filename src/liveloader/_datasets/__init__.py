"""The datasets that we ship. They are ordinary torch datasets, right in torch's loader too."""

from .transformed import TransformedDataset

__all__ = ["TransformedDataset"]
