"""The transforms that the loader knows, and the three ways of running them."""
