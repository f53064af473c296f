"""Recognised datasets, as sources that fill a whole batch's arrays at once."""
