import random
import shutil
from pathlib import Path

import pytest

from lessons.helpers import snapshots, undo
from tests.lessons.helpers.test_snapshots import record_action
from tests.lessons.test_changes import create_files, read_tree


@pytest.mark.parametrize("seed", range(30))
def test_random_moves_and_edits_are_reverted_whole(workspace, seed):
    rng = random.Random(seed)

    def move_or_edit():
        paths = sorted(path for path in read_tree(workspace) if "." not in path.name)
        source = rng.choice(paths)
        directory = rng.choice([workspace, *filter(Path.is_dir, paths)])
        destination = directory / rng.choice("abcxy")
        if source.is_file() and rng.random() < 0.5:
            source.write_bytes(source.read_bytes() + b"more")
        elif not destination.exists() and not destination.is_relative_to(source):
            source.rename(destination)

    (workspace / ".gitignore").write_text("*.log")
    create_files(workspace, "a/x", "a/1.log", "a/b/y", "a/b/2.log", "c/3.log", "c/x")
    create_files(workspace, "a/.venv/pyvenv.cfg", "c/.env")
    history, aliases = [], {}
    for _ in range(3):
        change_set = snapshots.ChangeSet(workspace)
        history.append((read_tree(workspace), change_set))
        for _ in range(3):
            record_action(change_set, lambda: [move_or_edit(), move_or_edit()])
    for expected, change_set in reversed(history):
        if change_set.names:
            undo.revert_changes(change_set, aliases)
        assert read_tree(workspace) == expected


def test_reused_inode_is_not_mistaken_for_a_rename(workspace):
    def replace_content_and_rename():
        shutil.copy2(workspace / "a", "timestamps")
        (workspace / "a").write_text("2")  # the same inode, size and mtime
        shutil.copystat("timestamps", workspace / "a")
        (workspace / "a").rename(workspace / "b")

    (workspace / "a").write_text("1")
    expected, change_set = read_tree(workspace), snapshots.ChangeSet(workspace)
    record_action(change_set, replace_content_and_rename)
    undo.revert_changes(change_set, {})
    assert read_tree(workspace) == expected
