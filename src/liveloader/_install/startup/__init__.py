"""The folder that `python -m liveloader run` puts on PYTHONPATH. It holds only one module."""
