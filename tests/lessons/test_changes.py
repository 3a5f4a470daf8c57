import functools
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import tools
from lessons.changes import Journal, run_lesson
from lessons.code_action import add_code_tool
from lessons.helpers import snapshots
from sandbox import commit
from simple_agent import dispatch
from tests.conftest import (
    create_symlink,
    list_names,
    needs_git,
    posix_only,
    read_backups,
)
from tests.fake_provider import Reply, build_call_reply


def run_turn(journal, action, name="shell", **arguments):
    """Run a turn in which one watched tool calls `action`."""
    tool = journal.watch_tool(name, lambda **arguments: action())
    journal.wrap_run(lambda: tool(**arguments))()


def read_tree(directory):
    return {
        entry: (entry.stat().st_mode, entry.is_file() and entry.read_bytes())
        for entry in directory.rglob("*")
        if ".simple-agent" not in str(entry)
    }


def test_script_changes_are_shown_and_undone(server, run_agent, spec, workspace):
    (workspace / "a").write_text("old\n")
    (workspace / "obsolete").write_bytes(b"\0")
    before = read_tree(workspace)
    code = "import os; open('a', 'w').write('new'); os.remove('obsolete')\n"
    code += "os.makedirs('d/e')"
    server.script += [build_call_reply("write_file", path="s.py", content=code), "one"]
    server.script += [build_call_reply("run_python", path="s.py"), "two", "three"]
    result = run_agent(
        "--model",
        spec,
        "--yes",
        typed="1\n2\n/undo\n/undo\n/undo\n3\n",
        main=run_lesson,
    )
    for text in (
        "added s.py",
        "changed a",
        "deleted obsolete",
        "| -old\n           | +new",
        "nothing to undo",
    ):
        assert text in result.err
    assert read_tree(workspace) == before and "I undid" in server.requests[-1].text


def test_fresh_creates_a_workspace_and_a_failed_turn_shows_its_diff(
    server, run_agent, workspace
):
    for _ in range(2):
        server.script += [build_call_reply("write_file", path="a", content="x")]
        result = run_agent(
            "--fresh", "--max-steps", 1, "--workspace", workspace, "go", main=run_lesson
        )
        assert result.status == 1 and "added a" in result.err
    assert len(list(workspace.glob("run-*/a"))) == 2


def test_undo_refuses_after_a_later_edit(workspace):
    journal = Journal([])
    run_turn(journal, lambda: (workspace / "new").write_text("model"))
    (workspace / "new").write_text("user")
    with pytest.raises(ValueError, match="Nothing was undone: new has been changed"):
        journal.undo_turn("")
    assert (workspace / "new").read_text() == "user"


def test_large_move_is_undone_and_irreversible_turn_is_skipped(workspace, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 10)
    for name in "big", "lost":
        (workspace / name).write_text(name * 11)
    journal = Journal([])
    run_turn(journal, lambda: (workspace / "small").write_text("x"))
    run_turn(journal, lambda: (workspace / "big").rename(workspace / "moved"))
    run_turn(journal, lambda: (workspace / "moved").rename(workspace / "again"))
    run_turn(journal, (workspace / "lost").unlink)

    with pytest.raises(ValueError, match="lost has no copy"):
        journal.undo_turn("")
    for _ in range(3):
        journal.undo_turn("")
    assert (
        list_names(workspace) == ["big"]
        and (workspace / "big").read_text() == "big" * 11
    )
    assert read_backups("small") == [b"x"]


def test_ignored_files_are_in_no_diff_and_block_no_undo(workspace):
    def run_build():
        for name in "a.txt", "out/a.o", ".pytest_cache/lastfailed":
            (workspace / name).parent.mkdir(exist_ok=True)
            (workspace / name).write_text("built")
        (workspace / ".gitignore").write_text("a.txt\n")

    (workspace / ".gitignore").write_text("out/\n*.log\n")
    (workspace / "user.log").write_text("user")
    journal = Journal([])
    run_turn(journal, run_build)
    assert journal.format_session_diff("").startswith(
        "changed .gitignore\nadded a.txt\n---"
    )
    (workspace / ".pytest_cache/lastfailed").write_text("You ran pytest")
    journal.undo_turn("")
    assert list_names(workspace) == [".gitignore", ".pytest_cache", "out", "user.log"]


