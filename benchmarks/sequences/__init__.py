"""Batches of sequences: padding, budgets, packing and mixtures."""
