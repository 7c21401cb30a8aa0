"""E2B's REST API and envd protocol for aenv."""
