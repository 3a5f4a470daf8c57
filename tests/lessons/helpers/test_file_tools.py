import pytest

import tools
from lessons.helpers.file_tools import delete, move
from tests.conftest import create_symlink, list_names, read_backups


@pytest.fixture
def files(workspace):
    tools.write_file("a", "A")
    tools.write_file("d/b", "B")


@pytest.mark.parametrize(
    ("source", "destination"),
    [("a", "d/b"), ("a", "a"), ("a", "../a"), (".", "x"), ("../workspace", "x")]
    + [("missing", "x"), ("a", ".env")],
)
def test_invalid_move_changes_nothing(workspace, files, source, destination):
    with pytest.raises((ValueError, OSError)):
        move(source, destination)
    assert list_names(workspace) == ["a", "d"] and tools.read_file("d/b") == "B"


@pytest.mark.parametrize("path", ["d", ".", "..", "d/../..", "missing"])
def test_invalid_delete_changes_nothing(workspace, files, path):
    with pytest.raises((ValueError, OSError)):
        delete(path)
    assert list_names(workspace) == ["a", "d"]


def test_deleted_file_is_backed_up(workspace, files):
    delete("d/b")
    delete("d")
    assert list_names(workspace) == ["a"] and read_backups("d/b") == [b"B"]


def test_symlink_is_moved_and_deleted_without_its_target(workspace, files):
    create_symlink(workspace / "link", "a")
    move("link", "renamed")
    delete("renamed")
    assert list_names(workspace) == ["a", "d"] and tools.read_file("a") == "A"


def test_trailing_slash_names_a_destination_directory(files):
    move("a", "archive/")
    move("d/", "e/")
    move("e", "archive/")
    assert tools.read_file("archive/a") + tools.read_file("archive/e/b") == "AB"


@pytest.mark.parametrize("data", [b"text", b"\0binary"])
def test_deleting_an_unread_file_requires_approval(workspace, data):
    (workspace / "a").write_bytes(data)
    with pytest.raises(PermissionError):
        delete("a")
    assert (workspace / "a").exists()


def test_changing_an_instruction_file_requires_approval(files, questions):
    move("a", "d/AGENTS.md")
    move("d", "e")
    delete("e/AGENTS.md")
    assert sum("how the agent acts" in question for question in questions) == 3
