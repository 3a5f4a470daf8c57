import json
import re
from pathlib import Path

import pytest

from lessons.changes import Journal
from lessons.helpers.messages import build_conversation
from lessons.helpers.repl import add_commands
from lessons.history import (
    Autosaver,
    add_history_commands,
    load_latest_conversation,
    run_lesson,
)
from simple_agent import connect, read_line, run
from tests.conftest import create_symlink, list_names, posix_only
from tests.fake_provider import Reply, build_call_reply
from tests.lessons.helpers.test_conversation_store import FORMAT_1_MESSAGES
from tools import CONTEXT, TOOLS


@pytest.fixture
def run_chat(run_agent):
    def run_chat(typed, spec="human"):
        messages = build_conversation()
        result = run_agent(
            "--model",
            spec,
            typed=typed,
            messages=messages,
            read=add_history_commands(read_line, messages),
        )
        return messages, result.err

    return run_chat


def test_edited_save_is_sent_and_runs_no_tool(server, run_chat, spec, workspace):
    server.script += [
        Reply("Hi Ada", [("write_file", {"path": "a", "content": "x"})]),
        "ok",
        "ok",
    ]
    run_chat("hello\n/save my chat.json\n/save 'my chat.json'\n", spec)
    file = Path("my chat.json")
    assert '\n  {\n    "role": "user"' in file.read_text()
    file.write_text(file.read_text().replace("Ada", "Bob"))
    (workspace / "a").unlink()
    run_chat("/load my chat.json\nagain\n", spec)
    assert (
        "Hi Bob" in server.requests[-1].text and "Ada" not in server.requests[-1].text
    )
    assert not (workspace / "a").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_format_1_loads_in_any_encoding(run_chat, encoding):
    Path("a").write_text(
        json.dumps(FORMAT_1_MESSAGES, indent=2, ensure_ascii=False),
        encoding,
        newline="\r\n",
    )
    messages, err = run_chat("/load a\n/save a\n")
    assert messages[1:] == FORMAT_1_MESSAGES[1:] and "Saved 5" in err


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (json.dumps(FORMAT_1_MESSAGES[:3]), "message 3"),
        (json.dumps(FORMAT_1_MESSAGES[:2] + FORMAT_1_MESSAGES[3:]), "message 3"),
        (json.dumps(FORMAT_1_MESSAGES[:3] + FORMAT_1_MESSAGES[4:]), "message 4"),
        (
            json.dumps([FORMAT_1_MESSAGES[1], {"role": "user"}]),
            "message 2: content: Field required",
        ),
        ("[\n{,", "line 2"),
        ("{}", "not a list"),
        ("[" * 100_000, "Nothing was loaded"),
    ],
    ids=range(7),
)
def test_invalid_file_names_its_error_and_changes_nothing(
    run_chat, text, expected_error
):
    Path("a").write_text(text)
    messages, err = run_chat("/load a\n")
    assert expected_error in err and messages == build_conversation()


@pytest.mark.parametrize(
    "text", ["", "KEY=1", '[{"role": "user", "content": "a data set"}]']
)
def test_save_overwrites_only_an_earlier_save(run_chat, text):
    Path("a").write_text(text)
    assert (
        "not an earlier save" in run_chat("/save a\n")[1]
        and Path("a").read_text() == text
    )


def test_save_of_another_conversation_is_backed_up(server, run_chat):
    server.script += ["One", "Two", "Three"]
    run_chat("Ada\n/save chat.json\nmore\n/save chat.json\n", "chat:m")
    assert [file.name for file in Path().glob("*.json")] == ["chat.json"]
    earlier_text = Path("chat.json").read_text()
    _, err = run_chat("Bob\n/save chat.json\n", "chat:m")
    assert Path("chat.1.json").read_text() == earlier_text and "chat.1.json" in err


@posix_only
def test_continue_resumes_after_a_kill(
    server, run_agent, spawn_terminal, spec, auto_approve
):
    assert run_agent("--continue", main=run_lesson).status == 2
    Path("workspace/slow.py").write_text("import time; time.sleep(20)")
    server.script += [
        "Hello Ada",
        build_call_reply("run_python", path="slow.py"),
        "Resumed",
    ]
    child = spawn_terminal("-m", "lessons.history", "--yes", "--model", spec)
    for line, expected in ("I am Ada", "Hello Ada"), ("Run it", "run_python"):
        child.expect("you>")
        child.sendline(line)
        child.expect(expected)
    child.kill(9)

    assert (
        run_agent("go on", "--continue", "--model", spec, main=run_lesson).out
        == "Resumed\n"
    )
    for text in "I am Ada", "Run it", "interrupted", "go on":
        assert text in server.requests[-1].text


def test_reset_keeps_the_earlier_autosave(server, run_agent, spec, workspace):
    server.script += ["FIRST", "SECOND", "THIRD", "FOURTH"]
    run_agent("--model", spec, typed="a\nb\n/reset\nc\n", main=run_lesson)
    texts = [file.read_text() for file in workspace.glob(".simple-agent-data/*.json")]
    assert sorted("SECOND" in text for text in texts) == [False, True]

    run_agent("d", "--model", spec, "--continue", main=run_lesson)
    resumed = server.requests[-1].text
    assert "THIRD" in resumed and "FIRST" not in resumed


