"""Where a value came from, the check on it, and the explanation of a miss."""
