"""A commit is atomic, even if a signal or an I/O error interrupts it."""

import contextlib
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandbox
import tools
from sandbox import commit
from sandbox.commit import CommitError, commit_changes
from sandbox.file_scan import diff_scans, walk_directory
from tests.conftest import create_symlink, posix_only, run_interpreter
from tests.sandbox.conftest import create_files, read_tree

DISK_FULL_ERROR = OSError(errno.ENOSPC, "No space left on device")
# Python raises an audit event before each of these operations. A hook cannot be
# removed, so a single hook dispatches to the callback in AUDIT_CALLBACKS.
FILE_EVENTS = {"open", "os.rename", "os.mkdir", "os.rmdir", "os.chmod", "os.utime"}
AUDIT_CALLBACKS = []


def dispatch_audit_event(event, arguments):
    if AUDIT_CALLBACKS and event in FILE_EVENTS:
        AUDIT_CALLBACKS[0]()


sys.addaudithook(dispatch_audit_event)


@contextlib.contextmanager
def inject_fault(operation_index, fault):
    """Call `fault` before operation `operation_index`. Yield the operation log."""
    operations = []

    def count_operation():
        operations.append(None)
        if len(operations) - 1 == operation_index:
            fault()

    AUDIT_CALLBACKS.append(count_operation)
    try:
        yield operations
    finally:
        AUDIT_CALLBACKS.clear()


def raise_disk_full(*arguments):
    raise DISK_FULL_ERROR


def send_sigint():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A test runner that was started in the background inherits SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def begin_transaction(workspace):
    return sandbox.begin_transaction(workspace, tools.is_protected_path)


def finish_transaction(transaction):
    return transaction.finish(0, lambda path: False, tools.back_up_files)


def apply_random_operations(root, rng, operation_count):
    for _ in range(operation_count):
        paths = sorted(root.glob("[abc]*")) + sorted(root.glob("[abc]*/**/*"))
        parent = rng.choice([root, *(path for path in paths if path.is_dir())])
        new_path = parent / rng.choice("abc")
        path = rng.choice(paths or [new_path])
        operation = rng.choice(["create", "create", "mkdir", "write", "move", "delete"])
        content = rng.randbytes(rng.randrange(40))
        with contextlib.suppress(OSError):  # Some operations are impossible.
            if operation == "create":
                new_path.write_bytes(content)
            elif operation == "mkdir":
                new_path.mkdir()
            elif operation == "write":
                path.write_bytes(content)
            elif operation == "move":
                path.replace(new_path)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def run_random_commit(workspace, seed, fault_index, fault):
    """Return the commit's operation count, and whether the changes were applied."""
    shutil.rmtree(workspace)
    workspace.mkdir()
    rng = random.Random(seed)
    apply_random_operations(workspace, rng, operation_count=20)
    old_tree = read_tree(workspace)
    outcome = None
    with begin_transaction(workspace) as transaction:
        apply_random_operations(transaction.directory, rng, operation_count=12)
        new_tree = read_tree(transaction.directory)
        with (
            contextlib.suppress(KeyboardInterrupt),
            inject_fault(fault_index, fault) as operations,
        ):
            outcome = finish_transaction(transaction)

    actual_tree = read_tree(workspace)
    assert actual_tree in (old_tree, new_tree), f"seed {seed}, operation {fault_index}"
    if outcome:
        assert actual_tree == (new_tree if outcome.is_committed else old_tree)
    assert (outcome is None) == (fault is send_sigint)  # No signal is lost.
    return len(operations), actual_tree == new_tree


@pytest.mark.parametrize("fault", [send_sigint, raise_disk_full])
def test_random_fault_leaves_the_old_or_the_new_tree(workspace, fault):
    rng = random.Random(0)
    applied_flags = set()
    for seed in range(20):
        operation_count, is_applied = run_random_commit(workspace, seed, None, None)
        assert is_applied
        for index in rng.sample(range(operation_count), min(operation_count, 8)):
            applied_flags.add(run_random_commit(workspace, seed, index, fault)[1])
    assert applied_flags == {True, False}


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_is_deferred_until_a_directory_is_renamed(
    workspace, monkeypatch, signal_name
):
    if not hasattr(signal, signal_name):
        pytest.skip(f"this system has no {signal_name}")
    signal_number = getattr(signal, signal_name)
    create_files(workspace, {f"old/{index}": str(index) for index in range(50)})
    move_file = commit.ChangeWriter.move_file

    def signal_and_move_file(*arguments):
        signal.raise_signal(signal_number)
        move_file(*arguments)

    monkeypatch.setattr(commit.ChangeWriter, "move_file", signal_and_move_file)
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    try:
        with begin_transaction(workspace) as transaction:
            (transaction.directory / "old").rename(transaction.directory / "new")
            expected = read_tree(transaction.directory)
            with pytest.raises(KeyboardInterrupt):
                finish_transaction(transaction)
        assert signal.getsignal(signal_number) is signal.default_int_handler
    finally:
        signal.signal(signal_number, previous_handler)
    assert read_tree(workspace) == expected


