import pytest

from lessons.subagents import SubagentRunner, run_lesson
from simple_agent import connect, run
from tests.fake_provider import build_call_reply, build_error_response
from tools import CONTEXT, TOOLS


def test_only_the_subagents_answer_joins_the_main_list(
    server, run_agent, spec, workspace
):
    (workspace / "a").write_text("LONG TEXT")
    server.script += [build_call_reply("delegate", question="What is in a?")]
    server.script += [build_call_reply("read_file", path="a"), "Not much"]
    server.script += [build_call_reply("write_file", path="a", content=""), "done"]
    result = run_agent("PRIVATE", "--model", spec, main=run_lesson)

    _, _, subagent_request, _, last_request = server.requests
    assert "LONG TEXT" in subagent_request.text
    assert "PRIVATE" not in subagent_request.text
    assert not {"delegate", "write_file", "run_python"} & set(subagent_request.tools)
    assert "Not much" in last_request.text and "LONG TEXT" not in last_request.text
    assert result.out == "done\n"
    assert (workspace / "a").read_text() == "LONG TEXT"


def test_step_limit_gives_a_partial_answer(server, run_agent, spec):
    server.script += [
        build_call_reply("delegate", question="?"),
        *[build_call_reply("list_files")] * 2,
    ]
    server.script += ["No files so far", "done"]
    result = run_agent("go", "--model", spec, "--max-steps=2", main=run_lesson)
    assert result.status == 0 and not server.requests[-2].tools
    assert "reached its step limit.] No files so far" in server.requests[-1].text


def test_subagent_failure_is_a_tool_result(server, run_agent):
    server.script += [
        build_call_reply("delegate", question="?"),
        build_error_response(400, "Oh no"),
        "done",
    ]
    assert run_agent("go", main=run_lesson).status == 0
    assert "Oh no" in server.requests[-1].text


def test_context_shows_delegate(run_agent):
    result = run_agent(typed="/context\n", main=run_lesson)
    assert "can call | delegate(question)" in result.err


def test_delegate_works_from_a_library(server, workspace):
    (workspace / "a").write_text("private")
    server.script += [build_call_reply("read_file", path="a"), "It says private"]
    runner = SubagentRunner(TOOLS, connect("chat:m"))
    assert runner.delegate("What is in a?") == "It says private"
    assert CONTEXT.get().private_sources == {"a"}  # The answer may quote the file.
    assert CONTEXT.get().seen_prefix_by_file == {}


def test_delegate_is_a_tool_for_run(server):
    server.script += [build_call_reply("delegate", question="?"), "Found", "done"]
    model = connect("chat:m")
    tools = {"delegate": SubagentRunner({}, model).delegate}
    messages = [{"role": "user", "content": "go"}]
    assert run(messages, model, tools) == "done"
    assert messages[2]["content"] == "Found"


def test_subagent_follows_a_model_switch(server, run_agent):
    server.script += [build_call_reply("delegate", question="?"), "Found", "done"]
    run_agent(typed="/model chat:new\ngo\n", main=run_lesson)
    assert [request.model for request in server.requests] == ["new"] * 3


def test_delegate_without_a_model_names_the_parameter():
    with pytest.raises(ValueError, match="`model`"):
        SubagentRunner(TOOLS).delegate("?")
