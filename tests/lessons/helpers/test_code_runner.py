"""Tests of code_runner.py, and of code_guest.py, which runs only through it."""

import os
import time
from dataclasses import replace
from typing import Literal

import pytest

import tools
from lessons.helpers import code_runner
from lessons.helpers.code_runner import execute_code, format_signature
from simple_agent import describe
from tests.conftest import list_names, read_backups
from tools import CONTEXT, TOOLS


def refuse_approval(question):
    raise PermissionError("the user said no")


def test_side_effect_happens_once_for_each_call(sandboxed):
    sent_texts = []

    def send_text(text: str) -> int:
        sent_texts.append(text)
        return len(sent_texts)

    code = 'print(send_text("a"), send_text("a"), send_text(text="b"))'
    assert execute_code(code, {"send-text": send_text}).output == "1 2 3\n"
    assert sent_texts == ["a", "a", "b"]


def test_code_and_tools_see_the_same_files(sandboxed, workspace):
    code = """
open("a.py", "w").write("open('b.txt', 'w').write('two'); print('ran')")
print(run_python("a.py").strip(), open("b.txt").read(), read_file("b.txt"))
write_file("b.txt", "three")
print(open("b.txt").read())"""
    result = execute_code(code, TOOLS)
    assert result.output == "ran two two\nthree\n" and result.is_success
    assert sorted(result.written_names) == list_names(workspace) == ["a.py", "b.txt"]


@pytest.mark.parametrize(
    "last_line", ["1 / 0", 'read_file("missing")', "raise SystemExit(3)"]
)
def test_failure_discards_the_changes_of_code_and_tools(
    sandboxed, workspace, last_line
):
    (workspace / "a.txt").write_text("old")
    code = 'write_file("a.txt", read_file("a.txt") + "!")\nopen("b", "w").close()\n'
    result = execute_code(code + last_line, TOOLS)
    assert not result.is_success and "Nothing was saved" in result.notes[0]
    assert os.listdir(workspace) == ["a.txt"]
    assert (workspace / "a.txt").read_text() == "old"


def test_only_the_original_file_is_backed_up(workspace):
    (workspace / "a.txt").write_text("0")
    code = 'for _ in range(3): write_file("a.txt", read_file("a.txt") + "1")'
    execute_code(code, TOOLS)
    assert (workspace / "a.txt").read_text() == "0111"
    assert read_backups("a.txt") == [b"0"]


def test_write_file_replaces_only_a_file_that_was_read(workspace):
    (workspace / "a.txt").write_text("old")
    write_code = 'write_file("a.txt", "new")'
    assert "you have not read" in execute_code(write_code, TOOLS).output
    execute_code('read_file("a.txt")', TOOLS)
    assert execute_code(write_code, TOOLS).is_success


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_file_returns_the_whole_text_with_no_footer(workspace, encoding):
    (workspace / "a.csv").write_bytes(("café,1\r\n" * 5_000).encode(encoding))
    code = 'lines = read_file("a.csv").splitlines()\nprint(len(lines), *set(lines))'
    assert execute_code(code, TOOLS).output == "5000 café,1\n"


def test_failed_script_raises_with_its_output(workspace):
    (workspace / "a.py").write_text("raise KeyError('price')")
    output = execute_code('run_python("a.py")', TOOLS).output
    assert "ToolError: Exit status 1" in output and "KeyError: 'price'" in output


def test_error_names_the_line_and_omits_the_runner(sandboxed):
    output = execute_code("x = 1\nprint(y)", {}).output
    assert output.startswith("<code>, line 2: print(y)\nNameError")
    assert "SyntaxError" in execute_code("print(", {}).output


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('ascii("a", "b")', "takes only: text"),
        ('ascii("a", text="b")', "multiple values"),
        ("ascii()", "Field required"),
        ('read_file(".env")', "may hold secrets"),
        ('open(".env")', "FileNotFoundError"),
        ('read_file("../home/job.json")', "outside the workspace"),
    ],
)
def test_invalid_call_is_an_error_in_the_code(workspace, code, expected):
    (workspace / ".env").write_text("KEY=secret")
    result = execute_code(code, TOOLS)
    assert expected in result.output and not result.is_success


def test_network_call_needs_approval_because_code_can_read_files(workspace):
    (workspace / "a.txt").write_text("private")

    def send_request(url: str) -> None:
        tools.approve_destination(url)

    with CONTEXT.set(replace(CONTEXT.get(), approval_handler=refuse_approval)):
        result = execute_code('fetch(open("a.txt").read())', {"fetch": send_request})
    assert "ToolError: the user said no" in result.output


def test_direct_request_is_told_to_use_a_tool(sandboxed, server):
    code = f"import urllib.request; urllib.request.urlopen({server.url!r})"
    assert "such as curl" in execute_code(code, TOOLS).output
    assert not server.requests


def test_api_key_in_a_value_is_redacted():
    os.environ["OPENAI_API_KEY"] = "sk-dummy-123456"
    functions = {"get_settings": lambda: {"key": os.environ["OPENAI_API_KEY"]}}
    output = execute_code('get_settings()["key"][::-1]', functions).output
    assert output == "[redacted API key]"[::-1] + "\n"


def test_instruction_file_needs_one_approval(workspace, questions):
    code = 'write_file("AGENTS.md", "Be brief.")'
    with CONTEXT.set(replace(CONTEXT.get(), approval_handler=refuse_approval)):
        result = execute_code(code, TOOLS)
    assert "the user said no" in result.notes[0] and not list_names(workspace)
    assert execute_code(code, TOOLS).is_success
    assert len(questions) == 1 and "Be brief." in questions[0]


def test_code_needs_approval_with_no_sandbox(workspace, questions):
    os.environ["AGENT_NO_SANDBOX"] = "yes"
    code = 'write_file("a.txt", "x")'
    context = replace(CONTEXT.get(), approval_handler=refuse_approval)
    with CONTEXT.set(context), pytest.raises(PermissionError):
        execute_code(code, TOOLS)
    assert not list_names(workspace)
    assert execute_code(code, TOOLS).is_success and code in questions[0]


def test_interrupt_in_a_tool_discards_the_changes(workspace):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute_code(
            'open("a", "w").close()\ninterrupt()', {"interrupt": raise_interrupt}
        )
    assert not list_names(workspace)


def test_time_in_a_tool_is_not_part_of_the_timeout(monkeypatch):
    offset_seconds = 0
    monotonic = time.monotonic

    def wait_for_user():
        nonlocal offset_seconds
        offset_seconds += 10 * tools.TIMEOUT_SECONDS

    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + offset_seconds)
    assert execute_code("wait(); wait()", {"wait": wait_for_user}).is_success


def test_endless_calls_stop_at_the_limit(monkeypatch):
    monkeypatch.setattr(code_runner, "MAX_TOOL_CALLS", 5)
    with pytest.raises(ValueError, match="exceeded 5 tool calls"):
        execute_code("while True: list_files()", TOOLS)


def test_workspace_module_is_importable_but_cannot_break_the_runner(
    sandboxed, workspace
):
    (workspace / "json.py").write_text("raise SystemExit(9)")
    (workspace / "prices.py").write_text("TEA = 2")
    assert execute_code("import prices\nprices.TEA", TOOLS).output == "2\n"


def test_signature_keeps_constraints_that_a_type_name_would_lose():
    def order_drinks(names: list[str], size: Literal["S", "L"] = "S"):
        """Order
        drinks."""

    assert format_signature(describe("order", order_drinks)) == (
        'order(names: list[str], size: {"enum": ["S", "L"], "type": "string"} = ...)'
        "  # Order drinks."
    )
