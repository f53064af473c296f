"""Running transforms on a batch of 8-bit images of any size."""
