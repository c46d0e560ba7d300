"""From a plan to batches: reading ahead, transforms, worker processes, global arrays and the state."""
