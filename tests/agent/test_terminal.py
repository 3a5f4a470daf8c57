"""The REPL in a real pseudo-terminal: prompts, pastes, Ctrl-C and the status line."""

import io
import re
import threading
import time
from pathlib import Path

import pytest

from simple_agent import STATUS_LINE
from tests.agent.helpers import build_quota_error
from tests.conftest import AGENT_PATH, BUILTIN_TOOL_NAMES, run_interpreter, wait_until
from tests.fake_provider import build_call_reply, build_error_response

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
PASTE_MODE_OFF = "\x1b[?2004l"
UP_ARROW = "\x1b[A"
REDIRECTED_AGENT_SOURCE = """import os, simple_agent
os.dup2(os.open("stdout.txt", os.O_CREAT | os.O_WRONLY), 1)
simple_agent.main()"""


class DelayedReply:
    """A script entry that blocks the server until the test sets `is_released`."""

    def __init__(self, reply):
        self.reply = reply
        self.is_requested = threading.Event()
        self.is_released = threading.Event()

    def __call__(self, request):
        self.is_requested.set()
        self.is_released.wait(20)
        return self.reply


def record_output(child):
    child.logfile_read = io.BytesIO()
    return child


def render_screen(child):
    """Return the visible lines, after carriage returns and backspaces take effect."""
    lines = []
    for raw_line in child.logfile_read.getvalue().decode().split("\n"):
        cells, column = [], 0
        for character in raw_line:
            if character == "\r":
                column = 0
            elif character == "\b":
                column = max(column - 1, 0)
            else:
                cells[column : column + 1] = character
                column += 1
        lines.append("".join(cells).rstrip())
    return lines


def paste_and_submit(child, chunks):
    """Send `chunks` as one bracketed paste, and then press Enter."""
    for chunk in PASTE_START, *chunks, PASTE_END, "\r":
        child.send(chunk)
        time.sleep(0.03)
    child.expect_exact(PASTE_MODE_OFF)


# ---- The human model


def test_first_session_with_history_ctrl_c_and_eof(spawn_terminal):
    child = spawn_terminal(AGENT_PATH, "--model=human")
    child.expect("human.*play the model.*you>")
    child.sendline("draw hi")
    child.expect("Type an answer.*model>")
    child.sendline('ascii("hi")')
    child.expect(r"\|_\| \|_\|_\|.*model>")
    child.sendintr()
    child.expect(r"stopped \| Interrupted.*you>")
    child.send(f"{UP_ARROW}{UP_ARROW} again\r")
    child.expect(r"user \| draw hi again.*model>")
    child.sendeof()
    child.expect("stopped.*you>")
    child.sendeof()
    assert b"Traceback" not in child.read()
    assert child.wait() == 0


def test_tools_are_described_once_and_each_rejection_has_a_reason(spawn_terminal):
    child = record_output(spawn_terminal(AGENT_PATH, "--model=human", "draw hi"))
    child.expect("model>")
    for line, reason in [
        ("", "cannot be blank"),
        ("/reset", "Only /quit"),
        ("ascii(hi)", "must be a literal"),
    ]:
        child.sendline(line)
        child.expect(rf"refused \| [^\n]*{reason}.*model>")
    child.sendline('ascii("hi")')
    child.expect(r"assistant \| ascii\(text='hi'\).*model>")
    child.sendline("done")
    child.read()

    output = child.logfile_read.getvalue().decode()
    for name in BUILTIN_TOOL_NAMES:
        assert output.count(f"can call | {name}(") == 1
    assert re.search(r"can call \| [\w, ]*read_file, write_file", output)
    assert STATUS_LINE not in output
    assert child.wait() == 0


# ---- The status line


def test_status_line_is_shown_during_each_request_and_then_erased(
    server, spawn_terminal
):
    replies = [DelayedReply(build_call_reply("list_files")), DelayedReply("ok")]
    server.script += replies
    child = record_output(spawn_terminal(AGENT_PATH, "go"))
    for reply in replies:
        child.expect_exact(STATUS_LINE)
        assert render_screen(child)[-1] == STATUS_LINE
        reply.is_released.set()
    child.read()
    expected = [" assistant | list_files()", "      tool | (empty)", "ok", ""]
    assert render_screen(child)[-4:] == expected
    assert STATUS_LINE not in render_screen(child)