def test_diff_covers_every_turn_and_a_long_file(workspace):
    text = "".join(f"line {number}\n" for number in range(9000))
    (workspace / "a").write_text(text)
    journal = Journal([])
    run_turn(journal, lambda: (workspace / "a").write_text(f"first\n{text}"))
    run_turn(journal, lambda: (workspace / "a").write_text(f"first\n{text}last\n"))
    assert re.findall(r"(?m)^\+\w+", journal.format_session_diff("")) == [
        "+first",
        "+last",
    ]


def test_write_scans_only_its_own_path_even_through_a_symlink(workspace, monkeypatch):
    (workspace / "real").write_text("old")
    create_symlink(workspace / "link", "real")
    tools.read_file("link")
    scanned_paths, scandir = [], os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: scanned_paths.append(path) or scandir(path)
    )

    journal = Journal([])
    run_turn(
        journal, lambda: tools.write_file("link", "old new"), "write_file", path="link"
    )
    assert workspace not in map(Path, scanned_paths)
    journal.undo_turn("")
    assert (workspace / "link").is_symlink() and (
        workspace / "real"
    ).read_text() == "old"


def test_failed_undo_is_rolled_back(workspace, monkeypatch):
    def write_or_fail(file, source_path, write_content=commit.write_content):
        if source_path.read_bytes() == b"old b":
            raise OSError("No space left")
        write_content(file, source_path)

    for name in "ab":
        (workspace / name).write_text(f"old {name}")
    journal = Journal([])
    run_turn(journal, lambda: [(workspace / name).write_text("new") for name in "ab"])
    expected = read_tree(workspace)
    monkeypatch.setattr(commit, "write_content", write_or_fail)
    with pytest.raises(ValueError, match="Nothing was undone: .*No space"):
        journal.undo_turn("")
    assert read_tree(workspace) == expected


def test_edit_during_a_request_is_not_undone(server, run_agent, workspace):
    def edit_and_reply(request):
        (workspace / "user").write_text("user")
        return build_call_reply("write_file", path="b", content="")

    server.script += [
        build_call_reply("write_file", path="a", content=""),
        edit_and_reply,
        "done",
    ]
    run_agent(typed="go\n/undo\n", main=run_lesson)
    assert list_names(workspace) == ["user"]


