"""What lets clients wait through a restart of the server, and tells which calls it cut."""
