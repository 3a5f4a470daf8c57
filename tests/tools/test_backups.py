"""A replaced file is backed up, and the backups of one file have a size limit."""

import shutil
import subprocess

import pytest

import tools
from tests.conftest import call_tool, needs_git, read_backups, run_source
from tools import write_file


@pytest.fixture
def small_backup_limit(monkeypatch):
    monkeypatch.setattr(tools, "MAX_RECENT_BACKUP_BYTES", 20)


def test_backup_directory_is_printed(workspace, capsys):
    write_file("notes/a", "one")
    assert capsys.readouterr().err == ""
    write_file("notes/a", "two")
    (backup_directory,) = workspace.glob(".simple-agent/2*")
    assert str(backup_directory.relative_to(workspace)) in capsys.readouterr().err
    assert read_backups("notes/a") == [b"one"]


@needs_git
def test_backups_are_hidden_from_git_and_from_tools(workspace, auto_approve):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    write_file("a", "one")
    write_file("a", "two")
    git_status = subprocess.check_output(["git", "status", "--short"], cwd=workspace)
    assert git_status == b"?? a\n" and read_backups("a") == [b"one"]
    assert "no tool may use it" in call_tool("list_files", path=".simple-agent")
    assert ".simple-agent" not in run_source("import os; print(os.listdir())")


def test_appends_to_a_large_file_retain_the_first_and_last_backup(
    workspace, auto_approve
):
    size_bytes = 20_000_000
    (workspace / "log").write_bytes(b"x" * size_bytes)
    for _ in range(10):
        assert "Changed: log" in run_source("with open('log', 'a') as f: f.write('y')")
    backups = workspace.glob(".simple-agent/*/log")
    assert sorted(backup.stat().st_size for backup in backups) == [
        size_bytes,
        size_bytes + 9,
    ]


def test_recent_backups_are_retained_up_to_the_limit(small_backup_limit):
    for version in range(6):
        write_file("a", f"version {version}")
    assert sorted(read_backups("a")) == [b"version 0", b"version 3", b"version 4"]


def test_each_file_has_its_own_limit(small_backup_limit):
    for version in range(4):
        for name in "a", "b":
            write_file(name, f"version {version}")
    assert len(read_backups("a")) == len(read_backups("b")) == 3


def test_backups_of_earlier_conversations_are_retained(small_backup_limit):
    for version in range(4):
        write_file("a", f"earlier {version}")
    earlier_backups = set(read_backups("a"))

    tools.CONTEXT.get().reset()
    tools.read_file("a")
    for version in range(6):
        write_file("a", f"version {version}")
    assert earlier_backups | {b"earlier 3"} < set(read_backups("a"))


def test_backups_may_be_deleted_during_a_conversation(workspace, small_backup_limit):
    for version in range(4):
        write_file("a", f"version {version}")
    shutil.rmtree(workspace / ".simple-agent")
    write_file("a", "version 4")
    assert read_backups("a") == [b"version 3"]


def test_file_is_not_replaced_if_its_backup_fails(workspace):
    write_file("a", "one")
    (workspace / ".simple-agent").write_text("not a directory")
    with pytest.raises(OSError):
        write_file("a", "two")
    assert (workspace / "a").read_text() == "one"
