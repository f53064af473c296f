"""The kernels of ragged batches, each of which makes one planar image from another.

Each is `run(source, target, parameters, scratch)`, and takes addresses: of two images' rows in a
table (see `codes`), of float64 parameters, and of working memory. It returns whether it succeeded.
A target is contiguous. Only `arrange` takes a source whose pixels are not side by side.
"""
