"""Which workspace entries a script's copy contains, in every execution mode."""

import os
import shutil

import pytest

from sandbox import workspace_copy
from tests.conftest import create_symlink, posix_only, run_source
from tests.sandbox.conftest import create_files

pytestmark = pytest.mark.usefixtures("execution_mode")

LIST_SOURCE = "import pathlib; print(sorted(map(str, pathlib.Path().rglob('*'))))"


def test_copy_has_no_secrets_or_packages(workspace):
    names = ".env", ".git/config", "app/id_rsa.bak", "env/pyvenv.cfg"
    create_files(workspace, dict.fromkeys(names, "hunter2"))
    assert run_source(LIST_SOURCE) == "Exit status 0\n['app', 'script.py']\n"


def test_target_of_a_secret_symlink_is_not_copied(workspace):
    create_files(workspace, {"app/key.txt": "hunter2"})
    create_symlink(workspace / "app/.env", "key.txt")
    assert run_source(LIST_SOURCE) == "Exit status 0\n['app', 'script.py']\n"


def test_symlink_to_a_workspace_file_is_copied_as_a_file(workspace, monkeypatch):
    monkeypatch.setattr(workspace_copy, "TIMESTAMP_RESOLUTION_NS", 0)
    create_files(workspace, {"sales/jan.csv": "1", "archive/feb.csv": "20"})
    create_symlink(workspace / "sales/feb.csv", "../archive/feb.csv")
    source = """import glob, os
names = glob.glob("sales/*.csv")
print(sum(int(open(name).read()) for name in names), any(map(os.path.islink, names)))"""
    assert run_source(source) == "Exit status 0\n21 False\n"
    (workspace / "archive/feb.csv").write_text("300")
    assert run_source(source) == "Exit status 0\n301 False\n"


@pytest.mark.parametrize("source", ["open('link', 'w')", "os.remove('link')"])
def test_script_cannot_change_a_symlink(workspace, source):
    (workspace / "target").write_text("mine")
    create_symlink(workspace / "link", "target")
    assert "Nothing was saved: link is a symlink" in run_source(f"import os; {source}")
    assert (workspace / "link").is_symlink()
    assert (workspace / "link").read_text() == "mine"


def test_other_symlinks_are_omitted_and_reported(workspace, tmp_path):
    secret_names = ".env", ".git/config", "app/key.txt", "node_modules/a", "../outside"
    create_files(workspace, dict.fromkeys(secret_names, "hunter2"))
    create_symlink(workspace / "app/.env", "key.txt")
    targets = [*secret_names, tmp_path, "app", "missing", "8"]  # The last is a loop.
    for index, target in enumerate(targets):
        create_symlink(workspace / str(index), target)
    result = run_source(LIST_SOURCE)
    assert result.startswith("Exit status 0\n['app', 'script.py']\n\n[Not visible")
    assert result.endswith(": 0, 1, 2, 3, 4, 5, 6, 7, 8]")


@posix_only
def test_fifo_is_omitted_and_reported(workspace):
    os.mkfifo(workspace / "pipe")
    assert run_source("pass").endswith(": pipe]")


def test_unreadable_file_is_reported_and_cannot_be_replaced(workspace, monkeypatch):
    def copy_unless_denied(source, destination):
        if source.name == "denied":
            raise PermissionError
        return shutil.copy(source, destination)

    (workspace / "denied").write_text("mine")
    monkeypatch.setattr(shutil, "copy2", copy_unless_denied)
    result = run_source("open('denied', 'w')")
    assert ": denied]" in result and "denied already exists" in result


@posix_only
def test_entries_without_permissions_do_not_block_later_scripts():
    source = "import os; os.mkdir('a', 0); os.open('b', os.O_CREAT | os.O_WRONLY, 0)"
    assert "[Added: a/, b]" in run_source(source)
    assert run_source("open('b'); open('a/c', 'w')").startswith("Exit status 0")


def test_unchanged_files_are_not_copied_again(workspace, monkeypatch):
    create_files(workspace, {"a": "1", "b": "2"})
    for name in "a", "b":
        os.utime(workspace / name, (1, 1))
    run_source("pass")
    copied_names = []
    monkeypatch.setattr(
        shutil,
        "copy2",
        lambda source, path: copied_names.append(shutil.copy(source, path).name),
    )
    (workspace / "b").write_text("3")
    assert run_source("print(open('b').read())") == "Exit status 0\n3\n"
    assert copied_names == ["b", "script.py"]


@pytest.mark.parametrize("limit_name", ["MAX_BYTES", "MAX_FILES"])
def test_workspace_over_the_limit_is_rejected(workspace, monkeypatch, limit_name):
    monkeypatch.setattr(workspace_copy, limit_name, 1)
    (workspace / "big").write_text("xx")
    assert "smaller --workspace" in run_source("open('ran', 'w')")
