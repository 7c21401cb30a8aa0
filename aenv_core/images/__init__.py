"""OCI images: finding them by name, and turning them into read-only ext4 disks."""

from aenv_core.images.image import Image
from aenv_core.images.service import Images, open_images, probe_images, setup_images

__all__ = ["Image", "Images", "open_images", "probe_images", "setup_images"]
