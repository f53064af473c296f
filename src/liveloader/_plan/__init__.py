"""The planning of an epoch: from a sampler to positions, and from positions to tasks."""
