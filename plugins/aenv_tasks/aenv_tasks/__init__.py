"""aenv commands for folders of Terminal-Bench tasks."""
