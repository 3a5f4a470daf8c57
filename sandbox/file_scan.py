"""Scan a directory tree without opening its files, and diff two scans.

A scan maps each entry's name (its path from the root, with forward slashes) to its
FileState. In sorted order, a directory comes before its contents.
"""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

CACHE_DIRECTORY_NAMES = frozenset({"__pycache__", ".pytest_cache"})
PACKAGE_DIRECTORY_NAMES = CACHE_DIRECTORY_NAMES | {"node_modules", "site-packages"}
# A directory that contains one of these is a virtual environment or a cache.
PACKAGE_MARKER_NAMES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
CHUNK_SIZE_BYTES = 2**20


class FileState(NamedTuple):
    """The fields of os.lstat that reveal a change. A directory has only two."""

    mode: int
    inode: int
    size: int = 0
    link_count: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0  # Unlike mtime, a program cannot set this back.

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Change(NamedTuple):
    """One entry of a diff. `old` is None if it was added, and `new` if deleted."""

    name: str
    old: FileState | None
    new: FileState | None
    renamed_from: str | None = None  # a deleted file with the same content

    @property
    def is_modification(self) -> bool:
        """Whether a regular file is still a regular file."""
        return bool(self.old and self.old.is_file and self.new and self.new.is_file)


type Scan = dict[str, FileState]
type PathPredicate = Callable[[Path], bool]


def read_file_state(path: str | Path) -> FileState | None:
    """Return None if `path` does not exist. A Windows junction counts as a symlink."""
    try:
        status = os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    if stat.S_ISDIR(status.st_mode):
        mode = stat.S_IFLNK if os.path.isjunction(path) else status.st_mode
        return FileState(mode, status.st_ino)
    return FileState(
        mode=status.st_mode,
        inode=status.st_ino,
        size=status.st_size,
        link_count=status.st_nlink,
        mtime_ns=status.st_mtime_ns,
        ctime_ns=status.st_ctime_ns,
    )


def walk_directory(
    root: Path, should_descend: PathPredicate = lambda path: True
) -> Iterator[tuple[str, FileState]]:
    """Yield each name and state under `root`, following no symlink.

    A directory is yielded before it is listed. dict(walk_directory(root)) is a Scan.
    """
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        try:
            entries = list(os.scandir(root / prefix))
        except FileNotFoundError:  # Another process has just deleted it.
            continue
        for entry in entries:
            if state := read_file_state(entry.path):
                yield prefix + entry.name, state
                if state.is_directory and should_descend(Path(entry.path)):
                    pending_prefixes.append(f"{prefix}{entry.name}/")


def diff_scans(before: Scan, after: Scan) -> list[Change]:
    """Return the entries whose state differs, by name. Directories are all equal."""
    changes = []
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        is_still_directory = old and old.is_directory and new and new.is_directory
        if old != new and not is_still_directory:
            changes.append(Change(name, old, new))
    return changes


def list_parent_names(name: str) -> list[str]:
    """Return ["a", "a/b"] for "a/b/c"."""
    return [name[:index] for index, character in enumerate(name) if character == "/"]


def has_same_content(first_path: Path, second_path: Path) -> bool:
    """Compare two files' bytes. filecmp would trust its cache of sizes and times."""
    try:
        if first_path.stat().st_size != second_path.stat().st_size:
            return False
        with first_path.open("rb") as first, second_path.open("rb") as second:
            while chunk := first.read(CHUNK_SIZE_BYTES):
                if chunk != second.read(CHUNK_SIZE_BYTES):
                    return False
    except OSError:
        return False
    return True


def is_package_directory(path: Path) -> bool:
    """Return whether `path` holds installed packages or a cache, not user files."""
    if path.name in PACKAGE_DIRECTORY_NAMES:
        return True
    return any(os.path.exists(path / marker) for marker in PACKAGE_MARKER_NAMES)
