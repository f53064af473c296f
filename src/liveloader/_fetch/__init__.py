"""Fetchers, which turn a task into a batch: fused, sample by sample, or from a stream."""
