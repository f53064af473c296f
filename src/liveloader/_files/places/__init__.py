"""Listing one path, folder or glob, on the local disk or at a URL."""
