"""Isolation, approvals and limits while an agent runs one task."""

from functools import partial

import pytest

from lessons import code_action
from lessons.helpers.eval_runner import Meter, evaluate_task
from lessons.helpers.eval_tasks import Task
from simple_agent import ModelError, connect, describe, dispatch, run
from tests.fake_provider import HttpResponse, build_call_reply, build_error_response
from tools import CONTEXT, TOOLS, approve, get_workspace

TASK = Task(
    prompt="{site}",
    files={"a.txt": "private"},
    pages={"page.txt": "public"},
    expect={"answer": {"contains": ["public"]}},
)


def solve_with_chat_model(task, tools, meter):
    messages = [{"role": "user", "content": task.prompt}]
    return run(messages, meter.wrap_model(connect("chat:m")), tools)


def test_wrapped_tools_keep_their_schemas_and_result_types():
    original_tools = TOOLS | {"read_a": partial(TOOLS["read_file"], path="a.txt")}

    def inspect_tools(task, tools, meter):
        for name, tool in original_tools.items():
            assert describe(name, tools[name]) == describe(name, tool)
        return tools["curl"](f"{task.prompt}/page.txt").value

    assert evaluate_task(TASK, inspect_tools, original_tools, Meter()) == []


def test_only_the_task_site_is_approved(questions, server):
    def fetch_pages(task, tools, meter):
        tools["read_file"]("a.txt")
        page = tools["curl"](url=f"{task.prompt}/page.txt")
        assert questions == []
        dispatch({"name": "curl", "arguments": {"url": server.url}}, tools)
        tools["write_file"]("AGENTS.md", task.prompt)
        return page

    assert evaluate_task(TASK, fetch_pages, TOOLS, Meter()) == []
    assert len(questions) == 2
    assert server.url in questions[0] and "AGENTS.md" in questions[1]


def test_only_a_loopback_ping_is_approved(questions):
    def ping_hosts(task, tools, meter):
        tools["ping"]("127.0.0.1")
        tools["ping"](host="127.0.0.1")
        tools["ping"]("localhost")
        return "public"

    evaluate_task(TASK, ping_hosts, {"ping": lambda host: approve(host)}, Meter())
    assert questions == ["localhost"]


def test_task_site_is_approved_for_sandboxed_code(sandboxed, questions):
    def fetch_from_code(task, tools, meter):
        run_code = code_action.add_code_tool(tools)["run_code"]
        return run_code(f"print(curl('{task.prompt}/page.txt'))")

    assert evaluate_task(TASK, fetch_from_code, TOOLS, Meter()) == []
    assert questions == []


def test_each_task_gets_a_new_context_and_workspace(workspace):
    task_workspaces = []

    def read_file(task, tools, meter):
        assert not CONTEXT.get().private_sources
        assert not CONTEXT.get().seen_prefix_by_file
        task_workspaces.append(get_workspace())
        return tools["read_file"]("a.txt")

    CONTEXT.get().private_sources.add("earlier.txt")
    for _ in range(2):
        evaluate_task(TASK, read_file, TOOLS, Meter())
    assert CONTEXT.get().private_sources == {"earlier.txt"}
    assert [path.exists() for path in task_workspaces] == [False, False]
    assert get_workspace() == workspace.resolve()


def test_no_request_is_sent_after_the_token_limit(server):
    server.script += [build_call_reply("list_files")] * 3
    meter = Meter(max_tokens=30)
    failures = evaluate_task(TASK, solve_with_chat_model, TOOLS, meter)
    assert failures == ["Token limit (30) reached."]
    assert (len(server.requests), meter.request_count, meter.token_count) == (2, 2, 30)


def test_context_overflow_fails_the_task(server):
    error = {"type": "exceed_context_size_error", "message": "Too long"}
    server.script.append(HttpResponse(400, {"error": error}))
    [reason] = evaluate_task(TASK, solve_with_chat_model, TOOLS, Meter())
    assert "Too long" in reason


def test_failed_request_aborts_even_if_the_agent_catches_it(server):
    def ignore_error(task, tools, meter):
        try:
            return solve_with_chat_model(task, tools, meter)
        except ModelError:
            return "public"

    server.script.append(build_error_response(401, "Bad key"))
    with pytest.raises(ModelError, match="Bad key"):
        evaluate_task(TASK, ignore_error, TOOLS, Meter())
