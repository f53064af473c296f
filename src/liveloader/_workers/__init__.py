"""Worker pools, which run a fetcher inline, on threads or in processes."""
