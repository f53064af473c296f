"""Making a user's sampler again for another batch size, by calling its constructor."""
