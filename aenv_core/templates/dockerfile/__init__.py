"""Dockerfiles, built as Docker builds them. docs/dockerfiles.md says where they differ."""
