"""Many nodes as one: what a node adds to join, the gateway, and the link between them."""
