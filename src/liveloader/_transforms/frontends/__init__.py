"""Parsing each library's transforms into the loader's own ops."""
