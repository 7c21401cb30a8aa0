"""Block storage that loads images and snapshots on demand."""
