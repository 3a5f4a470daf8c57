"""Resolve paths with the same guards as tools.inside(), and select directories."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools import get_workspace, inside, is_protected_path, load, write_atomically

DATA_DIRECTORY_NAME = ".simple-agent-data"  # It holds memory and saved conversations.


def format_relative_path(path: Path) -> str:
    """Format `path` as a tool's argument: relative, with forward slashes."""
    return path.relative_to(get_workspace()).as_posix()


def resolve_existing_path(path: str) -> Path:
    file = inside(path)
    if not file.exists():
        load(file)  # It raises a FileNotFoundError that lists the existing files.
    return file


def resolve_without_following(path: str) -> Path:
    """Like inside(), but if `path` is a symlink, return the link and not its target."""
    if Path(path).name in ("", ".."):
        raise ValueError("path must name a file or a directory in the workspace")
    file = inside(str(Path(path).parent)) / Path(path).name
    if is_protected_path(file if file.is_symlink() else file.resolve()):
        raise PermissionError(f"{path} may hold secrets, so no tool may use it")
    return file


def resolve_outside_workspace(path: str | Path) -> Path:
    """Resolve a path that configures the agent, which the model must not write to."""
    file = Path(path).expanduser().resolve()
    if file.is_relative_to(get_workspace()):
        raise ValueError(
            f"{path} is in the workspace, where the model writes. Move it."
        )
    return file


def create_private_directory(directory: Path) -> None:
    """Create a directory that git ignores and only its owner can read."""
    if directory.is_symlink():  # A downloaded project could point it at any directory.
        raise PermissionError(f"{directory} is a link")
    directory.mkdir(mode=0o700, exist_ok=True)
    if not (directory / ".gitignore").exists():
        write_atomically(directory / ".gitignore", b"*")


@contextmanager
def use_workspace(directory: Path) -> Iterator[None]:
    """Set AGENT_WORKSPACE to `directory`. This affects every thread."""
    previous_value = os.environ.get("AGENT_WORKSPACE")
    os.environ["AGENT_WORKSPACE"] = str(directory)
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop("AGENT_WORKSPACE", None)
        else:
            os.environ["AGENT_WORKSPACE"] = previous_value
