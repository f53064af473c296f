"""A baseline JPEG decoder that decodes only a box of the image, and gives Pillow's pixels."""
