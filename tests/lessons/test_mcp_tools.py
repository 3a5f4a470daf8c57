import asyncio
import os
import random
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from simple_agent import ErrorText, dispatch
from tests.conftest import wait_until
from tests.fake_provider import Reply, build_call_reply
from tools import CONTEXT

mcp = pytest.importorskip("mcp")
from lessons import mcp_tools  # noqa: E402
from lessons.mcp_tools import PARSER, connect_servers, run_lesson  # noqa: E402

SERVER_ARGV = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
SERVER_COMMAND = shlex.join(SERVER_ARGV)


@contextmanager
def start_http_server(transport):
    with subprocess.Popen([*SERVER_ARGV, transport], stdout=subprocess.PIPE) as process:
        try:
            path = "sse" if transport == "sse" else "mcp"
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/{path}"
        finally:
            process.kill()


def test_stdio_server_gets_only_named_variables_and_results_are_truncated(
    server, run_agent
):
    os.environ["TOKEN"] = "for the server"
    calls = [
        ("mcp_text_repeat_2", {"name": "TOKEN"}),
        ("mcp_text_repeat_2", {"name": "OPENAI_API_KEY"}),
        ("mcp_text_repeat", {"text": "ab", "times": 99999}),
    ]
    server.script += [Reply(calls=calls), "ok"]
    flags = ["--mcp", SERVER_COMMAND, "--mcp-env", "TOKEN", "--yes"]
    run_agent("go", *flags, main=run_lesson)

    token, key, long_text = (item["output"] for item in server.requests[1].history[-3:])
    assert token == "<for the server>"
    assert key.startswith("Error: ") and "dummy" not in key
    assert long_text.startswith("abab") and len(long_text) <= 10_000


def test_http_call_requires_approval(server, run_agent):
    with start_http_server("http") as url:
        for flags, expected in ([], "needs approval"), (["--yes"], "ababab"):
            server.script += [
                build_call_reply("mcp_text_repeat", text="ab", times=3),
                "ok",
            ]
            argv = ["go", "--model=gemini", "--mcp", url, *flags]
            assert expected in run_agent(*argv, main=run_lesson).err


def test_missing_mcp_flag_is_a_usage_error(run_agent):
    result = run_agent(main=run_lesson)
    assert result.status == 2 and "--mcp" in result.err


@pytest.mark.parametrize("command", ["no-such-program", "", "unclosed 'quote"])
def test_startup_failure_is_a_usage_error(run_agent, command):
    result = run_agent("--mcp", command, main=run_lesson)
    assert result.status == 2 and "No MCP server" in result.err


def test_server_without_tools_is_a_usage_error(run_agent):
    Path("empty.py").write_text("""
import anyio, mcp.server
async def serve():
    server = mcp.server.Server("empty")
    async with mcp.stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())
anyio.run(serve)""")
    command = shlex.join([sys.executable, "empty.py"])
    result = run_agent("--mcp", command, main=run_lesson)
    assert result.status == 2 and "Cannot list the tools" in result.err


def test_two_servers_get_unique_names_and_restart_after_a_crash(server, run_agent):
    server.script += [
        build_call_reply("mcp_link"),
        build_call_reply("mcp_crash"),
        build_call_reply("mcp_link"),
        "ok",
    ]
    flags = ["--mcp", SERVER_COMMAND] * 2
    assert run_agent("go", *flags, "--yes", main=run_lesson).status == 0

    for text in "BE GENTLE", "[test] Link to", "[test_2] Link to":
        assert text in server.requests[0].text
    assert server.requests[-1].text.count("[link: report, file:///report.txt") == 2


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_dropped_connection_becomes_an_error_result(server, run_agent, transport):
    server.script += [
        build_call_reply("mcp_link"),
        build_call_reply("mcp_crash"),
        build_call_reply("mcp_link"),
        "ok",
    ]
    with start_http_server(transport) as url:
        result = run_agent("go", "--mcp", url, "--yes", main=run_lesson)
    assert result.status == 0 and "report.txt" in result.err
    assert "Traceback" not in result.err
    assert "ConnectionClosedError" in server.requests[2].history[-1]["output"]
    assert "No MCP server" in server.requests[3].history[-1]["output"]


def test_result_is_private_data_and_only_is_error_marks_a_failure(questions):
    with ExitStack() as stack:
        tools, _ = connect_servers(PARSER.parse_args(["--mcp", SERVER_COMMAND]), stack)
        assert not CONTEXT.get().private_sources

        def call_tool(name, /, **arguments):
            return dispatch({"name": name, "arguments": arguments}, tools)

        log_text = call_tool("mcp_text_repeat", text="Error: disk full", times=1)
        assert log_text == "Error: disk full" and not isinstance(log_text, ErrorText)
        assert CONTEXT.get().private_sources == {"a result from test"}
        assert isinstance(call_tool("mcp_text_repeat_2", name="UNSET"), ErrorText)


def test_ctrl_c_cancels_the_call_and_keeps_the_connection(server, spawn_terminal):
    server.script += [
        build_call_reply("mcp_wait_for_cancellation"),
        build_call_reply("mcp_link"),
        "finished",
    ]
    child = spawn_terminal("-m", "lessons.mcp_tools", "--mcp", SERVER_COMMAND, "--yes")
    child.expect("you>", timeout=60)
    child.sendline("wait")
    wait_until(Path("started").exists)
    child.sendintr()
    wait_until(Path("cancelled").exists)
    child.expect("Interrupted")
    child.expect("you>")
    child.sendline("link")
    child.expect("finished")
    assert "report.txt" in server.requests[-1].text


@pytest.mark.parametrize("page_count", [1, 3, 1_000])
def test_list_tools_follows_pagination_up_to_the_limit(page_count):
    async def list_page(context, params):
        index = int(params.cursor or 0)
        tool = mcp.Tool(name=str(index), input_schema={"type": "object"})
        next_cursor = str(index + 1) if index + 1 < page_count else None
        return mcp.types.ListToolsResult(tools=[tool], next_cursor=next_cursor)

    async def list_names():
        async with mcp.Client(
            mcp.server.Server("pages", on_list_tools=list_page)
        ) as client:
            return [int(tool.name) for tool in await mcp_tools.list_tools(client)]

    expected_count = min(page_count, mcp_tools.MAX_PAGE_COUNT)
    assert asyncio.run(list_names()) == list(range(expected_count))


def test_generated_names_are_unique_and_valid():
    generator = random.Random(0)
    names = set()
    for _ in range(500):
        text = "".join(generator.choices("a_2. é\n", k=3)) * generator.choice([1, 40])
        name = mcp_tools.make_unique_name(f"mcp_{text}", names)
        assert name not in names and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
        names.add(name)
