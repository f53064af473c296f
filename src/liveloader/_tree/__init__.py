"""A dataset as a tree of wrappers, and what can be learned from it without reading samples."""
