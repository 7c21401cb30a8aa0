"""The `binpack` scheduler: as few nodes as can carry the load."""