def test_random_changes_are_undone(workspace):
    rng = random.Random(0)

    def mutate_files():
        for _ in range(4):
            path = workspace.joinpath(*rng.choices("ab", k=rng.randint(1, 3)))
            for conflicting_file in [
                entry for entry in [path, *path.parents] if entry.is_file()
            ]:
                conflicting_file.unlink()
            shutil.rmtree(path, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            if rng.random() < 0.7:
                path.write_bytes(rng.randbytes(rng.randrange(9)))
                path.chmod(rng.choice([0o644, 0o755]))

    for _ in range(60):
        mutate_files()
        expected, journal = read_tree(workspace), Journal([])
        run_turn(journal, mutate_files)
        run_turn(journal, mutate_files)
        while journal.turns:
            if journal.turns[-1].names:
                journal.undo_turn("")
            else:
                journal.skip_turn()
        assert read_tree(workspace) == expected


def build_script_replies(code):
    write = build_call_reply("write_file", path="s.py", content=code)
    return [write, build_call_reply("run_python", path="s.py"), "done"]


def test_large_deleted_file_is_restored_from_the_backups(server, run_agent, workspace):
    (workspace / "big.log").write_bytes(b"x" * 11_000_000)
    code = """import gzip, os
with open("big.log", "rb") as log, gzip.open("big.gz", "wb") as packed:
    packed.write(log.read())
os.remove("big.log")"""
    server.script += build_script_replies(code)
    result = run_agent("--yes", typed="go\n/undo\n", main=run_lesson)
    assert "I undid" in result.err and list_names(workspace) == ["big.log"]


@needs_git
def test_undo_never_changes_or_shows_a_repository(workspace, capsys):
    def run_git(*argv):
        identity_flags = ["-c", "user.name=a", "-c", "user.email=a@a.test"]
        return subprocess.run(["git", *identity_flags, *argv], cwd=workspace).returncode

    def write_and_commit():
        (workspace / "a").write_text("x")
        assert run_git("add", "a") == run_git("commit", "-qm", "first") == 0

    run_git("init", "-q")
    journal = Journal([])
    run_turn(journal, write_and_commit)
    assert journal.undo_turn("") == "I undid the changes to: a"
    assert ".git" not in capsys.readouterr().err
    assert run_git("fsck", "--strict") == 0 and run_git("show", "HEAD:a") == 0


def test_edit_during_an_approval_prompt_is_kept(
    server, run_agent, workspace, monkeypatch
):
    def edit_and_agree(question):
        (workspace / "user").write_text("new")

    (workspace / "user").write_text("old")
    monkeypatch.setattr("sandbox.is_available", lambda: False)
    server.script += build_script_replies("open('made', 'w')")
    with tools.CONTEXT.set(
        replace(tools.CONTEXT.get(), approval_handler=edit_and_agree)
    ):
        run_agent(typed="go\n/undo\n", main=run_lesson)
    assert list_names(workspace) == ["user"]
    assert (workspace / "user").read_text() == "new"


@pytest.mark.parametrize("seed", range(12))
def test_unread_text_is_never_lost(server, run_agent, workspace, seed):
    """Reads, writes, scripts, the user's edits and undos, in any order."""
    rng, numbers, unread_markers = random.Random(seed), itertools.count(), set()

    def append_user_text():
        marker = f"<user {next(numbers)}>"
        with open(workspace / rng.choice("abc"), "a") as file:
            file.write(marker)
        unread_markers.add(marker)

    def build_reply(request):
        unread_markers.difference_update(re.findall(r"<user \d+>", request.text))
        if rng.random() < 0.3:
            append_user_text()
        calls = [
            ("read_file", {"path": rng.choice("abc")}),
            ("write_file", {"path": rng.choice("abc"), "content": "model"}),
            ("run_python", {"path": "swap.py", "args": rng.sample("abcd", 2)}),
        ]
        chosen_calls = rng.choices(calls, [4, 4, 1], k=rng.randint(0, 2))
        return Reply("" if chosen_calls else "done", chosen_calls)

    def read(prompt):
        stored_text = "".join(
            file.read_text()
            for file in [*workspace.glob("?"), *workspace.glob(".simple-agent/*/?")]
        )
        assert not [marker for marker in unread_markers if marker not in stored_text]
        if rng.random() < 0.5:
            append_user_text()
        return lines.pop(0)

    (workspace / "swap.py").write_text("""import os, sys
a, b = sys.argv[1:]
for name in a, b: open(name, "a").close()
os.rename(a, "t"), os.rename(b, a), os.rename("t", b)""")
    lines = [*rng.choices(["go", "go", "/undo", "/reset"], k=16), "/quit"]
    server.script += [build_reply] * 999
    with mock.patch("lessons.changes.read_line", read):
        result = run_agent("--yes", main=run_lesson)
    assert not lines and "Traceback" not in result.err


def test_undo_does_not_prune_the_backup_that_it_restores(workspace, monkeypatch):
    monkeypatch.setattr(tools, "MAX_RECENT_BACKUP_BYTES", 1)
    (workspace / "a").write_text("first")
    journal = Journal([])
    for text in "second", "the third":
        write = functools.partial(tools.save, workspace / "a", text)
        run_turn(journal, write, "write_file", path="a")
    for expected in "second", "first":
        journal.undo_turn("")
        assert (workspace / "a").read_text() == expected


def create_files(workspace, *names):
    for name in names:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(name)


def run_shell_turn(journal, *commands):
    """Run a turn that has one watched shell call for each command."""
    tool = journal.watch_tool(
        "shell",
        lambda command: subprocess.run(
            command, shell=True, cwd="workspace", check=True
        ),
    )
    journal.wrap_run(lambda: [tool(command=command) for command in commands])()


@pytest.fixture
def project(workspace):
    """A workspace whose src/ holds an ignored, a secret and an installed file."""
    (workspace / ".gitignore").write_text("*.log\nout/\n/src/generated/\n")
    create_files(workspace, "src/a.py", "src/a.log", "src/.env", "src/out/a.o")
    create_files(workspace, "src/sub/b.py", "src/sub/__pycache__/b.pyc", "top.log")
    create_files(workspace, "src/node_modules/x/index.js", "lib/c.py", "lib/c.log")
    return workspace


@posix_only
@pytest.mark.parametrize(
    "commands",
    [
        ["echo x >> top.log"],
        ["echo x >> src/.env"],
        ["rm -r src/node_modules"],
        ["touch ../outside"],
        ["touch temporary", "rm temporary"],
        [],
    ],
)
def test_undo_of_an_untracked_turn_leaves_the_earlier_turn(project, commands):
    journal = Journal([])
    run_shell_turn(journal, "echo one > first")
    run_shell_turn(journal, *commands)
    expected = read_tree(project)
    with pytest.raises(ValueError, match="(?s)no tracked file.*Another .*:\nfirst$"):
        journal.undo_turn("")
    assert read_tree(project) == expected and journal.messages == []
    assert journal.undo_turn("") == "I undid the changes to: first"


@posix_only
@pytest.mark.parametrize(
    "commands",
    [
        ["mv src app"],
        ["mkdir -p a/b && mv src a/b/c"],
        ["mv src app", "mv app pkg", "echo x >> pkg/a.py", "touch pkg/new.py"],
        ["mv src/sub sub", "mv src sub/src"],
        ["mv src t && mv lib src && mv t lib"],
        ["mv src app && mkdir src && touch src/a.py"],
        ["mv src app && touch src"],
        ["mv top.log top.txt"],
        ["mv src/.env src/settings"],
        ["mv src/a.py lib/c.py"],
        ["chmod 700 src src/a.py"],
        ["echo x >> src/a.py && chmod 444 src/a.py"],
    ],
)
def test_undo_of_a_move_restores_untracked_files_too(project, commands):
    expected, journal = read_tree(project), Journal([])
    run_shell_turn(journal, *commands)
    assert "not undone" not in journal.undo_turn("")
    assert read_tree(project) == expected


@pytest.mark.parametrize("source", ["src", "src/out"])
def test_undo_of_the_move_tool_renames_and_copies_nothing(project, source):
    expected, journal = read_tree(project), Journal([])
    inode = (project / "src/out/a.o").stat().st_ino
    move = functools.partial((project / source).rename, project / "app")
    run_turn(journal, move, "move", source=source, destination="app")
    journal.undo_turn("")
    assert read_tree(project) == expected
    assert (project / "src/out/a.o").stat().st_ino == inode
    assert not read_backups("app/*")


@posix_only
@pytest.mark.parametrize(
    ("setup", "command", "reason"),
    [
        ("true", "mv src/node_modules vendor", "node_modules/ has no copy"),
        ("mkdir src/generated; touch src/generated/a", "mv src app", "has no copy"),
        ("ln -s a.py src/link.log", "mv src app", "is a symlink"),
        ("true", "touch new; ln -s new link", "is a symlink"),
    ],
)
def test_turn_that_cannot_be_undone_whole_is_left_whole(
    project, setup, command, reason
):
    subprocess.run(setup, shell=True, cwd=project, check=True)
    journal = Journal([])
    run_shell_turn(journal, command)
    expected = read_tree(project)
    with pytest.raises(ValueError, match=f"Nothing was undone: .*{reason}"):
        journal.undo_turn("")
    assert read_tree(project) == expected


@posix_only
def test_undo_names_the_untracked_files_that_it_did_not_restore(project):
    journal = Journal([])
    run_shell_turn(journal, "rm -r lib")
    assert journal.undo_turn("").endswith("Not tracked, so not undone: lib/c.log")
    assert list_names(project / "lib") == ["c.py"]


@posix_only
def test_undo_keeps_a_new_directory_that_holds_other_files(project):
    journal = Journal([])
    run_shell_turn(journal, "mkdir -p new/a new/b && touch new/a/x new/b/x")
    create_files(project, "new/a/later")
    journal.undo_turn("")
    assert [path.name for path in (project / "new").rglob("*")] == ["a", "later"]


@posix_only
def test_earlier_move_is_undone_after_a_later_edit_is_undone(project):
    expected, journal = read_tree(project), Journal([])
    move = functools.partial((project / "lib").rename, project / "app")
    run_turn(journal, move, "move", source="lib", destination="app")
    run_shell_turn(journal, "echo x >> app/c.py")
    run_shell_turn(journal, "mv app pkg")
    for _ in range(3):
        journal.undo_turn("")
    assert read_tree(project) == expected


@posix_only
def test_interrupt_during_undo_waits_until_it_is_complete(project, monkeypatch):
    def interrupt_and_move(*arguments, move_file=commit.ChangeWriter.move_file):
        signal.raise_signal(signal.SIGINT)
        move_file(*arguments)

    journal = Journal([])
    run_shell_turn(journal, "touch first")
    expected = read_tree(project)
    run_shell_turn(journal, "mv src app")
    monkeypatch.setattr(commit.ChangeWriter, "move_file", interrupt_and_move)
    notice = journal.undo_turn("")
    assert read_tree(project) == expected and len(journal.turns) == 1
    assert notice.startswith("I undid") and journal.messages[-1]["content"] == notice


def test_change_of_ctime_alone_does_not_block_an_undo(workspace):
    journal = Journal([])
    run_turn(journal, lambda: create_files(workspace, "a"))
    (workspace / "a").rename(workspace / "b").rename(workspace / "a")
    assert journal.undo_turn("") == "I undid the changes to: a"


def test_interrupted_tool_call_is_recorded(workspace):
    def write_and_interrupt():
        create_files(workspace, "a")
        raise KeyboardInterrupt

    journal = Journal([])
    with pytest.raises(KeyboardInterrupt):
        run_turn(journal, write_and_interrupt)
    journal.undo_turn("")
    assert list_names(workspace) == []


def test_edit_between_two_calls_blocks_the_undo(workspace):
    def append_text(text):
        with open(workspace / "a", "a") as file:
            file.write(text)

    journal = Journal([])
    tool = journal.watch_tool("shell", append_text)
    journal.wrap_run(lambda: [tool(text="1"), append_text("2"), tool(text="3")])()
    with pytest.raises(ValueError, match="another program also changed a"):
        journal.undo_turn("")
    assert (workspace / "a").read_text() == "123"


@posix_only
def test_unreadable_directory_does_not_stop_a_tool(workspace):
    (workspace / "locked").mkdir(0o000)
    journal = Journal([])
    run_shell_turn(journal, "touch a")
    (workspace / "locked").chmod(0o700)
    assert journal.undo_turn("") == "I undid the changes to: a"


def test_tool_in_a_workspace_copy_is_not_watched(workspace, tmp_path):
    (tmp_path / "copy").mkdir()
    journal = Journal([])
    tool = journal.watch_tool("write_file", tools.write_file)
    context = replace(tools.CONTEXT.get(), workspace_copy=tmp_path / "copy")
    with tools.CONTEXT.set(context):  # No turn is open, so recording would raise.
        tool(path="a", content="x")
    assert (tmp_path / "copy/a").exists() and journal.turns == []


def test_run_code_is_watched_as_one_call(workspace, sandboxed):
    (workspace / "a").write_text("old")
    expected, journal = read_tree(workspace), Journal([])
    watched_tools = add_code_tool(
        {name: journal.watch_tool(name, tool) for name, tool in tools.TOOLS.items()}
    )
    watched_tools["run_code"] = journal.watch_tool(
        "run_code", watched_tools["run_code"]
    )
    code = "open('a', 'w').write('new'); write_file(path='b', content='x')"
    tool_call = {"name": "run_code", "arguments": {"code": code}}
    output = journal.wrap_run(lambda: dispatch(tool_call, watched_tools))()
    assert journal.undo_turn("") == "I undid the changes to: a, b", output
    assert read_tree(workspace) == expected


def test_undo_and_diff_in_a_terminal(server, spawn_terminal, workspace):
    server.script += [
        build_call_reply("write_file", path="a", content="x"),
        "one",
        "two",
    ]
    child = spawn_terminal("-m", "lessons.changes")
    for expected, line in [
        ("you>", "write"),
        ("added a.*you>", "talk"),
        ("two.*you>", "/diff"),
        ("added a.*you>", "/undo"),
        ("Nothing was undone.*you>", "/undo"),
        ("I undid.*you>", "/quit"),
    ]:
        child.expect(expected)
        child.sendline(line)
    assert child.read() and child.wait() == 0 and list_names(workspace) == []
