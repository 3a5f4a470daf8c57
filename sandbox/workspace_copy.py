"""The copy of the workspace that a script runs in.

A sandbox can grant a directory but cannot hide one file in it, so the copy has no
secrets, installed packages or links. It is kept between scripts, and each sync copies
only the files whose state has changed.
"""

import os
import shutil
import stat
import tempfile
import time
import weakref
from pathlib import Path

from sandbox import databases
from sandbox.file_scan import (
    FileState,
    PathPredicate,
    Scan,
    is_package_directory,
    list_parent_names,
    read_file_state,
    walk_directory,
)

MAX_FILES = 50_000
MAX_BYTES = 1_000_000_000
# FAT's resolution. A file this recent could change again and keep its timestamps.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class WorkspaceCopy:
    def __init__(self, workspace: Path, supports_wal: bool) -> None:
        self.temporary_root = Path(tempfile.mkdtemp(prefix="simple-agent-")).resolve()
        weakref.finalize(self, shutil.rmtree, self.temporary_root, ignore_errors=True)
        self.workspace = workspace
        self.supports_wal = supports_wal
        self.directory = self.temporary_root / "workspace"
        self.home_directory = self.temporary_root / "home"

        # As of the last sync:
        self.workspace_scan: Scan = {}  # without secrets and packages
        self.copy_scan: Scan = {}
        self.secret_targets: set[Path] = set()  # what a symlink such as .env points to
        self.missing_names: list[str] = []  # in workspace_scan, but not copied
        self.versions: dict[str, list[FileState]] = {}  # of each entry's sources
        self.synced_at_ns = 0

    def sync_files(self, is_protected_path: PathPredicate) -> None:
        """Make the copy match the workspace."""
        started_at_ns = time.time_ns()
        self.home_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self.workspace_scan = self.scan_workspace(is_protected_path)
        sidecars = self.find_sidecars()
        sources = self.find_sources(sidecars)
        versions = {
            name: [self.workspace_scan[source] for source in source_names]
            for name, source_names in sources.items()
        }
        validate_size(len(versions), sum(state.size for state, *_ in versions.values()))

        copy_scan = self.scan_copy()
        for name in sorted(copy_scan, reverse=True):  # Contents go first.
            if not self.is_current(name, copy_scan[name], versions.get(name)):
                remove_entry(self.directory / name, copy_scan.pop(name))
        for name in sorted(sources):
            if name not in copy_scan or copy_scan[name].is_directory:
                if state := self.copy_entry(name, sources[name]):
                    copy_scan[name] = state

        sidecar_names = {name for names in sidecars.values() for name in names}
        missing_names = self.workspace_scan.keys() - copy_scan.keys() - sidecar_names
        self.missing_names = sorted(missing_names)
        self.copy_scan = copy_scan
        self.versions = versions
        self.synced_at_ns = started_at_ns

    def scan_workspace(self, is_protected_path: PathPredicate) -> Scan:
        """Scan what a script may see. Raise ValueError as soon as it is too much."""
        scan: Scan = {}
        included_directories = set()
        self.secret_targets = set()
        total_bytes = 0
        for name, state in walk_directory(
            self.workspace, should_descend=lambda path: path in included_directories
        ):
            path = self.workspace / name
            if is_protected_path(path):
                if state.is_symlink:
                    self.secret_targets.add(Path(os.path.realpath(path)))
            elif state.is_file or not self.is_excluded_directory(path):
                scan[name] = state
                total_bytes += state.size
                validate_size(len(scan), total_bytes)
                if state.is_directory and is_listable(path):
                    included_directories.add(path)
        return self.remove_secret_targets(scan)

    def is_excluded_directory(self, path: Path) -> bool:
        """The system's temporary directory may itself be in the workspace."""
        return path == self.temporary_root or is_package_directory(path)

    def remove_secret_targets(self, scan: Scan) -> Scan:
        """If .env is a symlink to settings.txt, then settings.txt is a secret too."""
        prefixes = tuple(
            f"{path.relative_to(self.workspace).as_posix()}/"
            for path in self.secret_targets
            if self.workspace in path.parents
        )
        return {
            name: scan[name] for name in scan if not f"{name}/".startswith(prefixes)
        }

    def scan_copy(self) -> Scan:
        """Scan the copy, restoring any read permission that a script withheld."""
        scan: Scan = {}
        self.directory.chmod(0o700)
        for name, state in walk_directory(self.directory):
            required_bits = stat.S_IRWXU if state.is_directory else stat.S_IRUSR
            if not state.is_symlink and state.mode & required_bits != required_bits:
                (self.directory / name).chmod(state.mode | required_bits)
            scan[name] = state
        return scan

    def find_sidecars(self) -> dict[str, list[str]]:
        """Map each SQLite database that has sidecar files to their names."""
        sidecars: dict[str, list[str]] = {}
        for name in sorted(self.workspace_scan):
            database = databases.get_database_name(name)
            if database and self.is_regular_file(database):
                if databases.is_database(self.workspace / database):
                    sidecars.setdefault(database, []).append(name)
        return sidecars

    def find_sources(self, sidecars: dict[str, list[str]]) -> dict[str, list[str]]:
        """Map each name in the copy to the workspace entries that it is made from.

        That is the entry itself or a symlink's target, followed by any sidecar files.
        """
        sidecar_names = {name for names in sidecars.values() for name in names}
        sources = {}
        for name, state in self.workspace_scan.items():
            if name in sidecar_names:
                continue
            source = self.resolve_symlink(name) if state.is_symlink else name
            if source and self.is_regular_file(source):
                sources[name] = [source, *sidecars.get(source, ())]
            elif state.is_directory and is_listable(self.workspace / name):
                sources[name] = [name]
        return sources

    def resolve_symlink(self, name: str) -> str | None:
        """Return the name of the symlink's target, if that is in the workspace."""
        target = Path(os.path.realpath(self.workspace / name))
        if not target.is_relative_to(self.workspace):
            return None
        return target.relative_to(self.workspace).as_posix()

    def is_regular_file(self, name: str) -> bool:
        return name in self.workspace_scan and self.workspace_scan[name].is_file

    def is_current(
        self, name: str, state: FileState, version: list[FileState] | None
    ) -> bool:
        """Return whether an entry of the copy can be kept for the next script."""
        if version is None:
            return False
        if state.is_directory:
            return version[0].is_directory
        if state != self.copy_scan.get(name) or version != self.versions.get(name):
            return False
        return not any(
            0 <= self.synced_at_ns - source.mtime_ns < TIMESTAMP_RESOLUTION_NS
            for source in version
        )

    def copy_entry(self, name: str, source_names: list[str]) -> FileState | None:
        """Return the new entry's state, or None if its source cannot be read."""
        source_name, *sidecar_names = source_names
        source, destination = self.workspace / source_name, self.directory / name
        source_state = self.workspace_scan[source_name]
        if source_state.is_directory:
            destination.mkdir(exist_ok=True)
            destination.chmod(source_state.mode | stat.S_IRWXU)
            return read_file_state(destination)

        try:
            if sidecar_names:
                databases.snapshot_database(source, destination)
                destination.chmod(source_state.mode)
            else:
                shutil.copy2(source, destination)
        except FileNotFoundError, PermissionError:
            destination.unlink(missing_ok=True)
            return None
        if not self.supports_wal:
            databases.disable_wal(destination)
        return read_file_state(destination)

    def is_hidden(self, name: str, is_protected_path: PathPredicate) -> bool:
        """Return whether `name` is, or is inside, a secret or a package directory."""
        paths = [self.workspace / part for part in [*list_parent_names(name), name]]
        return any(
            is_protected_path(path)
            or path in self.secret_targets
            or self.is_excluded_directory(path)
            for path in paths
        )


def validate_size(file_count: int, total_bytes: int) -> None:
    if file_count > MAX_FILES or total_bytes > MAX_BYTES:
        raise ValueError(
            "a script runs in a copy of the workspace, which is limited to "
            f"{MAX_FILES:,} files and {MAX_BYTES:,} bytes. "
            "Ask the user for a smaller --workspace"
        )


def is_listable(directory: Path) -> bool:
    try:
        os.scandir(directory).close()
    except OSError:
        return False
    return os.access(directory, os.X_OK)


def remove_entry(path: Path, state: FileState) -> None:
    if state.is_directory:
        path.rmdir()
        return
    if os.name == "nt" and state.is_file:  # Windows cannot delete a read-only file.
        path.chmod(0o600)
    path.unlink()
