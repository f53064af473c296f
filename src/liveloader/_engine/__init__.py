"""Cursor, prefetch and invalidation."""
