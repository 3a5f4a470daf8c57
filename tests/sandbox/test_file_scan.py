import os

from sandbox import file_scan
from sandbox.file_scan import diff_scans, walk_directory
from tests.conftest import create_symlink
from tests.sandbox.conftest import create_files


def test_diff_lists_added_deleted_and_modified_entries(workspace):
    create_files(workspace, {"same/a": "", "same/b": "", "deleted": "", "type": ""})
    old_scan = dict(walk_directory(workspace))
    (workspace / "deleted").unlink()
    (workspace / "type").unlink()
    create_files(workspace, {"same/b": "new", "type/added": ""})
    changes = diff_scans(old_scan, dict(walk_directory(workspace)))
    assert [
        (name, bool(old_state), bool(new_state))
        for name, old_state, new_state, _ in changes
    ] == [
        ("deleted", True, False),
        ("same/b", True, True),
        ("type", True, True),
        ("type/added", False, True),
    ]
    assert [change.name for change in changes if change.is_modification] == ["same/b"]


def test_walk_skips_rejected_directories(workspace):
    create_files(workspace, {"a/b": "", "c/d": ""})
    scan = dict(walk_directory(workspace, lambda path: path.name != "a"))
    assert sorted(scan) == ["a", "c", "c/d"]


def test_walk_does_not_follow_symlinks(workspace):
    create_symlink(workspace / "loop", workspace)
    assert [state.is_symlink for _, state in walk_directory(workspace)] == [True]


def test_content_comparison_ignores_timestamps(workspace):
    create_files(workspace, {"a": "1", "b": "1"})
    for content, expected in ("1", True), ("2", False), ("12", False):
        (workspace / "b").write_text(content)
        os.utime(workspace / "b", (1, 1))
        assert file_scan.has_same_content(workspace / "a", workspace / "b") == expected


def test_package_directory_is_recognised_by_name_or_marker(workspace):
    create_files(workspace, {"env/pyvenv.cfg": "", "node_modules/a": "", "src/a": ""})
    paths = filter(file_scan.is_package_directory, workspace.iterdir())
    assert sorted(path.name for path in paths) == ["env", "node_modules"]
