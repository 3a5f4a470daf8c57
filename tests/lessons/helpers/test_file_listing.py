import random
import subprocess

from lessons.helpers.file_listing import (
    list_visible_files,
    read_visible_files,
    walk_unignored,
)
from tests.conftest import create_symlink, needs_git
from tools import CONTEXT


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("text")


def test_secret_hidden_and_installed_files_are_omitted(workspace):
    create_files(workspace, "z", "src/a", ".hidden", ".env", "id_rsa", "private/a")
    create_files(workspace, "node_modules/a", "venv/pyvenv.cfg")
    CONTEXT.get().protected_paths.add(workspace / "private")
    assert list(list_visible_files(workspace, workspace)) == ["z", "src/a"]
    expected = [".hidden", "src/", "z", "src/a"]
    assert list(walk_unignored(workspace, workspace, {})) == expected


def test_ignored_directory_is_listed_when_it_is_the_top(workspace):
    create_files(workspace, "build/a")
    (workspace / ".gitignore").write_text("build/")
    assert list(list_visible_files(workspace, workspace)) == []
    assert list(list_visible_files(workspace / "build", workspace)) == ["build/a"]


def test_cached_rules_outlast_a_changed_gitignore(workspace):
    create_files(workspace, "a")
    ignores = {}
    assert "a" in list(walk_unignored(workspace, workspace, ignores))
    (workspace / ".gitignore").write_text("a")
    assert "a" in list(walk_unignored(workspace, workspace, ignores))


def test_symlink_and_binary_file_have_no_text(workspace):
    create_files(workspace, "a", "b.png")
    create_symlink(workspace / "link", "a")
    expected = {"a": "text", "b.png": "", "link": ""}
    assert dict(read_visible_files(workspace, workspace)) == expected
    assert not CONTEXT.get().private_sources


@needs_git
def test_listing_equals_that_of_git(workspace):
    for prefix in "", "src/", "src/out/", "out/":
        create_files(workspace, f"{prefix}a.log", f"{prefix}b.py", f"{prefix}c(1)")
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    patterns = ["*.log", "!a.log", "/b.py", "out/", "/out", "src/*.py", "**/c(1)"]
    patterns += ["!b.py", "# comment", "", "?.p[xy]", "src/**/a.*", "*"]
    command = ["git", "ls-files", "--others", "--exclude-standard"]
    rng = random.Random(0)
    for _ in range(40):
        for name in ".gitignore", "src/.gitignore":
            (workspace / name).write_text("\n".join(rng.sample(patterns, 3)))
        output = subprocess.check_output(command, cwd=workspace, text=True)
        expected = {name for name in output.split() if ".gitignore" not in name}
        assert set(list_visible_files(workspace, workspace)) == expected
