"""Running a maker: inline, on threads or in processes."""
