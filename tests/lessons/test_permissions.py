import io
import os
import socket
import time

import pytest

from lessons import coding
from lessons.code_action import add_code_tool
from lessons.permissions import PARSER, build_policy, run_lesson
from simple_agent import describe, dispatch
from tests.fake_provider import Reply, build_call_reply
from tools import TOOLS

WRITE_AND_DRAW = Reply(
    calls=[("write_file", {"path": "a", "content": "x"}), ("ascii", {"text": "hi"})]
)


@pytest.mark.parametrize(
    ("flags", "allow_tools", "is_written", "is_drawn"),
    [
        ([], "", False, True),
        (["--allow", "write_file"], "", True, True),
        ([], "write_file", True, False),
        ([], "write_file, ascii", True, True),
        (["--ask", "ascii"], "write_file,ascii", True, False),
        (["--deny", "write_file", "--allow", "write_file", "--yes"], "", False, True),
    ],
)
def test_rule_precedence(
    server, run_agent, workspace, flags, allow_tools, is_written, is_drawn
):
    os.environ["ALLOW_TOOLS"] = allow_tools
    server.script += [WRITE_AND_DRAW, "done"]
    result = run_agent("go", *flags, main=run_lesson)
    assert (workspace / "a").exists() == is_written
    assert ("| |__" in result.err) == is_drawn


def test_unknown_tool_name_is_rejected(run_agent):
    result = run_agent("--deny", "wirte_file", main=run_lesson)
    assert result.status == 2 and "wirte_file" in result.err


@pytest.mark.parametrize("value", ["-1", "x"])
def test_invalid_pause_is_a_usage_error(run_agent, value):
    result = run_agent(f"--pause={value}", main=run_lesson)
    assert result.status == 2 and "0 or more steps" in result.err


def test_rule_on_another_tool_is_not_extended():
    policy = build_policy(PARSER.parse_args(["--deny=write_file"]), TOOLS, set())
    assert policy.deny == {"write_file"}


def test_pause_without_a_terminal_stops_the_turn(server, run_agent):
    server.script += [build_call_reply("list_files")] * 3
    assert run_agent("go", "--pause", 2, main=run_lesson).status == 1
    assert len(server.requests) == 2


def test_approval_and_pause_prompts_in_a_terminal(server, spawn_terminal, workspace):
    server.script += [WRITE_AND_DRAW, build_call_reply("list_files"), "done"]
    child = spawn_terminal("-m", "lessons.permissions", "--pause", 1, "go")
    for question, answer in (
        ("Allow write_file.*refuse>", "y"),
        ("guidance>", ""),
        ("guidance>", "Stop"),
    ):
        child.expect(question)
        child.sendline(answer)
        child.expect("\n")
    child.expect("done")
    assert (workspace / "a").exists()
    assert server.requests[-1].history[-1]["content"] == "Stop"


@pytest.mark.parametrize(
    "request_call",
    [
        build_call_reply("curl", url="http://a.test/?q=x"),
        build_call_reply("ping", host="a.test"),
    ],
)
def test_allow_does_not_bypass_the_leak_approval(
    server, run_agent, workspace, monkeypatch, request_call
):
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"{host} was resolved without approval"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    (workspace / "a").write_text("private")
    server.script += [build_call_reply("read_file", path="a"), request_call, "done"]
    result = run_agent("go", "--allow", "curl,ping", main=run_lesson)
    assert "needs approval" in result.err


@pytest.mark.parametrize("is_typeahead", [False, True])
def test_pending_input_does_not_answer_a_question(
    server, spawn_terminal, workspace, is_typeahead
):
    def type_while_waiting(request):
        if not is_typeahead:
            child.sendline("yes")
            time.sleep(0.2)  # The terminal queues input asynchronously.
        return build_call_reply("write_file", path="a", content="x")

    server.script += [type_while_waiting, "done"]
    child = spawn_terminal("-m", "lessons.permissions")
    child.expect("you>")
    # prompt_toolkit reads both lines at once, and keeps the second as typeahead.
    child.send("go\ryes\r" if is_typeahead else "go\r")
    child.expect("refuse>")
    child.sendline("not now")
    child.expect("done")
    assert "not now" in server.requests[-1].text and not (workspace / "a").exists()


def build_wrapped_tools(*flags):
    """Wrap the tools before add_code_tool() gets them, and then wrap run_code."""
    tools = TOOLS | coding.CODING_TOOLS
    args = PARSER.parse_args(flags)
    policy = build_policy(
        args, [*tools, "run_code"], set(), self_approving_names={"shell"}
    )
    tools = add_code_tool({name: policy.wrap_tool(name, tools[name]) for name in tools})
    return tools | {"run_code": policy.wrap_tool("run_code", tools["run_code"])}


def run_code(code, *flags):
    tool_call = {"name": "run_code", "arguments": {"code": code}}
    return dispatch(tool_call, build_wrapped_tools(*flags))


def test_run_code_is_a_tool_name_in_a_policy():
    assert "needs approval" in run_code("print(1)")
    assert "denied run_code" in run_code("print(1)", "--deny", "run_code")


@pytest.mark.parametrize(
    ("code", "flags", "expected"),
    [
        ("write_file('a', 'x')", ["--deny", "write_file"], "denied write_file"),
        ("write_file('a', 'x')", [], "needs approval"),
        ("shell('echo x > a')", [], "needs approval"),
    ],
)
def test_policy_applies_to_calls_from_code(landlock, workspace, code, flags, expected):
    assert expected in run_code(code, "--allow", "run_code", *flags)
    assert not (workspace / "a").exists()


def test_code_can_call_an_allowed_tool(landlock, workspace):
    run_code("write_file('a', 'x')", "--allow", "run_code,write_file")
    assert (workspace / "a").read_text() == "x"


def test_wrapper_keeps_the_schema_and_attributes():
    tools = build_wrapped_tools()
    assert describe("shell", tools["shell"]) == describe("shell", coding.shell)
    assert tools["shell"].is_self_displaying
    assert tools["read_file"].max_result_chars == coding.read_file.max_result_chars


SHELL_AGENT = """
from lessons import coding, permissions
from lessons.helpers.repl import hide_self_displayed
from simple_agent import configure_process, main, show_message
args = configure_process(None, permissions.PARSER)
policy = permissions.build_policy(args, ["shell"], set(), {"shell"})
tools = {"shell": policy.wrap_tool("shell", coding.shell)}
with permissions.use_extended_approval():
    main(tools=tools, show=hide_self_displayed(show_message, tools), argv=args)
"""


@pytest.mark.parametrize("flags", [[], ["--allow", "shell"], ["--yes"]])
def test_granted_command_is_shown_once_per_call(server, spawn_terminal, flags):
    server.script += [build_call_reply("shell", command="echo $((6 * 7))")] * 2 + [
        "done"
    ]
    child = spawn_terminal("-c", SHELL_AGENT, "go", *flags)
    child.logfile_read = transcript = io.BytesIO()
    if not flags:
        child.expect("refuse>")
        child.sendline("always")
    child.expect("done")
    assert transcript.getvalue().count(b"6 * 7") == 2
    assert transcript.getvalue().count(b"42\r\n") == 2
