"""The operator's settings: their schema, and how they are read."""
