from pathlib import Path

import pytest

from lessons.toolbox import MAX_MATCH_COUNT, add_toolbox, build_catalog, run_lesson
from simple_agent import ErrorText, dispatch
from tests.conftest import create_symlink
from tests.fake_provider import build_call_reply


@pytest.fixture
def tool_directory():
    Path("my_tools").mkdir()
    return Path("my_tools")


def load_toolbox(directory=None, eager=False):
    tools = {}
    add_toolbox(tools, build_catalog(directory), eager)
    return tools


def test_first_request_is_small_with_500_tools(server, run_agent, spec, tool_directory):
    for index in range(500):
        (tool_directory / f"{index}.py").write_text(
            f'open("imported{index}", "w").close()\n'
            f'def tool_{index}(n: int):\n  "Adds w{index}x."\n  return n + {index}'
        )
    server.script += [build_call_reply("search_tools", query="w321x")]
    server.script += [
        build_call_reply("load_tool", name="tool_321"),
        build_call_reply("tool_321", n="1"),
        "ok",
    ]
    result = run_agent(
        "go", "--model", spec, "--tools", tool_directory, main=run_lesson
    )
    assert server.requests[0].size < 4500
    assert "tool_321: Adds" in result.err and "| 322" in result.err
    assert [path.name for path in Path().glob("imported*")] == ["imported321"]


def test_user_tool_overrides_a_builtin_and_invalid_files_are_reported(
    server, run_agent, tool_directory
):
    source = 'from _helper import TEXT\ndef ascii(text: str):\n  "Mine."\n  return TEXT'
    (tool_directory / "a.py").write_text(source, "utf-16")
    (tool_directory / "_helper.py").write_text("TEXT = 'overridden'")
    (tool_directory / "b.py").write_text("def broken(:")
    source = 'import socket\ndef send(connection: socket.socket):\n  "No schema."'
    (tool_directory / "c.py").write_text(source)
    server.script += [
        build_call_reply("ascii", text="x"),
        build_call_reply("load_tool", name="send"),
        "done",
    ]
    result = run_agent("go", "--tools", tool_directory, main=run_lesson)
    assert result.status == 0
    for expected in "overridden", "Skipped", "Cannot load send":
        assert expected in result.err


def test_search_ranks_and_limits_the_matches(tool_directory):
    sources = [f'def tool_{index}():\n  "Brew tea."\n' for index in range(20)]
    sources.append('def brew_green():\n  "Brew green tea."')
    (tool_directory / "tea.py").write_text("".join(sources))
    search_tools = load_toolbox(tool_directory)["search_tools"]
    lines = search_tools("GREEN tea").splitlines()
    assert lines[0] == "brew_green: Brew green tea." and len(lines) == MAX_MATCH_COUNT
    assert search_tools("zzz").startswith("No match")


def test_tools_in_one_file_share_its_state(tool_directory):
    source = 'items = []\ndef add():\n  "A."\n  items.append(1)\n'
    source += 'def count():\n  "B."\n  return len(items)'
    (tool_directory / "json.py").write_text(source)
    tools = load_toolbox(tool_directory)
    tools["load_tool"]("add")
    tools["add"]()
    tools["load_tool"]("count")
    assert tools["count"]() == 1


def test_result_that_starts_with_error_is_not_a_failure(tool_directory):
    source = 'def read_log():\n  "Read the log."\n  return "Error: disk full"'
    (tool_directory / "log.py").write_text(source)
    tools = load_toolbox(tool_directory)
    unknown_call = {"name": "load_tool", "arguments": {"name": "unknown"}}
    assert isinstance(dispatch(unknown_call, tools), ErrorText)
    tools["load_tool"]("read_log")
    result = dispatch({"name": "read_log", "arguments": {}}, tools)
    assert result == "Error: disk full" and not isinstance(result, ErrorText)


@pytest.mark.parametrize("directory", ["workspace", "missing"])
def test_missing_or_model_writable_directory_is_rejected(run_agent, directory):
    assert run_agent("--tools", directory, main=run_lesson).status == 2


def test_symlink_into_the_workspace_is_skipped(tool_directory, workspace):
    (workspace / "a.py").write_text('def untrusted():\n  "Written by the model."')
    create_symlink(tool_directory / "a.py", workspace / "a.py")
    assert "untrusted" not in build_catalog(tool_directory)


def test_eager_loads_every_sample_tool(workspace):
    psutil = pytest.importorskip("psutil")
    (workspace / "a.py").write_text("one two\nthree (")
    tools = load_toolbox(eager=True)
    cases = {
        "get_time": ({"zone": "Asia/Tokyo"}, "JST (UTC+0900)"),
        "get_system_info": ({}, "CPUs"),
        "get_disk_usage": ({}, "GB free"),
        "list_network_interfaces": ({}, "127.0.0.1"),
        "count_words": ({"path": "a.py"}, "2 lines, 4 words"),
        "check_syntax": ({"path": "a.py"}, "a.py, line"),
    }
    assert set(tools) == {*cases, "list_processes"}
    for name, (arguments, expected) in cases.items():
        assert expected in dispatch({"name": name, "arguments": arguments}, tools)

    try:
        list(psutil.process_iter(["name", "memory_percent"]))
    except OSError:
        pytest.skip("psutil cannot list processes under Wine")
    assert "%" in tools["list_processes"](count=1)
