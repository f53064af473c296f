"""A loader's edits: replaced values, labels, exclusions and sampling weights."""
