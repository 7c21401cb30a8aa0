"""aenv sandboxes made of Linux namespaces, for hosts without KVM."""
