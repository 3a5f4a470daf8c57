import random
import re

import pytest

from lessons.coding import CODING_TOOLS
from lessons.compaction import (
    DEFAULT_THRESHOLD_CHARS,
    SUMMARY_HEADING,
    add_compaction,
    compact_now,
    count_chars,
    run_lesson,
)
from lessons.helpers.messages import build_feedback_message
from simple_agent import connect, run, tool_result
from tests.fake_provider import Reply, build_call_reply, build_error_response


@pytest.mark.parametrize("seed", range(2))
def test_long_conversation_stays_small_and_sendable(
    server, run_agent, spec, workspace, seed
):
    rng = random.Random(seed)
    (workspace / "a").write_text("word " * 100)

    def build_reply(request):
        if request.model == "cheap":
            assert request.tools == []
            return "It read a file. " * rng.choice([1, 999])
        if seed and rng.random() < 0.2:
            return "answer"
        return Reply(calls=[("read_file", {"path": "a"})] * rng.randint(1, 3))

    server.script += [build_reply] * 200
    typed = "THE TASK\n" * (8 if seed else 1)  # With seed 0 it is one long turn.
    run_agent(
        "--model",
        spec,
        "--compact-at",
        4000,
        "--summary-model",
        "chat:cheap",
        typed=typed,
        main=run_lesson,
    )
    steps = [request for request in server.requests if request.model == "test"]
    assert all(
        "THE TASK" in step.text and step.text.count("word ") <= 800 for step in steps
    )
    assert steps[-1].text.count(SUMMARY_HEADING.strip()) == 1
    assert 0 < len(server.requests) - len(steps) < len(steps)


def test_failed_summary_loses_nothing(server, run_agent, workspace):
    (workspace / "a").write_text("word " * 200)
    server.script += [build_call_reply("read_file", path="a")] * 2 + [
        build_error_response(403, "no"),
        "done",
    ]
    result = run_agent("go", "--compact-at", 1500, main=run_lesson)
    assert (
        "Not compacted" in result.err and server.requests[-1].text.count("word ") == 400
    )


def test_truncated_summary_replaces_nothing(server, run_agent, workspace):
    (workspace / "a").write_text("word " * 200)
    server.script += [build_call_reply("read_file", path="a")] * 2 + [
        Reply("It", is_truncated=True),
        "done",
    ]
    result = run_agent("go", "--compact-at", 2000, main=run_lesson)
    assert (
        "did not finish" in result.err
        and server.requests[-1].text.count("word ") == 400
    )


def test_step_that_overflows_the_context_is_truncated(
    server, run_agent, spec, workspace
):
    def build_reply(request):
        if request.size > 15_000:
            return build_error_response(400, "Trop long")
        return "done" if request.tools else "It read twenty pages."

    (workspace / "a").write_text("word " * 1900)
    server.script += [
        Reply(calls=[("read_file", {"path": "a"})] * 20),
        *[build_reply] * 99,
    ]
    result = run_agent("THE TASK", "--model", spec, main=run_lesson)
    assert (result.status, result.out) == (0, "done\n")
    assert "THE TASK" in server.requests[-1].text
    assert server.requests[-1].text.count("cut from 9500 characters") == 20
    assert all(request.tools for request in server.requests)  # Nothing was summarised.


def test_rejection_that_is_not_an_overflow_loses_nothing(server, run_agent, workspace):
    def build_reply(request):
        return (
            build_error_response(400, "A tool is wrong")
            if request.tools
            else "A summary"
        )

    (workspace / "a").write_text("word " * 1000)
    server.script += [build_call_reply("read_file", path="a"), *[build_reply] * 9]
    result = run_agent(typed="go\n/context\n", main=run_lesson)
    assert "A tool is wrong" in result.err and "user | Summary of" not in result.err


def test_summarized_file_must_be_read_again(server, run_agent, workspace):
    (workspace / "a").write_text("word " * 200)
    (workspace / "b").write_text("text " * 200)
    server.script += [
        build_call_reply("read_file", path="a"),
        build_call_reply("read_file", path="b"),
    ]
    server.script += [
        "A summary",
        build_call_reply("write_file", path="a", content="x" * 600),
    ]
    server.script += ["done"] * 2
    result = run_agent("go", "--compact-at", 2000, main=run_lesson)
    assert "Compacting" in result.err and "have not read all of a" in result.err
    assert (workspace / "a").read_text() == "word " * 200