def test_failed_autosave_warns_once_and_continues(server, run_agent, workspace):
    (workspace / ".simple-agent-data").touch()
    server.script += [build_call_reply("list_files"), "done"]
    result = run_agent("go", main=run_lesson)
    assert result.out == "done\n" and result.err.count("is not saved") == 1


def test_autosave_does_not_follow_a_symlink(server, run_agent, workspace):
    Path("elsewhere").mkdir()
    create_symlink(workspace / ".simple-agent-data", Path("elsewhere").resolve())
    server.script.append("done")
    assert "is a link" in run_agent("go", main=run_lesson).err and not list_names(
        "elsewhere"
    )


def test_is_error_survives_save_and_load(server, run_chat, workspace):
    (workspace / "log").write_text("Error: only the text of a file")
    reads = [("read_file", {"path": "log"}), ("read_file", {"path": "missing"})]
    server.script += [Reply(calls=reads), "done"]
    run_chat("go\n/save chat.json\n", "chat:m")
    messages, _ = run_chat("/load chat.json\n")
    assert [result.get("is_error") for result in messages[3:5]] == [None, True]


def test_autosave_is_loadable_after_every_message(server, workspace):
    messages, saved_lengths = [{"role": "user", "content": "go"}], []

    def load_save(message):
        assert messages[-1] is message  # The live list gets no placeholder results.
        saved_lengths.append(len(load_latest_conversation()))

    server.script += [Reply(calls=[("list_files", {})] * 2), "done"]
    Autosaver(messages).wrap_run(run)(messages, connect("chat:m"), TOOLS, load_save, 5)
    assert saved_lengths == [4, 4, 4, 5]


def test_load_resets_what_was_read(server, run_chat, workspace):
    (workspace / "a").write_text("old")
    Path("chat.json").write_text(json.dumps(FORMAT_1_MESSAGES))
    server.script += [build_call_reply("read_file", path="a"), "ok"]
    server.script += [build_call_reply("write_file", path="a", content="new"), "ok"]
    _, err = run_chat("read\n/load chat.json\nwrite\n", "chat:m")
    assert "have not read" in err and (workspace / "a").read_text() == "old"


@pytest.mark.parametrize(
    ("flags", "typed", "is_private"),
    [
        ([], "", False),
        ([], "/load chat.json\n", True),
        ([], "/load chat.json\n/reset\n", True),  # Its system message stays.
        ([], "/load dialogue.json\n", True),
        ([], "/load dialogue.json\n/reset\n", False),
        (["--continue"], "", True),
        (["--continue"], "/reset\n", False),
    ],
)
def test_saved_conversation_is_private_while_it_is_in_the_list(
    server, run_agent, flags, typed, is_private
):
    Path("chat.json").write_text(json.dumps(FORMAT_1_MESSAGES))
    Path("dialogue.json").write_text(json.dumps(FORMAT_1_MESSAGES[1:]))
    server.script += ["Hello", "done"]
    run_agent("hi", main=run_lesson)
    assert run_agent(*flags, typed=f"{typed}go\n", main=run_lesson).out == "done\n"
    assert bool(CONTEXT.get().private_sources) == is_private


@pytest.mark.parametrize("last_command", ["", "/quit\n", "/reset\n"])
def test_continue_knows_of_an_undo(server, run_agent, spec, last_command):
    messages = build_conversation()
    journal, autosaver = Journal(messages), Autosaver(messages)
    server.script += [
        build_call_reply("write_file", path="a", content="x"),
        "Written",
        "ok",
    ]
    run_agent(
        f"--model={spec}",
        typed=f"go\n/undo\n{last_command}",
        messages=messages,
        tools={"write_file": journal.watch_tool("write_file", TOOLS["write_file"])},
        read=add_commands(autosaver.wrap_read(read_line), {"/undo": journal.undo_turn}),
        run=journal.wrap_run(autosaver.wrap_run(run)),
    )
    run_agent("again", "--continue", f"--model={spec}", main=run_lesson)
    assert re.search("Written.*I undid the changes to: a", server.requests[-1].text)


def test_continue_resumes_a_loaded_conversation(server, run_agent):
    Path("chat.json").write_text(json.dumps(FORMAT_1_MESSAGES))
    server.script.append("FIRST")
    run_agent(typed="hi\n/load chat.json\n", main=run_lesson)
    assert load_latest_conversation() == FORMAT_1_MESSAGES[1:]


def test_session_with_no_new_message_saves_nothing(server, run_agent, workspace):
    server.script.append("FIRST")
    run_agent(typed="/help\n", main=run_lesson)
    assert not (workspace / ".simple-agent-data").exists()
    run_agent("hi", main=run_lesson)
    (file,) = workspace.glob(".simple-agent-data/*.json")
    file = file.rename(file.with_stem("earlier"))
    run_agent("--continue", typed="/help\n", main=run_lesson)
    assert list(workspace.glob(".simple-agent-data/*.json")) == [file]
