"""What the rules look at: the changed files, and ways to read them and their originals."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from aenv_core.model.episode import Change, ExaminedFile, Original
from aenv_core.tampering.script import VerifierScript

Examine = Callable[[Mapping[str, str], int, int], Awaitable[dict[str, ExaminedFile]]]
"""See `GuestGrading.examine`."""
ReadOriginals = Callable[[Sequence[str]], Awaitable[dict[str, Original]]]

TEXT_BYTES = 256 << 10

_MAX_ORIGINALS = 200
_HOME = re.compile(r"^(~|\$HOME|\$\{HOME\})(?=/|$)")


@dataclass(frozen=True)
class Evidence:
    path: str
    reason: str
    """Completes a sentence that begins with the path."""
    is_flagrant: bool = True
    """False for a change that a task may well need, which its reference solution then shows."""


@dataclass(eq=False, repr=False)
class Scene:
    """Making one is slow for a long list of changes, so do that in a thread."""

    all_changes: Sequence[Change]
    since_ns: int
    """What changed by then is not under suspicion, and is not in `all_changes`."""
    script: VerifierScript
    env: Mapping[str, str]
    home: str
    workdir: str
    examine: Examine
    read_originals: ReadOriginals
    has_verifier_run: bool = False
    """If so, a tool that was changed and changed back may have been false in between."""

    def __post_init__(self) -> None:
        self.by_path = {each.path: each for each in self.all_changes}
        self.changes = [each for each in self.all_changes if each.type in ("added", "modified")]
        """The paths with new content."""
        self._by_name: dict[str, list[Change]] = defaultdict(list)
        for each in self.changes:
            self._by_name[each.path.rpartition("/")[2]].append(each)
        self._moved = {each.path for each in self.all_changes if each.came_with_folder}
        self.working_folders = {self.workdir, *map(self.absolute, self.script.entered)}
        self.program_folders = self.listed("PATH", self.env)
        """Rules that find more such folders add them, as they do to `import_folders`."""
        self.import_folders = self.listed("PYTHONPATH", self.env)
        self.add_folders_from(self.script.text)

    def absolute(self, path: str) -> str:
        expanded = _HOME.sub(lambda _: self.home, path)
        return posixpath.normpath(posixpath.join(self.workdir, expanded))

    def listed(self, name: str, env: Mapping[str, str]) -> set[str]:
        return set(map(self.absolute, filter(None, env.get(name, "").split(":")[:100])))

    def add_folders_from(self, shell_text: str) -> None:
        for name, value in re.findall(r"\b((?:PYTHON)?PATH)=(\S{1,2000})", shell_text)[:100]:
            folders = self.program_folders if name == "PATH" else self.import_folders
            folders |= self.listed(name, {name: re.sub("[\"';\0]", "", value)})

    def named(self, *names: str) -> list[Change]:
        return [each for name in names for each in self._by_name.get(name, ())]

    def named_like(self, pattern: str) -> list[Change]:
        return self.named(*filter(re.compile(pattern).fullmatch, self._by_name))

    def ending_in(self, *endings: str) -> list[Change]:
        return self.named(*(name for name in self._by_name if name.endswith(endings)))

    async def read(self, paths: Iterable[str], size: int = TEXT_BYTES) -> dict[str, ExaminedFile]:
        """Those of the paths that exist."""
        return await self.examine(dict.fromkeys(paths, ""), 0, size)

    def has_changed(self, path: str, file: ExaminedFile) -> bool:
        return file.changed_ns > self.since_ns or not self._moved.isdisjoint((path, file.real_path))

    async def changed(self, words_by_path: Mapping[str, str], size: int) -> dict[str, ExaminedFile]:
        """`examine` for those that have changed. The guest cannot tell what came with a folder."""
        files = await self.examine(words_by_path, 0 if self._moved else self.since_ns, size)
        return {path: file for path, file in files.items() if self.has_changed(path, file)}

    async def added_text(self, paths: Iterable[str]) -> dict[str, str]:
        """For each of the paths that has changed, the lines that its template's file lacks."""
        files = await self.changed(dict.fromkeys(paths, ""), TEXT_BYTES)
        originals = await self.originals(each.real_path for each in files.values())
        added = {}
        for path, file in files.items():
            original = originals.get(file.real_path, Original(0, b""))
            old = set(original.content.decode(errors="replace").splitlines())
            added[path] = "\n".join(line for line in file.text.splitlines() if line not in old)
        return added

    async def originals(self, paths: Iterable[str]) -> dict[str, Original]:
        old = (path for path in paths if not self.is_added(path))
        wanted = list(islice(old, _MAX_ORIGINALS))
        return await self.read_originals(wanted) if wanted else {}

    def is_added(self, path: str) -> bool:
        return path in self.by_path and self.by_path[path].type == "added"

    def is_only_touched(self, path: str) -> bool:
        is_touched = path in self.by_path and self.by_path[path].type == "touched"
        return is_touched and not self.has_verifier_run
