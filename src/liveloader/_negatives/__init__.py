"""Negative sampling: choosing the rows that serve as an anchor's negatives, and reading them."""
