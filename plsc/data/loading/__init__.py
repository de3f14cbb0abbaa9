"""From a set to batches, in order and in worker processes."""
