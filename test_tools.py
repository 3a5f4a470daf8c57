"""The tools' tests, written as examples. When you add a tool, copy one of these.

    uv run pytest test_tools.py

A tool is an ordinary function, so a test just calls it.
"""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import tools
from simple_agent import describe, dispatch, run
from tools import (
    TOOLS,
    ascii,
    curl,
    list_files,
    ping,
    read_file,
    run_python,
    run_script,
    write_file,
)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test gets an empty workspace, and approves everything, as with --yes."""
    monkeypatch.setenv("AGENT_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("AGENT_YES", "yes")
    return tmp_path


def test_ascii_draws_a_banner():
    assert "| |__ (_)" in ascii("hi")


def test_written_file_can_be_listed_and_read():
    write_file("notes/today.txt", "Buy milk")
    assert list_files() == "notes/"
    assert list_files("notes") == "today.txt  8"
    assert read_file("notes/today.txt") == "Buy milk"


def test_long_file_is_paginated(workspace):
    (workspace / "long.txt").write_text("x" * 9800 + "the end")
    assert "go on with offset=9800" in read_file("long.txt")
    assert read_file("long.txt", offset=9800) == "the end"


def test_file_must_be_read_before_it_is_replaced(workspace):
    (workspace / "diary.txt").write_text("Monday")
    with pytest.raises(ValueError, match="have not read"):
        write_file("diary.txt", "Tuesday")

    write_file("diary.txt", read_file("diary.txt") + ", Tuesday")
    assert read_file("diary.txt") == "Monday, Tuesday"


def test_replaced_file_is_backed_up(workspace):
    write_file("plan.txt", "Dig")
    write_file("plan.txt", "Dig, sow")
    (backup,) = workspace.glob(".simple-agent/*/plan.txt")
    assert backup.read_text() == "Dig"


def test_files_outside_the_workspace_are_refused():
    with pytest.raises(ValueError, match="outside the workspace"):
        read_file("../.env")


def test_run_python_reports_status_and_output():
    write_file("greet.py", "import sys; print('Hello,', sys.argv[1])")
    assert run_python("greet.py", ["Ada"]) == "Exit status 0\nHello, Ada\n"


def test_script_is_killed_at_the_timeout():
    write_file("sleep.py", "import time; print('Started'); time.sleep(999)")
    result = run_script("sleep.py", timeout_seconds=2)
    assert result.limit_error == "Timed out after 2 s"
    assert result.output == "Started\n"


def test_ping_reaches_the_loopback_address(monkeypatch):
    # With no ping program, the tool connects to a TCP port, so listen on one.
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(tools, "PING_FALLBACK_PORT", server.getsockname()[1])
        result = ping("127.0.0.1")
    assert result.startswith(("Exit status 0", "A TCP connect"))
    assert "127.0.0.1" in result


def test_ping_rejects_an_invalid_host():
    with pytest.raises(ValueError, match="host name"):
        ping("localhost; echo hi")


class PageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<h1>Hello</h1>")


def test_curl_fetches_a_page():
    # Port 0 means any free port.
    with HTTPServer(("127.0.0.1", 0), PageHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = curl(f"http://127.0.0.1:{server.server_port}/")
    assert result.startswith("HTTP 200 OK")
    assert result.endswith("\n\nHello")


def test_curl_rejects_other_url_schemes():
    with pytest.raises(ValueError, match="http"):
        curl("file:///etc/passwd")


def test_schema_comes_from_type_hints_and_docstring():
    def add_numbers(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    schema = describe("add_numbers", add_numbers)
    assert schema["description"] == "Add two numbers."
    assert schema["parameters"]["properties"]["a"]["type"] == "integer"
    assert schema["parameters"]["required"] == ["a"]


def test_failed_call_returns_error_text():
    call = {"name": "read_file", "arguments": {"path": "missing.txt"}}
    result = dispatch(call, TOOLS)
    assert result.startswith("Error:") and "missing.txt" in result


def test_full_turn_with_a_scripted_model(workspace):
    """A model is only a function, so a test can replace it with a fake."""
    (workspace / "note.txt").write_text("Buy milk")

    def scripted_model(messages, schemas):
        if messages[-1]["role"] == "user":
            call = {"id": "1", "name": "read_file", "arguments": {"path": "note.txt"}}
            return {"role": "assistant", "content": "", "calls": [call]}
        answer = f"It says: {messages[-1]['content']}"
        return {"role": "assistant", "content": answer, "calls": []}

    messages = [{"role": "user", "content": "What does my note say?"}]
    assert run(messages, scripted_model, TOOLS) == "It says: Buy milk"

    roles = [message["role"] for message in messages]
    assert roles == ["user", "assistant", "tool", "assistant"]
