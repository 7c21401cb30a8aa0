"""Servers whose `base` is a small image, where the usual one would take too long to store."""

import subprocess
import tempfile
from pathlib import Path

from tests.support import oci
from tests.support.episodes import PROGRAM

_NAME = "localhost/tiny"
# Without OpenSSL, hashlib uses Python's own code.
_LIST_FILES = """
import sys
sys.modules["_hashlib"] = None
exec(open(sys.argv[1]).read(), {"__name__": "listed"})
import encodings.ascii, encodings.idna
for module in sys.modules.values():
    print(getattr(module, "__file__", None) or "", getattr(module, "__cached__", None) or "")
"""


def environment_image():
    """BusyBox, and as much of the host's Python as an episode's environment server needs."""
    python = "/usr/bin/python3"
    names = subprocess.check_output([python, "-I", "-S", "-c", _LIST_FILES, PROGRAM], text=True)
    programs = [python, *(name for name in names.split() if name.endswith(".so"))]
    libraries = subprocess.check_output(["ldd", *programs], text=True)
    paths = {Path(word) for word in f"{python} {names} {libraries}".split() if word[0] == "/"}
    files = [
        # Compiled modules count only while their sources keep their times.
        oci.file(str(path)[1:], path.read_bytes(), mode=0o755, mtime=int(path.stat().st_mtime))
        for path in sorted(paths)
        if path.is_file()
    ]
    return oci.Image([oci.busybox_layer(), oci.layer(*files, compression="plain")])


def give_base(server, image):
    """Before its first start."""
    with tempfile.TemporaryDirectory() as folder:
        layout = oci.write_layout(Path(folder, "image"), {_NAME: image.manifest()})
        imported = server.aenv("image", "import", str(layout))
    assert imported.returncode == 0, imported.stderr
    server.settings["AENV_TEMPLATES__BASE_IMAGE"] = _NAME
