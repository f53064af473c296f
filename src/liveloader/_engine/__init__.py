"""The engines, which prefetch batches, deliver them in turn and redo those made stale."""
