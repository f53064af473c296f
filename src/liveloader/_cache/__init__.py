"""A budgeted store of deterministic work, which a machine's processes share."""
