"""aenv sandboxes that are Firecracker microVMs. Nothing in this package is public."""