def build_page_reader(max_request_bytes=float("inf")):
    """Return a scripted model that reads each page of `a`, and then answers."""

    def build_reply(request):
        if request.size > max_request_bytes:
            return build_error_response(400, "Too long")
        if not request.tools:
            return "A summary"
        if "END OF FILE" in request.text:
            return "done"
        offsets = re.findall(r"go on with offset=(\d+)", request.text)
        return build_call_reply(
            "read_file", path="a", offset=int(offsets[-1]) if offsets else 0
        )

    return build_reply


def test_175_kb_file_is_read_with_no_compaction(server, workspace):
    (workspace / "a").write_text("word " * 35_000 + "END OF FILE")
    server.script += [build_page_reader()] * 20
    model = add_compaction(
        connect("chat:m"), connect("chat:m"), DEFAULT_THRESHOLD_CHARS
    )
    assert run([{"role": "user", "content": "go"}], model, CODING_TOOLS) == "done"
    assert len(server.requests) == 5


def test_small_context_sees_every_page_whole(server, run_agent, workspace):
    (workspace / "a").write_text("word " * 6000 + "END OF FILE")
    server.script += [build_page_reader(max_request_bytes=9000)] * 99
    result = run_agent("go", "--compact-at", 4000, main=run_lesson)
    steps = [request for request in server.requests if request.tools]
    assert result.out == "done\n" and all(step.size <= 9000 for step in steps)
    assert not any("cut from" in step.text for step in steps)


@pytest.mark.parametrize(
    "offsets", [[0, 4000, 8000], [0, 4000, 8000, 0], [0, 4000, 8000, 8000]]
)
@pytest.mark.parametrize("line", ["same line\n", "{:09}\n"])
def test_partly_summarized_file_is_not_overwritten(
    server, run_agent, workspace, offsets, line
):
    text = "".join(map(line.format, range(1200)))
    (workspace / "a").write_text(text, newline="")
    steps = [
        build_call_reply("read_file", path="a", offset=offset) for offset in offsets
    ]
    steps += [build_call_reply("write_file", path="a", content="x" * 7000), "done"]
    server.script += [lambda request: steps.pop(0) if request.tools else "Pages"] * 20
    result = run_agent("go", "--compact-at", 6000, main=run_lesson)
    assert "have not read all of a" in result.err
    assert (workspace / "a").read_text() == text


def test_file_that_is_still_in_the_list_stays_read(server, run_agent, workspace):
    (workspace / "a").write_text("word " * 200)
    (workspace / "b").write_text("text " * 200)
    steps = [
        build_call_reply("read_file", path="a"),
        build_call_reply("read_file", path="b"),
    ]
    steps += [build_call_reply("write_file", path="b", content="x" * 600), "done"]
    server.script += [lambda request: steps.pop(0) if request.tools else "Pages"] * 9
    result = run_agent("go", "--compact-at", 2000, main=run_lesson)
    assert "Compacting" in result.err and (workspace / "b").read_text() == "x" * 600


@pytest.mark.parametrize(
    "later_messages",
    [
        [],
        [build_feedback_message("You are repeating yourself")],
        [
            {"role": "assistant", "content": "(I was stopped.)"},
            {"role": "user", "content": "continue"},
        ],
    ],
)
def test_unseen_result_is_never_summarized(server, later_messages):
    messages = [{"role": "user", "content": "go"}]
    for text in "old", "new":
        tool_call = {"id": text, "name": "read_file", "arguments": {}}
        messages.append({"role": "assistant", "content": "", "calls": [tool_call]})
        messages.append(tool_result(tool_call, f"{text} " * 200))
    messages += later_messages
    expected = messages[3:]
    server.script.append("A summary")
    compact_now(messages, connect("chat:m"), 1000)
    assert messages[2:] == expected and "new" not in server.requests[0].text


def test_overflow_summarizes_only_the_steps_that_were_seen(
    server, run_agent, workspace
):
    (workspace / "a").write_text("word " * 3500 + "END OF FILE")
    server.script += [build_page_reader(max_request_bytes=16_000)] * 20
    result = run_agent("go", main=run_lesson)
    assert result.out == "done\n" and "A summary" in server.requests[-1].text
    assert not any(
        "END OF FILE" in request.text
        for request in server.requests
        if not request.tools
    )
    assert "cut from" not in server.requests[-1].text


def test_threshold_below_the_minimum_is_rejected(server, run_agent):
    result = run_agent("go", "--compact-at", -5, main=run_lesson)
    assert result.status == 2 and "1000 or more" in result.err


def test_file_preview_counts_towards_the_threshold():
    assert count_chars([{"role": "user", "content": "go", "preview": "abc"}]) == 5
