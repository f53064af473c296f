"""Small helpers that any package may import: arrays, keys, seeds and messages."""
