from lessons.helpers import snapshots
from tests.lessons.test_changes import create_files


def record_action(change_set, action):
    snapshot = snapshots.Snapshot([])
    snapshot.update_scan()
    cache = snapshot.read_contents({})
    action()
    change_set.record_changes(snapshot, cache)


def test_content_cache_has_only_tracked_files_within_its_limit(workspace, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_CACHE_BYTES", 10)
    (workspace / ".gitignore").write_text("*.log\n# too long for the cache")
    create_files(workspace, "a.log", ".env", "a.txt", "b.txt", "c.txt")
    snapshot = snapshots.Snapshot([])
    snapshot.update_scan()
    contents = snapshot.read_contents({}).values()
    assert len(contents) == 2 and all(data.endswith(b".txt") for data in contents)


def test_binary_file_is_named_in_the_diff_without_its_content(workspace):
    change_set = snapshots.ChangeSet(workspace)
    record_action(change_set, lambda: (workspace / "a").write_bytes(b"\0\1"))
    assert snapshots.format_diff([change_set]) == "added a"
