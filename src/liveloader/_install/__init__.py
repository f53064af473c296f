"""`install` and `python -m liveloader run`, which make the loaders of any program live."""
