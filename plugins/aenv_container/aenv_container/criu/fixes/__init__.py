"""What we add to CRIU's source, by subject."""
