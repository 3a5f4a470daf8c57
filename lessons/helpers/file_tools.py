"""The tools `move` and `delete`, with the same guards as write_file."""

import os
from pathlib import Path

from lessons.helpers.workspace_paths import (
    format_relative_path,
    resolve_existing_path,
    resolve_without_following,
)
from tools import (
    CONTEXT,
    approve,
    back_up_files,
    inside,
    is_agent_file,
    is_protected_path,
    load,
)


def move(source: str, destination: str) -> str:
    """Move or rename a file or directory. Never overwrites. `a/` means into a."""
    old = resolve_without_following(source)
    if not old.is_symlink():
        resolve_existing_path(source)
    is_directory_rename = old.is_dir() and not inside(destination).exists()
    if destination.endswith(("/", "\\")) and not is_directory_rename:
        destination += old.name
    new = resolve_without_following(destination)

    # On a case-insensitive file system, A.txt exists as soon as a.txt does.
    is_case_change = str(old).casefold() == str(new).casefold()
    if os.path.lexists(new):
        if not is_case_change or new.name in os.listdir(new.parent):
            raise FileExistsError(f"{destination} exists, and a move never overwrites")
    _authorize_move(old, new)

    new.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(new):  # Some systems ignore a rename that changes only case.
        old = old.rename(old.with_name(f"{old.name}.{os.urandom(4).hex()}"))
    old.rename(new)
    return f"Moved {source} to {destination}"


def _authorize_move(old: Path, new: Path) -> None:
    source, destination = format_relative_path(old), format_relative_path(new)
    old_paths = [old] if old.is_symlink() else [old, *old.rglob("*")]
    if any(map(is_protected_path, old_paths)):
        raise PermissionError(f"{source} contains a protected path, so it cannot move")
    new_paths = [new / path.relative_to(old) for path in old_paths]
    if any(map(is_agent_file, old_paths + new_paths)):
        approve(f"Move {source} to {destination}? That can change how the agent acts.")


def delete(path: str) -> str:
    """Delete one file, or an empty directory."""
    target = resolve_without_following(path)
    if is_agent_file(target):
        approve(f"Delete {path}? That can change how the agent acts.")

    if target.is_symlink():
        target.unlink()
    elif target.is_dir():
        target.rmdir()
    else:
        if not _has_been_read(resolve_existing_path(path)):
            approve(f"Delete {path}, which the model has not read?")
        back_up_files([target])
        target.unlink()
    return f"Deleted {path}"


def _has_been_read(file: Path) -> bool:
    try:
        return CONTEXT.get().seen_prefix_by_file.get(file, "") == load(file)[0]
    except ValueError:  # It is binary or too large for read_file.
        return False
