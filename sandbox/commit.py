"""Apply a list of changes to a directory tree: all of them, or none.

A commit validates every change, backs up the old files, and then writes with signals
deferred. If a write fails, the earlier ones are rolled back. A modified or renamed file
keeps its inode, so a program that has it open stays attached to it.
"""

import atexit
import contextlib
import errno
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from sandbox import databases
from sandbox.file_scan import Change, FileState, list_parent_names, read_file_state

type BackUpFiles = Callable[[list[Path]], Path]

DEFERRED_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


class CommitError(Exception):
    """The changes were rejected or rolled back, so the directory is as it was."""


class RollbackError(Exception):
    """A write failed and so did the rollback, so only some changes are applied."""


def commit_changes(
    root: Path,
    source_directory: Path,
    changes: list[Change],
    back_up_files: BackUpFiles,
) -> None:
    """Apply `changes` to `root`, or raise CommitError.

    Each change's `old` is the state that the entry must still have in `root`. Its `new`
    gives the type and mode to create, and the content is in `source_directory`.
    `back_up_files` returns a directory that has the given files by the same names.
    """
    old_files = [root / name for name, old, *_ in changes if old and old.is_file]
    try:
        validate_changes(root, changes)
        backup_directory = back_up_files(old_files) if old_files else None
        validate_changes(root, changes)  # A large backup takes time.
        with (
            defer_signals(),
            tempfile.TemporaryDirectory(
                dir=backup_directory, ignore_cleanup_errors=True
            ) as trash_directory,
        ):
            writer = ChangeWriter(
                root, source_directory, backup_directory, Path(trash_directory)
            )
            writer.apply_changes(changes)
    except OSError as error:
        raise CommitError(describe_os_error(error)) from error


def describe_os_error(error: OSError) -> str:
    """Return the reason without the absolute path that str(error) would include."""
    return error.strerror or str(error)


# ---- Validation ----------------------------------------------------------------------


def validate_changes(root: Path, changes: list[Change]) -> None:
    """Raise CommitError for the first change that cannot be applied."""
    changed_names = {change.name for change in changes}
    parent_names = {
        parent for name in changed_names for parent in list_parent_names(name)
    }
    for name in sorted(parent_names - changed_names):
        state = read_file_state(root / name)
        if not (state and state.is_directory):  # A symlink could lead outside `root`.
            raise CommitError(f"{name} is no longer a directory")

    deleted_states = {old for _, old, new, _ in changes if old and not new}
    for change in changes:
        validate_file_types(change)
        path = root / change.name
        if change.old is None:
            # Where names ignore case, renaming a to A finds the deleted file itself.
            state = read_file_state(path)
            if state and state not in deleted_states:
                raise CommitError(f"{change.name} already exists")
        elif change.old.is_directory:
            validate_unmodified(root, change)
            validate_directory_removal(root, change.name, changed_names)
        else:
            validate_not_in_use(root, change.name)
            validate_unmodified(root, change)
            if change.is_modification:
                validate_writable(root, change.name, change.old)


def validate_file_types(change: Change) -> None:
    for state in change.old, change.new:
        if state and not (state.is_file or state.is_directory):
            raise CommitError(f"{change.name} is a symlink or a special file")


def validate_unmodified(root: Path, change: Change) -> None:
    if read_file_state(root / change.name) != change.old:
        raise CommitError(f"{change.name} was modified by another program")


def validate_directory_removal(root: Path, name: str, changed_names: set[str]) -> None:
    for child in sorted(os.listdir(root / name)):
        if f"{name}/{child}" not in changed_names:
            raise CommitError(f"{name}/ cannot be removed, as it still holds {child}")


def validate_not_in_use(root: Path, name: str) -> None:
    if databases.is_in_use(root / name):
        raise CommitError(
            f"the database {name} is open in another program, or was not closed "
            "cleanly. Ask the user to close it, or to open and close it once"
        )


def validate_writable(root: Path, name: str, state: FileState) -> None:
    if not (state.mode & stat.S_IWUSR and os.access(root / name, os.W_OK)):
        raise CommitError(f"{name} is read-only")
    if state.link_count > 1:
        raise CommitError(
            f"{name} has other hard links, which would change too. Use a new name"
        )


# ---- Writing -------------------------------------------------------------------------


