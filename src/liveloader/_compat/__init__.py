"""Every use of another library's private names, and every look at a caller's frame."""
