import os
from pathlib import Path

import pytest

from lessons.helpers.memory_store import (
    begin_transaction,
    resolve_memory_file,
    select_facts,
)
from tools import inside


@pytest.mark.parametrize("path", [None, "facts.db"])
@pytest.mark.parametrize("suffix", ["", "-journal", "-wal"])
def test_file_in_the_workspace_is_protected_from_tools(path, suffix):
    os.environ["AGENT_WORKSPACE"] = "."
    file = resolve_memory_file(path)
    with pytest.raises(PermissionError):
        inside(f"{file}{suffix}")


def test_default_directory_is_created_on_first_write_and_ignored_by_git():
    file = resolve_memory_file(None)
    assert not file.parent.exists()
    with begin_transaction(file):
        assert (file.parent / ".gitignore").read_text() == "*"


def test_exception_rolls_back_the_transaction():
    with begin_transaction(Path("m.db")) as database:
        database.execute("INSERT INTO facts (fact) VALUES ('Likes tea')")
    with pytest.raises(KeyboardInterrupt), begin_transaction(Path("m.db")) as database:
        database.execute("DELETE FROM facts")
        raise KeyboardInterrupt
    with begin_transaction(Path("m.db")) as database:
        assert select_facts(database) == {1: "Likes tea"}
