"""Running index maps and per-value conversions in one pass over images of one size."""
