"""The library's own samplers, which also work as ordinary samplers in torch's loader."""
