"""A node's side of a cluster."""
