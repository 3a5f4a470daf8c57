"""Detect changed files, keep their old content, and diff them.

A file is tracked unless it is secret, installed or git-ignored. A name is a path from
the workspace's root, as in sandbox/file_scan.py.
"""

import difflib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lessons.helpers.file_listing import IgnoreCache, format_prefix, walk_unignored
from lessons.helpers.workspace_paths import (
    DATA_DIRECTORY_NAME,
    resolve_without_following,
)
from sandbox.file_scan import (
    Change,
    FileState,
    Scan,
    list_parent_names,
    read_file_state,
    walk_directory,
)
from sandbox.transaction import is_in_cache_directory
from tools import (
    BACKUP_DIRECTORY_NAME,
    CONTEXT,
    MAX_BYTES,
    decode_text,
    get_workspace,
    inside,
)

MAX_CACHE_BYTES = 200_000_000
AGENT_DIRECTORY_NAMES = (BACKUP_DIRECTORY_NAME, DATA_DIRECTORY_NAME)
MAX_DIFF_LINES = 10_000  # difflib takes quadratic time.

type Identity = tuple[int, int, int]
type Content = bytes | Path  # in memory, or in one of the core's backups


def get_identity(state: FileState) -> Identity:
    """Return the fields that identify a file's content, and survive a rename."""
    return state.inode, state.size, state.mtime_ns


# ---- Detecting changes ---------------------------------------------------------------


class Snapshot:
    """The state of some paths and their contents, or else of the whole workspace."""

    def __init__(self, paths: list[str]) -> None:
        self.root = get_workspace()
        self.start_paths = set() if paths else {self.root}
        self.tracked_names: set[str] = set()
        for path in paths:
            for resolve in inside, resolve_without_following:  # both ends of a symlink
                with suppress(OSError, ValueError):  # The tool will reject it too.
                    self.start_paths.add(resolve(path))
        for start_path in self.start_paths - {self.root}:
            name = start_path.relative_to(self.root).as_posix()
            self.tracked_names |= {name, *list_parent_names(name)}
        self.explicit_names = set(self.tracked_names)  # tracked even if git-ignored
        # With this cache, a tool that edits .gitignore hides no change.
        self.ignore_cache: IgnoreCache = {}
        self.scan: Scan = {}

    def update_scan(self) -> Scan:
        """Update the scan, and return the previous one."""
        previous_scan, self.scan = self.scan, self.scan_paths()
        if self.scan.keys() - previous_scan.keys():  # Ignore rules are slow to apply.
            names = {
                name.removesuffix("/")
                for path in filter(is_listable, self.start_paths)
                for name in walk_unignored(path, self.root, self.ignore_cache)
            }
            self.tracked_names |= names
            if names - self.scan.keys():
                self.scan = self.scan_paths()
        return previous_scan

    def scan_paths(self) -> Scan:
        """Scan the tracked directories. Their untracked entries are included."""

        def should_descend(path: Path) -> bool:
            name = path.relative_to(self.root).as_posix()
            return name in self.tracked_names and is_listable(path)

        scan = read_states(self.root, self.explicit_names)
        for path in filter(is_listable, self.start_paths):
            prefix = format_prefix(path, self.root)
            for name, state in walk_directory(path, should_descend):
                scan[prefix + name] = state
        return scan

    def read_contents(self, cache: dict[FileState, bytes]) -> dict[FileState, bytes]:
        """Return the tracked files' bytes. Only those missing from `cache` are read."""
        contents, free_bytes = {}, MAX_CACHE_BYTES
        for name, state in self.scan.items():
            fits = state.size <= min(free_bytes, MAX_BYTES)
            if fits and state.is_file and name in self.tracked_names:
                with suppress(OSError):
                    contents[state] = cache.get(state) or read_bytes(self.root, name)
                    free_bytes -= state.size
        return contents


def is_listable(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False) and os.access(path, os.R_OK | os.X_OK)


def read_states(root: Path, names: set[str]) -> Scan:
    return {name: state for name in names if (state := read_file_state(root / name))}


def read_bytes(root: Path, name: str) -> bytes:
    """This runs for every file, so it builds no Path and allocates no buffer."""
    with open(f"{root}/{name}", "rb", buffering=0) as file:
        return file.read()


