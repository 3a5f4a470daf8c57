"""Run a script as a transaction: all of its changes are committed, or none are.

    with begin_transaction(workspace, is_protected_path) as transaction:
        result = subprocess.run(command, cwd=transaction.directory)
        outcome = transaction.finish(result.returncode, is_agent_file, back_up_files)

The script runs in a copy of the workspace. If it exits with status 0, the difference
that it made to the copy is committed to the workspace.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sandbox import backend, databases
from sandbox.commit import (
    BackUpFiles,
    CommitError,
    RollbackError,
    commit_changes,
    describe_os_error,
    validate_not_in_use,
)
from sandbox.file_scan import (
    CACHE_DIRECTORY_NAMES,
    Change,
    FileState,
    PathPredicate,
    Scan,
    diff_scans,
    has_same_content,
    read_file_state,
    walk_directory,
)
from sandbox.workspace_copy import WorkspaceCopy

MAX_NAMES_PER_NOTE = 20
# A workspace has one copy, so scripts run one at a time. A transaction may be nested
# in another: its workspace is then the outer one's copy.
COPY_LOCK = threading.RLock()


class Outcome(NamedTuple):
    is_committed: bool  # also true if a script succeeded and changed nothing
    notes: list[str]  # for the model: each change, or why there was none
    written_names: Sequence[str] = ()  # the files that the script wrote


@contextlib.contextmanager
def begin_transaction(
    workspace: Path, is_protected_path: PathPredicate
) -> Iterator[Transaction]:
    """Provide an up-to-date copy of `workspace`, and an empty home directory."""
    with COPY_LOCK:
        copy = get_workspace_copy(workspace, not backend.is_using_wasm())
        try:
            copy.sync_files(is_protected_path)
        except OSError:  # Start again, in case the last script made the copy unusable.
            get_workspace_copy.cache_clear()
            copy = get_workspace_copy(workspace, copy.supports_wal)
            copy.sync_files(is_protected_path)
        try:
            yield Transaction(copy, is_protected_path)
        finally:
            shutil.rmtree(copy.home_directory, ignore_errors=True)


@functools.lru_cache(maxsize=2)
def get_workspace_copy(workspace: Path, supports_wal: bool) -> WorkspaceCopy:
    return WorkspaceCopy(workspace, supports_wal)


class Transaction:
    def __init__(self, copy: WorkspaceCopy, is_protected_path: PathPredicate) -> None:
        self.copy = copy
        self.is_protected_path = is_protected_path
        self.workspace = copy.workspace
        self.directory = copy.directory
        self.home_directory = copy.home_directory
        self.unchanged_names: list[str] = []  # rewritten with the same content

    def finish(
        self,
        returncode: int | None,
        is_agent_file: PathPredicate,
        back_up_files: BackUpFiles,
    ) -> Outcome:
        """Commit if `returncode` is 0. It is None for a script that was stopped."""
        notes = []
        if self.copy.missing_names:
            names = format_names(self.copy.missing_names)
            notes.append(f"Not visible to the script (symlink or unreadable): {names}")
        if returncode is None:
            return Outcome(False, [*notes, "Nothing was saved: it did not finish"])
        if returncode != 0:
            return Outcome(False, [*notes, describe_failure(self.workspace)])

        try:
            changes = self.commit_diff(is_agent_file, back_up_files)
        except CommitError as error:
            notes.append(f"Nothing was saved: {error}")
        except OSError as error:
            notes.append(f"Nothing was saved: {describe_os_error(error)}")
        except RollbackError as error:
            notes.append(f"Only some changes were saved: a write failed, and {error}")
        else:
            notes += describe_changes(changes)
            if self.unchanged_names:
                names = format_names(self.unchanged_names)
                notes.append(f"Unchanged, as the new content is the same: {names}")
            new_files = [name for name, _, new, _ in changes if new and new.is_file]
            return Outcome(True, notes, new_files + self.unchanged_names)
        return Outcome(False, notes)

    def rewrite_paths(self, output: str) -> str:
        """Make the copy's paths relative, so that any tool or script can use them."""
        directory = str(self.directory)
        escaped_directory = directory.replace("\\", "\\\\")  # as repr() shows it
        for spelling in directory, escaped_directory, self.directory.as_posix():
            output = re.sub(rf"{re.escape(spelling)}([/\\]\.(?=[/\\]))?", ".", output)
        return output

    def commit_diff(
        self, is_agent_file: PathPredicate, back_up_files: BackUpFiles
    ) -> list[Change]:
        """Apply the script's changes to the workspace, and return them."""
        scan = self.scan_result()
        self.validate_directories(scan)
        copy_changes = []
        for change in diff_scans(self.copy.copy_scan, scan):
            if change.old:
                validate_not_in_use(self.workspace, change.name)
            if is_in_cache_directory(change.name):
                continue
            if self.is_no_op(change):
                self.unchanged_names.append(change.name)
            else:
                self.validate_permission(change.name, is_agent_file)
                copy_changes.append(change)

        changes = self.build_workspace_changes(self.detect_renames(copy_changes))
        if changes:
            all_changes = changes + self.list_cache_deletions(changes)
            commit_changes(self.workspace, self.directory, all_changes, back_up_files)
        return changes

    def scan_result(self) -> Scan:
        """Scan the copy, after closing any WAL database that the script left open."""
        scan = self.copy.scan_copy()
        new_names = scan.keys() - self.copy.copy_scan.keys()
        wal_names = [name for name in new_names if name.endswith("-wal")]
        for name in wal_names:
            databases.merge_wal(self.directory / name.removesuffix("-wal"))
        return self.copy.scan_copy() if wal_names else scan

    def is_no_op(self, change: Change) -> bool:
        """Return whether a file was rewritten with the content that it had."""
        return change.is_modification and has_same_content(
            self.workspace / change.name, self.directory / change.name
        )

    def validate_permission(self, name: str, is_agent_file: PathPredicate) -> None:
        if self.copy.is_hidden(name, self.is_protected_path):
            raise CommitError(f"{name} is protected, so a script may not change it")
        if is_agent_file(self.workspace / name):
            raise CommitError(f"changing {name} needs approval. Use write_file")

    def validate_directories(self, scan: Scan) -> None:
        """Refuse to split a directory, by moving only the part that was copied."""
        for name, old in self.copy.copy_scan.items():
            new = scan.get(name)
            if old.is_directory and not (new and new.inode == old.inode):
                if child := self.find_uncopied_child(name):
                    raise CommitError(
                        f"{name}/ holds {child}, which a script cannot move or delete"
                    )

    def find_uncopied_child(self, name: str) -> str | None:
        for child in sorted(os.listdir(self.workspace / name)):
            child_name = f"{name}/{child}"
            is_copied = child_name in self.copy.copy_scan
            if is_copied and self.copy.workspace_scan[child_name].is_symlink:
                return child
            if not is_copied and child not in CACHE_DIRECTORY_NAMES:
                return child
        return None

    def detect_renames(self, changes: list[Change]) -> list[Change]:
        """Set `renamed_from` where an added file is a deleted one, unmodified."""
        deleted_name_by_inode = {
            old.inode: name
            for name, old, new, _ in changes
            if old and old.is_file and not new
        }
        result = []
        for change in changes:
            if change.new and change.new.is_file and not change.old:
                old_name = deleted_name_by_inode.pop(change.new.inode, None)
                new_path = self.directory / change.name
                if old_name and has_same_content(self.workspace / old_name, new_path):
                    change = change._replace(renamed_from=old_name)
            result.append(change)
        return result

    def build_workspace_changes(self, copy_changes: list[Change]) -> list[Change]:
        """Give each change the state to expect in the workspace, and its new mode."""
        private_names_by_size: dict[int, list[str]] = {}
        for name, state in self.copy.workspace_scan.items():
            if state.is_file and not state.mode & stat.S_IROTH:
                private_names_by_size.setdefault(state.size, []).append(name)

        changes = []
        for change in copy_changes:
            name, old, new, renamed_from = change
            if new and not renamed_from:
                private_names = private_names_by_size.get(new.size, [])
                new = new._replace(mode=self.choose_mode(change, new, private_names))
            if change.is_modification:
                databases.prepare_replacement(
                    self.directory / name,
                    self.workspace / name,
                    keep_journal_mode=not self.copy.supports_wal,
                )
            expected_state = self.copy.workspace_scan[name] if old else None
            changes.append(Change(name, expected_state, new, renamed_from))
        return changes

    def choose_mode(
        self, change: Change, new: FileState, private_names: list[str]
    ) -> int:
        """A confined script cannot call chmod. So a file keeps the mode that it had,
        and a copy of a private file is made as private as that file."""
        if change.old and change.is_modification:
            permissions = change.old.mode
        else:
            permissions = new.mode | (0o700 if new.is_directory else 0o600)

        for name in private_names if new.is_file else []:
            stricter = permissions & (self.copy.workspace_scan[name].mode | 0o700)
            if stricter != permissions and has_same_content(
                self.workspace / name, self.directory / change.name
            ):
                permissions = stricter
        return stat.S_IFMT(new.mode) | (permissions & 0o777)

    def list_cache_deletions(self, changes: list[Change]) -> list[Change]:
        """A directory's __pycache__ is not in the copy, but is deleted with it."""
        cache_names = [
            f"{name}/{cache_name}"
            for name, old, *_ in changes
            if old and old.is_directory
            for cache_name in CACHE_DIRECTORY_NAMES
        ]
        deletions = []
        for name in cache_names:
            state = read_file_state(self.workspace / name)
            if state and state.is_directory:
                deletions.append(Change(name, state, None))
                for child, child_state in walk_directory(self.workspace / name):
                    deletions.append(Change(f"{name}/{child}", child_state, None))
        return deletions


