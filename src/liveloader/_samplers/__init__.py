"""The samplers that we ship. They are ordinary torch samplers, right in torch's loader too."""

from .blocks import BlockShuffleSampler
from .identity import RandomIdentitySampler

__all__ = ["BlockShuffleSampler", "RandomIdentitySampler"]
