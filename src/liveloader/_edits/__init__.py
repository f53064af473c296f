"""Replacements, labels and exclusions, held in columns."""
