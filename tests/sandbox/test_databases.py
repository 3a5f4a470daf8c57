"""A script neither corrupts a SQLite database nor loses another program's rows."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

from sandbox import workspace_copy
from tests.conftest import list_names, run_source

pytestmark = pytest.mark.usefixtures("execution_mode")

CONNECT_SOURCE = "import os, sqlite3; db = sqlite3.connect('a.db')\n"
SELECT_SOURCE = CONNECT_SOURCE + "print(db.execute('select sum(x) from t').fetchone())"
INSERT_SOURCE = CONNECT_SOURCE + "db.execute('insert into t values (100)'); db.commit()"
CLIENT_SOURCE = """import sqlite3, sys
db = sqlite3.connect("workspace/a.db", autocommit=True)
for statement in sys.stdin:
    print(db.execute(statement).fetchall(), flush=True)
db.close()"""


def execute_sql(*statements):
    """Return the last statement's first value, from a connection that then closes."""
    connection = sqlite3.connect("workspace/a.db", autocommit=True)
    with contextlib.closing(connection):
        rows = [connection.execute(statement).fetchone() for statement in statements]
    return rows[-1] and rows[-1][0]


def create_database(journal_mode):
    execute_sql(
        f"pragma journal_mode={journal_mode}",
        "create table t (x)",
        "insert into t values (1)",
    )


@pytest.fixture
def send_sql(workspace):
    """Run a statement in another process, which keeps the database open."""
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", CLIENT_SOURCE]
        pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        client = stack.enter_context(
            subprocess.Popen(command, text=True, **pipe_options)
        )

        def send_sql(statement):
            print(statement, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        send_sql("select 1")
        yield send_sql


def test_reading_an_open_wal_database_changes_nothing(workspace, send_sql, monkeypatch):
    monkeypatch.setattr(workspace_copy, "TIMESTAMP_RESOLUTION_NS", 0)
    create_database("wal")
    send_sql("insert into t values (2)")
    assert run_source(SELECT_SOURCE) == "Exit status 0\n(3,)\n"
    send_sql("insert into t values (4)")
    assert run_source(SELECT_SOURCE) == "Exit status 0\n(7,)\n"
    send_sql("insert into t values (8)")
    assert execute_sql("select sum(x) from t") == 15
    assert not (workspace / ".simple-agent").exists()


@pytest.mark.parametrize(
    "source",
    [
        SELECT_SOURCE,
        SELECT_SOURCE + "; db.execute('pragma journal_mode=wal')",
        SELECT_SOURCE.replace("'a.db'", "'file:a.db?mode=ro', uri=True"),
    ],
    ids=["read-write", "pragma", "read-only"],
)
def test_reading_a_closed_wal_database_changes_nothing(workspace, source):
    create_database("wal")
    original_bytes = (workspace / "a.db").read_bytes()
    assert run_source(source) == "Exit status 0\n(1,)\n"
    assert (workspace / "a.db").read_bytes() == original_bytes
    assert list_names(workspace) == ["a.db", "script.py"]


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_write_to_a_closed_database_preserves_its_journal_mode(workspace, journal_mode):
    create_database(journal_mode)
    assert run_source(INSERT_SOURCE) == "Exit status 0\n\n[Changed: a.db]"
    assert list_names(workspace) == ["a.db", "script.py"]
    assert execute_sql("select sum(x) from t") == 101
    assert execute_sql("pragma journal_mode") == journal_mode
    assert execute_sql("pragma integrity_check") == "ok"


def test_database_that_a_script_leaves_open_is_committed_as_one_file(
    workspace, execution_mode
):
    create_database("wal")
    source = f"{INSERT_SOURCE}\nos.db = db; db.execute('insert into t values (5)')"
    if execution_mode != "wasm":
        source += "; os._exit(0)"
    assert run_source(source) == "Exit status 0\n\n[Changed: a.db]"
    assert list_names(workspace) == ["a.db", "script.py"]
    assert execute_sql("select sum(x) from t") == 101


@pytest.mark.parametrize(
    "source",
    [
        INSERT_SOURCE,
        "import os; os.remove('a.db')",
        "import os; os.rename('a.db', 'b')",
    ],
    ids=["insert", "delete", "rename"],
)
@pytest.mark.parametrize("statement", ["select * from t", "update t set x = 1"])
def test_change_to_an_open_wal_database_is_rejected(send_sql, source, statement):
    create_database("wal")
    send_sql(statement)
    assert "Nothing was saved: the database a.db is open" in run_source(source)
    send_sql("insert into t values (2)")
    assert execute_sql("select sum(x) from t") == 3


def test_connection_in_the_agents_own_process_is_detected():
    create_database("wal")
    with contextlib.closing(sqlite3.connect("workspace/a.db")) as connection:
        connection.execute("select * from t").fetchall()
        assert "the database a.db is open" in run_source(INSERT_SOURCE)


def test_empty_wal_file_from_a_closed_reader_does_not_block_a_write(workspace):
    create_database("wal")
    connection = sqlite3.connect("file:workspace/a.db?mode=ro", uri=True)
    connection.execute("select * from t").fetchall()
    connection.close()
    assert (workspace / "a.db-wal").exists()
    assert "[Changed: a.db]" in run_source(INSERT_SOURCE)
    assert execute_sql("select sum(x) from t") == 101


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_rows_written_during_a_script_are_preserved(before_commit, journal_mode):
    create_database(journal_mode)
    before_commit(lambda: execute_sql("insert into t values (2)"))
    assert "Nothing was saved" in run_source(INSERT_SOURCE)
    assert execute_sql("select sum(x) from t") == 3


def test_open_transaction_is_invisible_and_blocks_a_write(send_sql):
    create_database("delete")
    send_sql("begin")
    send_sql("insert into t values (2)")
    assert run_source(SELECT_SOURCE) == "Exit status 0\n(1,)\n"
    assert "the database a.db is open" in run_source(INSERT_SOURCE)
    send_sql("commit")
    assert execute_sql("select sum(x) from t") == 3


def test_exclusively_locked_database_is_reported(send_sql):
    create_database("delete")
    send_sql("begin exclusive")
    send_sql("insert into t values (2)")
    assert run_source("pass").endswith(": a.db]")


def test_idle_connection_sees_a_rebuilt_database(send_sql):
    create_database("delete")
    assert send_sql("select * from t") == "[(1,)]"
    source = """import os, sqlite3
os.remove("a.db")
sqlite3.connect("a.db").executescript("create table t (y); insert into t values (5)")"""
    assert "[Changed: a.db]" in run_source(source)
    send_sql("insert into t (y) values (2)")
    assert execute_sql("select sum(y) from t") == 7


def test_non_database_file_with_a_sidecar_suffix_is_copied(workspace):
    (workspace / "travel").touch()
    (workspace / "travel-journal").write_text("day 1")
    assert "[Changed: travel-journal]" in run_source(
        "open('travel-journal', 'a').write('!')"
    )
    assert (workspace / "travel-journal").read_text() == "day 1!"


def test_corrupt_database_can_be_deleted(workspace):
    create_database("delete")
    os.truncate(workspace / "a.db", 50)
    assert "[Deleted: a.db]" in run_source("import os; os.remove('a.db')")
