"""overlaybd's files. A layer is an LSMT file, perhaps inside a ZFile, perhaps inside a tar."""