@dataclass
class ChangeSet:
    """The net effect of one turn. A name is absent from a scan if it did not exist."""

    root: Path
    names: set[str] = field(default_factory=set)
    before: Scan = field(default_factory=dict)
    after: Scan = field(default_factory=dict)
    contents: dict[Identity, Content] = field(default_factory=dict)
    untracked_before: dict[str, FileState | None] = field(default_factory=dict)
    irreversible_reason: str = ""

    def record_changes(self, snapshot: Snapshot, cache: dict[FileState, bytes]) -> None:
        """Add whatever has changed since `snapshot` was last scanned."""
        old_scan = snapshot.update_scan()
        changed_names = {name for name, _ in old_scan.items() ^ snapshot.scan.items()}
        tracked_names = changed_names & (snapshot.tracked_names | self.names)
        tracked_states = filter(None, map(snapshot.scan.get, tracked_names))
        tracked_identities = set(map(get_identity, tracked_states))

        for name in changed_names:
            old, new = old_scan.get(name), snapshot.scan.get(name)
            if name in tracked_names:
                self.add_change(Change(name, old, new), cache)
            elif old and get_identity(old) in tracked_identities:
                # It was renamed to a tracked name, so an undo must not just delete it.
                self.add_change(Change(name, old, new), cache)
                if old.is_directory:
                    self.irreversible_reason = f"the untracked {name}/ has no copy"
            elif not is_in_cache_directory(name) and name not in AGENT_DIRECTORY_NAMES:
                self.untracked_before.setdefault(name, old)

    def add_change(self, change: Change, cache: dict[FileState, bytes]) -> None:
        name, old, new, _ = change
        recorded_state = self.after.pop(name, None)
        if name not in self.names and old:
            self.before[name] = old
        elif recorded_state != old:
            self.irreversible_reason = f"another program also changed {name}"
        self.names.add(name)
        if new:
            self.after[name] = new
        elif name not in self.before:  # It was a temporary file.
            self.names.remove(name)

        if old and old.is_file:
            content = cache.get(old, find_backup(self.root / name, old))
            if content is not None:
                self.contents.setdefault(get_identity(old), content)

    def list_unrestored_names(self) -> list[str]:
        """Return the untracked entries that differ from how they were."""
        return [
            name
            for name, old in sorted(self.untracked_before.items())
            if not is_same_content(old, read_file_state(self.root / name))
        ]


def is_same_content(old: FileState | None, new: FileState | None) -> bool:
    if not (old and new):
        return old == new
    return old.is_directory or get_identity(old) == get_identity(new)


def find_backup(file: Path, state: FileState) -> Path | None:
    """Return the core's latest backup of `file` in the given state, if it made one."""
    for backup in reversed(CONTEXT.get().backups_by_file.get(file, [])):
        backup_state = read_file_state(backup)
        if backup_state and backup_state.size == state.size:
            if backup_state.mtime_ns == state.mtime_ns:
                return backup
    return None


# ---- Showing changes -----------------------------------------------------------------


def format_diff(change_sets: list[ChangeSet]) -> str:
    """Compare the files with how they were before the first of `change_sets`."""
    first_by_name = {
        name: change_set
        for change_set in reversed(change_sets)
        for name in change_set.names
    }
    summary_lines, diff_lines = [], list[str]()
    for name, change_set in sorted(first_by_name.items()):
        old, new = change_set.before.get(name), read_file_state(change_set.root / name)
        if old == new:
            continue
        summary_lines.append(f"{classify_change(old, new)} {name}")
        with suppress(KeyError, ValueError, OSError):  # It has no text to show.
            old_lines, new_lines = [], []
            if old and old.is_file:
                old_lines = read_lines(change_set.contents[get_identity(old)])
            if new and new.is_file:
                new_lines = read_lines(change_set.root / name)
            diff_lines += difflib.unified_diff(
                old_lines, new_lines, name, name, lineterm=""
            )
    return "\n".join(summary_lines + diff_lines)


def classify_change(old: FileState | None, new: FileState | None) -> str:
    if old and new:
        return "changed"
    return "added" if new else "deleted"


def read_lines(content: Content) -> list[str]:
    if isinstance(content, Path):
        if content.stat().st_size > MAX_BYTES:
            raise ValueError(f"{content.name} exceeds {MAX_BYTES} bytes")
        content = content.read_bytes()
    text, _ = decode_text(content)
    if "\0" in text or text.count("\n") > MAX_DIFF_LINES:
        raise ValueError(f"it is binary, or exceeds {MAX_DIFF_LINES} lines")
    return text.splitlines()
