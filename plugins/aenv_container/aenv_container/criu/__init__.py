"""Saving and restoring memory with CRIU."""
