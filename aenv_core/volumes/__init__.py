"""Volumes that outlive sandboxes. `model.volume` defines the terms."""
