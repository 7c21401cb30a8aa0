"""Template builds: steps, their cache, and names."""
