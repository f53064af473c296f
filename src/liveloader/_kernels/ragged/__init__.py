"""The kernels of ragged batches, most of which make one planar image from another.

Those are `run(source, target, parameters, scratch)`, and take addresses: of two images' rows in a
table (see `codes`), of float64 parameters, and of working memory. They return 1 if they succeed.
A target is contiguous. Only `arrange` takes a source whose pixels are not side by side.
"""
