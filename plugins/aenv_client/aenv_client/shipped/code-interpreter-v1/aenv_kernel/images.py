"""Makes a result of each image that Pillow saves to a file, as on E2B."""

import functools
import os
from contextlib import suppress
from types import ModuleType
from typing import Any

from IPython.display import display

from aenv_kernel.import_hooks import after_import

# A cell that converts a whole data set does not want it in its reply.
MAX_SHOWN = 20


class SavedImages:
    def __init__(self) -> None:
        self._shown = 0
        self._pid = os.getpid()
        after_import("PIL.Image", self._change)

    def begin_cell(self) -> None:
        self._shown = 0

    def _change(self, module: ModuleType) -> None:
        save = module.Image.save

        @functools.wraps(save)
        def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
            save(image, fp, *arguments, **options)
            is_file = isinstance(fp, str | os.PathLike)
            if is_file and self._shown < MAX_SHOWN and os.getpid() == self._pid:
                self._shown += 1
                with suppress(Exception):  # the file is saved, whatever becomes of its picture
                    display(image)

        module.Image.save = save_and_show
        module.Image.show = lambda image, title=None: display(image)
