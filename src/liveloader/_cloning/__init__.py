"""Copying any loader with other options, and moving torch's onto our engine."""
