"""What aenv remembers, in SQL."""
