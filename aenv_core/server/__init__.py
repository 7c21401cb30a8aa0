"""The HTTP server: its process, its dispatch and the port proxy."""
