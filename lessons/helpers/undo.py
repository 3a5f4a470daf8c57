"""Revert the changes that snapshots.py recorded: all of them, or none."""

import os
import shutil
import stat
import tempfile
from dataclasses import replace
from pathlib import Path

from lessons.helpers.snapshots import (
    ChangeSet,
    Content,
    Identity,
    get_identity,
    read_states,
)
from sandbox.commit import CommitError, commit_changes, set_mode
from sandbox.file_scan import (
    Change,
    FileState,
    Scan,
    diff_scans,
    walk_directory,
)
from tools import (
    CONTEXT,
    back_up_files,
)

type Aliases = dict[Identity, Identity]  # from a restored file to its original


class IrreversibleError(ValueError):
    """The changes cannot be reverted, now or later."""


def revert_changes(change_set: ChangeSet, aliases: Aliases) -> None:
    """Restore every file or none, with the commit that the sandbox uses for scripts."""
    root = change_set.root
    current_scan = read_states(root, change_set.names)
    target_scan = dict(change_set.before)
    validate_reversible(change_set, current_scan, aliases)
    add_moved_entries(change_set, current_scan, target_scan)
    keep_occupied_directories(root, current_scan, target_scan)

    with tempfile.TemporaryDirectory() as directory:
        changes = diff_scans(current_scan, target_scan)
        changes = stage_changes(changes, change_set, aliases, Path(directory))
        renamed_files = {root / (change.renamed_from or "") for change in changes}

        def back_up_unless_renamed(files: list[Path]) -> Path:
            return back_up_files([file for file in files if file not in renamed_files])

        # With no earlier backups on record, none that an earlier turn needs is pruned.
        with CONTEXT.set(replace(CONTEXT.get(), backups_by_file={})):
            commit_changes(root, Path(directory), changes, back_up_unless_renamed)

    for name, state in read_states(root, set(target_scan)).items():
        if state.is_directory:
            set_mode(root / name, target_scan[name].mode)
        else:
            aliases[get_identity(state)] = resolve_identity(target_scan[name], aliases)


def validate_reversible(change_set: ChangeSet, scan: Scan, aliases: Aliases) -> None:
    if not change_set.names:
        raise IrreversibleError(
            "the latest turn changed no tracked file.\n"
            "Secret, installed and git-ignored files are not tracked"
        )
    if change_set.irreversible_reason:
        raise IrreversibleError(change_set.irreversible_reason)
    for name, expected, actual, _ in diff_scans(change_set.after, scan):
        if expected and actual and expected.mode == actual.mode:
            if resolve_identity(expected, aliases) == resolve_identity(actual, aliases):
                continue
        raise CommitError(f"{name} has been changed since")


def add_moved_entries(change_set: ChangeSet, current: Scan, target: Scan) -> None:
    """Take a moved directory's untracked entries back with it. It kept its inode."""
    old_name_by_inode = {
        state.inode: name
        for name, state in change_set.before.items()
        if state.is_directory
    }
    tracked_paths = {change_set.root / name for name in change_set.names}
    for name, state in change_set.after.items():
        old_name = old_name_by_inode.get(state.inode, name)
        if state.is_directory and old_name != name:
            for child, child_state in walk_directory(
                change_set.root / name, lambda path: path not in tracked_paths
            ):
                if f"{name}/{child}" not in change_set.after:
                    current[f"{name}/{child}"] = child_state
                    target.setdefault(f"{old_name}/{child}", child_state)


def keep_occupied_directories(root: Path, current: Scan, target: Scan) -> None:
    """Keep a new directory if it holds an untracked file, or a later one of yours."""
    for name in sorted(current.keys() - target.keys(), reverse=True):
        if current[name].is_directory:
            child_names = [f"{name}/{child}" for child in os.listdir(root / name)]
            if not all(child_name in current for child_name in child_names):
                del current[name]


def stage_changes(
    changes: list[Change], change_set: ChangeSet, aliases: Aliases, directory: Path
) -> list[Change]:
    """Write each old file to `directory`, or else mark it to be renamed back."""
    source_by_identity = {
        resolve_identity(change.old, aliases): change
        for change in changes
        if change.old and change.old.is_file
    }
    staged_changes = []
    for change in changes:
        name, old, new, _ = change
        for state in filter(None, [old, new]):
            if not (state.is_file or state.is_directory):
                raise IrreversibleError(f"{name} is a symlink or a special file")
        if new and new.is_file:
            content = change_set.contents.get(get_identity(new))
            source = source_by_identity.pop(resolve_identity(new, aliases), None)
            if source and is_source_intact(change_set.root / source.name, content):
                content = change_set.root / source.name
                if can_rename(source, change):
                    change = change._replace(renamed_from=source.name)
            if not change.renamed_from:
                stage_file(name, content, directory)
        if old and change.is_modification and not old.mode & stat.S_IWUSR:
            # The turn left it read-only, so it is deleted and created again.
            staged_changes += [Change(name, old, None), Change(name, None, new)]
        else:
            staged_changes.append(change)
    return staged_changes


def is_source_intact(file: Path, content: Content | None) -> bool:
    """A new file can reuse an inode, so compare the bytes if they are in memory."""
    return not isinstance(content, bytes) or content == file.read_bytes()


def can_rename(source: Change, destination: Change) -> bool:
    """A commit renames a deleted file to a new name, and keeps its mode."""
    if source.is_modification or destination.is_modification:
        return False
    return bool(
        source.old and destination.new and source.old.mode == destination.new.mode
    )


def stage_file(name: str, content: Content | None, directory: Path) -> None:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        (directory / name).write_bytes(content)
    elif content and content.is_file():  # A backup may have been pruned.
        shutil.copyfile(content, directory / name)
    else:
        raise IrreversibleError(f"{name} has no copy")


def resolve_identity(state: FileState, aliases: Aliases) -> Identity:
    return aliases.get(get_identity(state), get_identity(state))
