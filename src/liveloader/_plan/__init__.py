"""From a sampler to positions, and from positions to tasks. No I/O and no threads."""
