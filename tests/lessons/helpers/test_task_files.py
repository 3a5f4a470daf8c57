import os
import random
from pathlib import Path

import pytest

pytest.importorskip("yaml")
from lessons.helpers.task_files import (  # noqa: E402
    Task,
    TaskResult,
    load_task,
    process_inbox,
)

INBOX = Path("inbox")


def write_task(text):
    """Write a task file in the inbox, with an mtime that is past the debounce time."""
    INBOX.mkdir(exist_ok=True)
    file = INBOX / "a.task.yaml"
    file.write_text(text, "utf-8")
    os.utime(file, (1, 1))
    return file


def echo_goal(file):
    goal = load_task(file).goal
    return TaskResult(is_success=goal != "fail", text=goal)


def read_answers(status):
    return sorted(file.read_text() for file in INBOX.glob(f"{status}/*/answer.txt"))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_format_1_loads_in_any_encoding(encoding, newline):
    source = "---\ngoal: Café #1\nsteps:\n- no\n- 1.10\n"
    Path("task").write_text(source, encoding, newline=newline)
    assert load_task(Path("task")) == Task(goal="Café #1", steps=["no", "1.10"])


@pytest.mark.parametrize(
    ("source", "goal", "steps"),
    [
        (
            "goal: Fix issue #42 but keep the rest",
            "Fix issue #42 but keep the rest",
            [],
        ),
        ("goal: Fix\n  #42 today\n# a comment", "Fix #42 today", []),
        ("goal: 'a: b' # a comment\nsteps: # none", "a: b", []),
        ("goal: |\n  a\n  # b\nsteps: [c, d] # a comment", "a\n# b\n", ["c", "d"]),
        ("goal: &name !!str a\nsteps:\n  - *name", "a", ["a"]),
        ('{"goal": "\\ud83d\\ude00", "steps": []}', "\N{GRINNING FACE}", []),
    ],
)
def test_yaml_syntax_keeps_all_of_the_text(source, goal, steps):
    assert load_task(write_task(source)) == Task(goal=goal, steps=steps)


def test_unquoted_text_keeps_every_word_or_is_rejected():
    generator = random.Random(0)
    vocabulary = ["fix", "#42", "#", "no", "1.10", "a:", "!x", "!", "-", "null", "é"]
    loaded_count = 0
    for _ in range(300):
        words = generator.choices(vocabulary, k=4)
        try:
            task = load_task(write_task(f"goal: {' '.join(words)}"))
        except ValueError:
            continue
        loaded_count += 1
        assert task.goal.split() == words
    assert loaded_count > 50


@pytest.mark.parametrize(
    "source",
    [
        "",
        "- a",
        "goal: [",
        "goal:",
        "goal: ' '",
        "goal: !important fix",
        'goal: "\\UFFFFFFFF"',
        "goal: a\nstep: [b]",
        "goal: a\ngoal: b",
        "goal: a\nsteps: b",
        "goal: a\nsteps:\n- b: c",
        "goal: a\n---\ngoal: b",
        pytest.param("goal: " + "[" * 1000, id="deep nesting"),
    ],
)
def test_invalid_file_is_archived_as_failed_with_the_reason(source):
    write_task(source)
    process_inbox(INBOX, echo_goal)
    assert "a.task.yaml is invalid" in read_answers("failed")[0]
    assert [file.read_text() for file in INBOX.rglob("*.yaml")] == [source]


def test_reused_name_overwrites_no_archive():
    for goal in "one", "two", "fail", "fail":
        write_task(f"goal: {goal}")
        process_inbox(INBOX, echo_goal)
    assert read_answers("done") == ["one\n", "two\n"]
    assert read_answers("failed") == ["fail\n", "fail\n"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot rename an open file")
def test_recent_write_is_debounced_and_a_late_write_reruns_the_task():
    file = write_task("")
    with file.open("a", buffering=1) as writer:
        writer.write("goal: Say\n")
        process_inbox(INBOX, echo_goal)
        assert read_answers("done") == []
        os.utime(file, (1, 1))  # The writer stalls for longer than the debounce time.
        process_inbox(INBOX, echo_goal)
        writer.write("  the rest\n")
    os.utime(next(INBOX.rglob("*.yaml")), (1, 1))
    for _ in range(2):
        process_inbox(INBOX, echo_goal)
    assert read_answers("done") == ["Say\n", "Say the rest\n"]


def test_renamed_archive_does_not_rerun():
    write_task("goal: one")
    process_inbox(INBOX, echo_goal)
    next(INBOX.glob("done/*")).rename(INBOX / "done/my name")
    process_inbox(INBOX, echo_goal)
    assert read_answers("done") == ["one\n"]


def test_open_file_runs_once():
    with write_task("goal: one").open():
        process_inbox(INBOX, echo_goal)
    process_inbox(INBOX, echo_goal)
    assert read_answers("done") == ["one\n"]


def test_directory_with_a_task_name_is_ignored():
    directory = INBOX / "a.task.yaml"
    directory.mkdir(parents=True)
    os.utime(directory, (1, 1))
    process_inbox(INBOX, echo_goal)
    assert list(INBOX.iterdir()) == [directory]
