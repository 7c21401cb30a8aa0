"""The block server: a detached, threaded process that serves files from a cache of chunks."""
