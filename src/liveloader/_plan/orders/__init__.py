"""The orders, which give an epoch's dataset keys by position."""
