"""E2B's control plane: sandboxes and template builds."""