def test_commit_works_outside_the_main_thread(workspace):
    with begin_transaction(workspace) as transaction, ThreadPoolExecutor() as executor:
        (transaction.directory / "a").touch()
        assert executor.submit(finish_transaction, transaction).result().is_committed
    assert read_tree(workspace) == {"a": b""}


def test_interpreter_waits_for_a_commit_in_a_daemon_thread():
    source = """import threading, time
from sandbox.commit import defer_signals
started = threading.Event()
def write_slowly():
    with defer_signals():
        started.set(), time.sleep(0.3), print("finished", flush=True)
threading.Thread(target=write_slowly, daemon=True).start(), started.wait()"""
    assert run_interpreter("-c", source).stdout == "finished\n"


@pytest.fixture
def commit_files(workspace, tmp_path):
    """Commit new content without a Transaction. `callback` runs after the scan."""

    def commit_files(content_by_name, callback=lambda: None):
        source_directory = tmp_path / "source"
        create_files(source_directory, content_by_name)
        old_scan = dict(walk_directory(workspace))
        changes = diff_scans(
            old_scan, old_scan | dict(walk_directory(source_directory))
        )
        callback()
        commit_changes(workspace, source_directory, changes, tools.back_up_files)

    return commit_files


def test_partial_write_is_rolled_back(workspace, commit_files, monkeypatch):
    create_files(workspace, {"a": "old a", "c": "old c"})
    os.utime(workspace / "a", (1, 1))
    write_content = commit.write_content

    def write_until_disk_is_full(file, source_path):
        write_content(file, source_path)
        if source_path.read_text() == "new c":
            raise DISK_FULL_ERROR

    monkeypatch.setattr(commit, "write_content", write_until_disk_is_full)
    with pytest.raises(CommitError, match="cannot write c: No space left"):
        commit_files({"a": "a longer text", "b/new": "", "c": "new c"})
    assert read_tree(workspace) == {"a": b"old a", "c": b"old c"}
    assert (workspace / "a").stat().st_mtime == 1


def test_failed_rollback_is_reported_with_the_backup(workspace, monkeypatch):
    create_files(workspace, {"a": "old"})
    monkeypatch.setattr(commit, "write_content", raise_disk_full)
    with begin_transaction(workspace) as transaction:
        (transaction.directory / "a").write_text("changed")
        is_committed, (note,), _ = finish_transaction(transaction)
    assert not is_committed
    assert note.startswith("Only some changes") and ".simple-agent" in note


def test_read_only_file_is_rejected(workspace, commit_files):
    create_files(workspace, {"a": "old", "b": "old"})
    (workspace / "b").chmod(0o444)
    with pytest.raises(CommitError, match="b is read-only"):
        commit_files({"a": "new", "b": "new"})
    assert read_tree(workspace) == {"a": b"old", "b": b"old"}


@posix_only
def test_hard_link_is_not_written_through(workspace, commit_files, tmp_path):
    (tmp_path / "outside").write_text("old")
    (workspace / "a").hardlink_to(tmp_path / "outside")
    with pytest.raises(CommitError, match="a has other hard links"):
        commit_files({"a": "new"})
    assert (tmp_path / "outside").read_text() == "old"


@pytest.mark.parametrize("name", ["sub", "sub/a"])
def test_entry_replaced_by_a_symlink_is_not_written_through(
    workspace, commit_files, tmp_path, name
):
    def replace_with_symlink():
        (workspace / name).rename(tmp_path / "outside")
        create_symlink(workspace / name, tmp_path / "outside")

    create_files(workspace, {"sub/a": "old"})
    with pytest.raises(CommitError, match=name):
        commit_files({"sub/a": "new", "sub/b": "new"}, replace_with_symlink)
    assert os.listdir(workspace / "sub") == ["a"]
    assert (workspace / "sub/a").read_text() == "old"


def test_file_locked_by_another_process_is_rejected(workspace, commit_files):
    create_files(workspace, {"a": "old", "b": ""})
    source = """import os, sys
file = open("workspace/b", "r+b")
if os.name == "nt":
    import msvcrt
    file.seek(2**30), msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
else:
    os.lockf(file.fileno(), os.F_LOCK, 0)
print(flush=True), sys.stdin.read()"""
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipe_options) as process:
        process.stdout.readline()
        with pytest.raises(CommitError, match="b: another program has locked it"):
            commit_files({"a": "new", "b": "new"})
    assert read_tree(workspace) == {"a": b"old", "b": b""}


def test_file_modified_during_the_backup_is_preserved(workspace):
    def back_up_and_edit(files):
        backup_directory = tools.back_up_files(files)
        (workspace / "a").write_text("the user's")
        return backup_directory

    create_files(workspace, {"a": "old"})
    changes = diff_scans(dict(walk_directory(workspace)), {})
    with pytest.raises(CommitError, match="a was modified"):
        commit_changes(workspace, workspace, changes, back_up_and_edit)
    assert read_tree(workspace) == {"a": b"the user's"}
