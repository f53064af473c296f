"""Talking to where files are kept: HTTP servers, and fsspec's file systems."""
