"""Deferred images: Pillow's own objects, whose pixels our kernels make once they are needed."""
