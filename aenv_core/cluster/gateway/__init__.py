"""A `Platform` over all nodes. What it remembers it can read again from the catalog."""
