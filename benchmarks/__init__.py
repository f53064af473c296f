"""Each workload beside its baselines, in one run. See docs/benchmarks.md."""
