"""The public loader, and the session that runs its epochs."""
