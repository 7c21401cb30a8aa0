"""The plugins that ship with the core."""
