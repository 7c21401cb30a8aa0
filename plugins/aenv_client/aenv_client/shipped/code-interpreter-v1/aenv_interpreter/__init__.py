"""The server in a sandbox that answers E2B's code interpreter SDKs."""