def is_in_cache_directory(name: str) -> bool:
    return not CACHE_DIRECTORY_NAMES.isdisjoint(name.split("/"))


def describe_failure(workspace: Path) -> str:
    """Say where a failed script ran, since it may have needed another package."""
    if backend.is_using_workspace_venv(workspace):
        return f"Nothing was saved. This ran in {backend.VENV_PYTHON.as_posix()}"
    runtime = "the agent's own Python"
    if backend.is_disabled():
        return f"Nothing was saved. This ran in {runtime}; the workspace has no .venv"
    if backend.is_using_wasm():
        runtime = "WebAssembly, without threads, processes or compiled packages"
    return (
        f"Nothing was saved. This ran in {runtime}; "
        "for the workspace's .venv, the user can give --no-sandbox"
    )


def describe_changes(changes: list[Change]) -> list[str]:
    names_by_label: dict[str, list[str]] = {"Changed": [], "Added": [], "Deleted": []}
    for change in changes:
        if change.is_modification:
            names_by_label["Changed"].append(change.name)
            continue
        for label, state in ("Deleted", change.old), ("Added", change.new):
            if state:
                suffix = "/" if state.is_directory else ""
                names_by_label[label].append(change.name + suffix)
    return [
        f"{label}: {format_names(names)}"
        for label, names in names_by_label.items()
        if names
    ]


def format_names(names: list[str]) -> str:
    text = ", ".join(names[:MAX_NAMES_PER_NOTE])
    omitted_count = len(names) - MAX_NAMES_PER_NOTE
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