@pytest.mark.parametrize(
    ("spec", "error"),
    [
        ("openai", build_error_response(500, "oops")),
        ("gemini", build_quota_error("0s")),
    ],
)
def test_status_line_is_shown_during_a_retry(server, spawn_terminal, spec, error):
    reply = DelayedReply("ok")
    server.script += [error, reply]
    child = record_output(spawn_terminal(AGENT_PATH, "go", "--model", spec))
    assert reply.is_requested.wait(20)
    child.read_nonblocking(size=10_000)
    last_visible_line = [line for line in render_screen(child) if line][-1]
    assert "waiting" in last_visible_line
    reply.is_released.set()
    child.read()
    assert render_screen(child)[-2:] == ["ok", ""]
    assert STATUS_LINE not in "".join(render_screen(child))


def test_status_line_is_erased_before_an_error(server, spawn_terminal):
    server.script.append(build_error_response(400, "No"))
    child = record_output(spawn_terminal(AGENT_PATH, "go"))
    assert STATUS_LINE.encode() in child.read()
    assert render_screen(child)[-2].startswith("   stopped | HTTP 400")
    assert STATUS_LINE not in render_screen(child)


def test_pipe_gets_no_status_line(server):
    server.script += [
        build_error_response(500, "oops"),
        build_call_reply("list_files"),
        "ok",
    ]
    process = run_interpreter(AGENT_PATH, "go", typed=b"", encoding=None)
    assert process.stdout.splitlines() == [b"ok"]
    labels = [line.partition(b"|")[0].strip() for line in process.stderr.splitlines()]
    assert labels == [b"model", b"workspace", b"workspace", b"assistant", b"tool"]
    assert b"\b" not in process.stderr


def test_redirected_stdout_gets_only_the_answer(server, spawn_terminal):
    server.script.append("ok")
    child = spawn_terminal("-c", REDIRECTED_AGENT_SOURCE, "go")
    assert STATUS_LINE.encode() in child.read()
    assert Path("stdout.txt").read_bytes() == b"ok\n"


# ---- Ctrl-C


def test_ctrl_c_during_a_request_replaces_the_status_line(server, spawn_terminal):
    reply = DelayedReply("never shown")
    server.script.append(reply)
    child = record_output(spawn_terminal(AGENT_PATH, "go"))
    assert reply.is_requested.wait(20)
    child.expect_exact(STATUS_LINE)
    child.sendintr()
    child.read()
    reply.is_released.set()
    assert render_screen(child)[-2].removeprefix("^C") == "   stopped | Interrupted"
    assert child.wait() == 130


def test_ctrl_c_interrupts_a_retry_delay(server, spawn_terminal):
    server.script.append(build_quota_error("98s"))
    child = spawn_terminal("-m", "simple_agent", "--model=gemini", "go")
    child.expect("99 s")
    child.sendintr()
    child.expect_exact("stopped | Interrupted")
    assert child.wait() == 130


# ---- Pastes


def test_long_paste_is_one_message_with_stdout_redirected(server, spawn_terminal):
    server.script.append("done")
    child = spawn_terminal("-c", REDIRECTED_AGENT_SOURCE)
    child.expect("you>")
    paste_and_submit(child, ["x" * 500] * 20)
    wait_until(lambda: Path("stdout.txt").read_text() == "done\n")
    assert server.requests[0].history[-1]["content"] == "x" * 10_000


def test_multiline_paste_in_chunks_is_one_message(server, spawn_terminal):
    server.script.append("done")
    child = spawn_terminal(AGENT_PATH)
    child.expect("you>")
    lines = [f"line number {index}" for index in range(12)]
    paste_and_submit(child, [f"{line}\r" for line in lines])
    child.expect("done")
    assert server.requests[0].history[-1]["content"] == "\n".join(lines)
