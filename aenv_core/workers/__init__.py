"""Runs a node as several workers, and takes each request to the worker that owns its sandbox."""
