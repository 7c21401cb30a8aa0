"""How the workers of one node call each other. `model.worker` defines the terms."""
