"""Stored files: the node's copies, their chunks, and publishing to the store."""
