"""The memory file (format 1): an SQLite database that several agents can share."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pydantic

from lessons.helpers import workspace_paths
from tools import CONTEXT, get_workspace

APPLICATION_ID = 0x53414731  # "SAG1", which identifies format 1
SCHEMA = "CREATE TABLE facts (id INTEGER PRIMARY KEY AUTOINCREMENT, fact UNIQUE)"
Facts = pydantic.RootModel[dict[int, str]]


def resolve_memory_file(path: str | None) -> Path:
    """Return the file for --memory or its default, and protect it from the tools."""
    file = Path(path or "memory.db").expanduser().resolve()
    if not path and not file.exists():
        file = Path.cwd() / workspace_paths.DATA_DIRECTORY_NAME / "memory.db"
    elif not file.parent.is_dir():
        raise ValueError(f"There is no directory {file.parent}. See --memory.")
    elif not Path.cwd().resolve().is_relative_to(get_workspace()):  # not --workspace .
        workspace_paths.resolve_outside_workspace(file)
    for suffix in "", "-journal", "-wal":
        CONTEXT.get().protected_paths.add(Path(f"{file}{suffix}"))
    return file


@contextmanager
def begin_transaction(file: Path) -> Iterator[sqlite3.Connection]:
    """Lock and validate the database, creating it if needed. Commit on success."""
    if file.parent.name == workspace_paths.DATA_DIRECTORY_NAME and not file.exists():
        workspace_paths.create_private_directory(file.parent)
    try:
        with closing(sqlite3.connect(file, timeout=30)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(SCHEMA)
            (application_id,) = database.execute("PRAGMA application_id").fetchone()
            if application_id != APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
            yield database
    except (sqlite3.Error, pydantic.ValidationError) as error:
        raise RuntimeError(f"Cannot use {file} (see --memory): {error}") from None


def select_facts(database: sqlite3.Connection) -> dict[int, str]:
    """Return each fact by its id, oldest first."""
    rows = database.execute("SELECT id, CAST(fact AS TEXT) FROM facts ORDER BY id")
    return Facts(dict(rows)).root