class ChangeWriter:
    """Applies validated changes, and records how to undo each step."""

    def __init__(
        self,
        root: Path,
        source_directory: Path,
        backup_directory: Path | None,
        trash_directory: Path,
    ) -> None:
        self.root = root
        self.source_directory = source_directory
        self.backup_directory = backup_directory
        self.trash_directory = trash_directory
        self.trash_path_by_name: dict[str, Path] = {}
        self.undo_log: list[Callable[[], object]] = []

    def apply_changes(self, changes: list[Change]) -> None:
        changes = sorted(changes, key=lambda change: change.name)
        try:
            for change in reversed(changes):  # A directory goes after its contents.
                if change.old and not change.is_modification:
                    self.remove_entry(change.name, change.old)
            for change in changes:
                if change.new:
                    self.write_entry(change, change.new)
        except BaseException as error:
            self.roll_back()
            if isinstance(error, OSError):
                reason = describe_os_error(error)
                raise CommitError(f"cannot write {change.name}: {reason}") from error
            raise

    def roll_back(self) -> None:
        errors = []
        for undo_step in reversed(self.undo_log):
            try:
                undo_step()
            except OSError as error:
                errors.append(error)
        if errors:
            message = f"the rollback failed: {describe_os_error(errors[0])}"
            if self.backup_directory:
                message += f". The old files are in {self.backup_directory}"
            raise RollbackError(message)

    def remove_entry(self, name: str, old: FileState) -> None:
        path = self.root / name
        if old.is_directory:
            path.rmdir()
            self.undo_log.append(partial(create_directory, path, old.mode))
        else:  # Unlike a deletion, a rename can be undone on a full disk.
            trash_path = self.trash_directory / str(len(self.trash_path_by_name))
            self.trash_path_by_name[name] = trash_path
            self.move_file(path, trash_path)

    def write_entry(self, change: Change, new: FileState) -> None:
        path = self.root / change.name
        if change.renamed_from:
            self.move_file(self.trash_path_by_name[change.renamed_from], path)
        elif change.is_modification:
            self.overwrite_file(change, new)
        elif new.is_directory:
            path.mkdir(stat.S_IMODE(new.mode))
            self.undo_log.append(path.rmdir)
        else:
            self.create_file(change.name, new)

    def move_file(self, source: Path, destination: Path) -> None:
        source.move(destination)
        self.undo_log.append(partial(destination.move, source))

    def create_file(self, name: str, new: FileState) -> None:
        path = self.root / name
        with open(path, "xb", opener=open_private_file) as file:
            self.undo_log.append(path.unlink)
            write_content(file, self.source_directory / name)
        os.utime(path, ns=(new.mtime_ns, new.mtime_ns))
        set_mode(path, new.mode)

    def overwrite_file(self, change: Change, new: FileState) -> None:
        assert change.old and self.backup_directory
        path = self.root / change.name
        backup_path = self.backup_directory / change.name
        with open(path, "r+b", opener=open_private_file) as file:
            lock_file(file)
            validate_unmodified(self.root, change)
            self.undo_log.append(partial(restore_file, path, backup_path, change.old))
            set_mode(path, new.mode)
            write_content(file, self.source_directory / change.name)


def open_private_file(path: str, flags: int) -> int:
    """Follow no symlink, and create the file readable only by its owner."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)


def write_content(file: BinaryIO, source_path: Path) -> None:
    """Truncate last, so that a rollback on a full disk still has the old blocks."""
    with source_path.open("rb") as source:
        shutil.copyfileobj(source, file)
    file.truncate()


def restore_file(path: Path, backup_path: Path, old: FileState) -> None:
    with open(path, "r+b", opener=open_private_file) as file:
        write_content(file, backup_path)
    set_mode(path, old.mode)
    with contextlib.suppress(PermissionError):  # Only its owner can set a file's times.
        os.utime(path, ns=(old.mtime_ns, old.mtime_ns))


def create_directory(path: Path, mode: int) -> None:
    path.mkdir()
    set_mode(path, mode)


def set_mode(path: Path, mode: int) -> None:
    """Call chmod only if needed, since it fails on a file that another user owns."""
    if stat.S_IMODE(path.stat().st_mode) != stat.S_IMODE(mode):
        path.chmod(stat.S_IMODE(mode))


def lock_file(file: BinaryIO) -> None:
    """Lock `file` until it is closed, with the kind of lock that SQLite respects."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 2**31 - 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems do not support locks.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise OSError(error.errno, "another program has locked it") from error


# ---- Signals -------------------------------------------------------------------------


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver SIGINT, SIGTERM and SIGHUP only after the block has finished.

    Python runs signal handlers in the main thread, so no other thread is interrupted.
    There, it is enough that the interpreter does not exit before the block ends.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is not threading.main_thread():
            finished = threading.Event()
            atexit.register(finished.wait)
            stack.callback(atexit.unregister, finished.wait)
            stack.callback(finished.set)
        else:
            pending_signals: list[int] = []
            stack.callback(raise_signals, pending_signals)
            for number in list_deferred_signals():
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda number, _: pending_signals.append(number))
        yield


def list_deferred_signals() -> list[signal.Signals]:
    """Omit a signal whose handler was installed from C, which cannot be restored."""
    return [
        number
        for number in signal.Signals
        if number.name in DEFERRED_SIGNAL_NAMES and signal.getsignal(number) is not None
    ]


def raise_signals(numbers: list[int]) -> None:
    """Raise each signal, even if the handler of an earlier one raises an exception."""
    with contextlib.ExitStack() as stack:
        for number in reversed(dict.fromkeys(numbers)):
            stack.callback(signal.raise_signal, number)
