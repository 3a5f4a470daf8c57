"""The special cases for SQLite, where one database is several files.

Committed rows may be in NAME-wal, its index in NAME-shm, and the undo data of an open
transaction in NAME-journal. These sidecar files cannot be copied or replaced one by
one. The header's layout is at https://sqlite.org/fileformat.html.
"""

import contextlib
import os
from pathlib import Path
lazy import sqlite3

SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
BUSY_TIMEOUT_SECONDS = 1
PRIMARY_CODE_MASK = 0xFF  # of an extended result code

HEADER_SIZE_BYTES = 100
HEADER_MAGIC = b"SQLite format 3\0"
FORMAT_VERSIONS = slice(18, 20)
CHANGE_COUNTER = slice(24, 28)
SCHEMA_COOKIE = slice(40, 44)
VERSION_VALID_FOR = slice(92, 96)
ROLLBACK_FORMAT = b"\1\1"
WAL_FORMAT = b"\2\2"


def get_database_name(name: str) -> str | None:
    """Return "a.db" for "a.db-wal", or None if `name` has no sidecar suffix."""
    return name.rpartition("-")[0] if name.endswith(SIDECAR_SUFFIXES) else None


def is_database(path: Path) -> bool:
    # Closing a file drops this process's POSIX locks on it, which a connection in
    # another tool may hold. So a database that is evidently open is not read here.
    if os.path.isfile(f"{path}-wal") and os.path.isfile(f"{path}-shm"):
        return True
    return read_header(path).startswith(HEADER_MAGIC)


def is_in_use(path: Path) -> bool:
    """Return whether `path` is a database that is unsafe to overwrite or delete."""
    if not is_database(path):
        return False
    if has_pending_pages(path):
        return True
    try:
        checkpoint_database(path)
    except sqlite3.DatabaseError as error:  # A corrupt database may be replaced.
        return error.sqlite_errorcode & PRIMARY_CODE_MASK == sqlite3.SQLITE_BUSY
    return os.path.exists(f"{path}-wal")  # The last connection to close deletes it.


def has_pending_pages(path: Path) -> bool:
    """A journal that is no longer needed is missing, empty or zeroed."""
    sidecars = Path(f"{path}-wal"), Path(f"{path}-journal")
    return any(any(read_header(sidecar)) for sidecar in sidecars)


def snapshot_database(path: Path, destination: Path) -> None:
    """Copy the committed rows to a single file, while `path` may be in use."""
    try:
        with (
            connect_database(path, "ro", BUSY_TIMEOUT_SECONDS) as source,
            connect_database(destination, "rwc") as target,
        ):
            # backup() would wait forever for a lock, so acquire the read lock first.
            source.execute("BEGIN")
            source.execute("PRAGMA schema_version").fetchall()
            source.backup(target)
    except sqlite3.Error as error:
        raise PermissionError(f"cannot read {path.name}: {error}") from error


def merge_wal(path: Path) -> None:
    """Move the rows of a database that a script left open into its main file."""
    if not read_header(path).startswith(HEADER_MAGIC):
        return
    # Rolling back an untrusted journal can delete a file that the journal names.
    if os.path.lexists(f"{path}-journal"):
        return
    if has_pending_pages(path):
        with contextlib.suppress(sqlite3.Error):
            checkpoint_database(path)
    else:  # A read-only connection leaves these behind.
        Path(f"{path}-wal").unlink()
        Path(f"{path}-shm").unlink(missing_ok=True)


def checkpoint_database(path: Path) -> None:
    """Lock the database and close it. If no other connection is open, that merges
    and deletes its -wal file."""
    with connect_database(path, "rw") as connection:
        connection.execute("BEGIN EXCLUSIVE")


def connect_database(
    path: Path, mode: str, timeout_seconds: float = 0
) -> contextlib.closing[sqlite3.Connection]:
    uri = f"{path.as_uri()}?mode={mode}"
    return contextlib.closing(sqlite3.connect(uri, uri=True, timeout=timeout_seconds))


def disable_wal(path: Path) -> None:
    """Put a closed database in rollback mode. Any other file is left unchanged."""
    header = read_header(path)
    if header.startswith(HEADER_MAGIC) and header[FORMAT_VERSIONS] == WAL_FORMAT:
        header[FORMAT_VERSIONS] = ROLLBACK_FORMAT
        write_header(path, header)


def prepare_replacement(path: Path, old_path: Path, keep_journal_mode: bool) -> None:
    """Prepare the database at `path` to be written over the one at `old_path`.

    An idle connection trusts its cache while two counters are unchanged, and a database
    that was rebuilt can have the same values. So both advance, as in SQLite's backup.
    """
    header = read_header(path)
    if not header.startswith(HEADER_MAGIC):
        return
    old_header = read_header(old_path)
    if not old_header.startswith(HEADER_MAGIC):
        return

    for field in CHANGE_COUNTER, SCHEMA_COOKIE:
        counter = int.from_bytes(max(header[field], old_header[field])) + 1
        header[field] = (counter % 2**32).to_bytes(4)
    header[VERSION_VALID_FOR] = header[CHANGE_COUNTER]
    if keep_journal_mode:
        header[FORMAT_VERSIONS] = old_header[FORMAT_VERSIONS]
    write_header(path, header)


def read_header(path: Path) -> bytearray:
    """Return no bytes unless `path` is a readable regular file."""
    if path.is_file(follow_symlinks=False):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return bytearray(file.read(HEADER_SIZE_BYTES))
    return bytearray()


def write_header(path: Path, header: bytearray) -> None:
    mode = path.stat().st_mode
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(header)
    path.chmod(mode)
