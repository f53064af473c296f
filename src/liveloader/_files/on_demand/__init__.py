"""`FileDataset(cache_size=)`: fetching blocks of files when needed, into a bounded cache."""
