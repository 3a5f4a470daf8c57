"""The REPL's commands, and how a conversation continues after a failed turn."""

import itertools
from pathlib import Path

import pytest

import tools
from tests.agent.helpers import ASCII_CALL
from tests.fake_provider import PROVIDERS, Reply, build_call_reply, build_error_response


def test_commands_are_handled_and_never_sent(server, run_agent, spec):
    server.script += [build_call_reply("list_files"), "one", "two"]
    stdin_text = "\n  \nFORGET\n/context\n/help\n/nope\n/model x\n/reset\n"
    stdin_text += "/tmp/a is what?\nexit\nnever sent\n"
    result = run_agent("--model", spec, typed=stdin_text)
    assert (result.status, result.out) == (0, "one\ntwo\n")
    assert "user | FORGET" in result.err
    assert "can call | ping(host)" in result.err
    assert "/model NAME" in result.err
    assert "PROVIDER:NAME" in result.err
    assert "FORGET" not in server.requests[-1].text
    assert "helpful" in server.requests[-1].text


def test_context_shows_whole_messages(server, run_agent):
    user_text, answer = "x" * 500, "y" * 500
    server.script.append(answer)
    stderr = run_agent(typed=f"{user_text}\n/context\n").err
    assert f"user | {user_text}\n" in stderr
    assert f"assistant | {answer}\n" in stderr


def test_model_command_without_a_value_shows_the_current_model(server, run_agent):
    stderr = run_agent("--model=chat:a", typed="/model chat:b\n/model\n").err
    assert stderr.endswith("model | chat:b\n")


def test_help_omits_ctrl_d_which_windows_lacks(run_agent):
    stderr = run_agent(typed="/help\n").err
    assert "/quit" in stderr
    assert "Ctrl-D" not in stderr


@pytest.mark.parametrize(
    ("command", "expected"), [("/reset", "old text"), ("/context", "new text")]
)
def test_file_must_be_read_again_after_reset(
    server, run_agent, workspace, command, expected
):
    (workspace / "a").write_text("old text")
    server.script += [build_call_reply("read_file", path="a"), "one"]
    server.script += [
        build_call_reply("write_file", path="a", content="new text"),
        "two",
    ]
    result = run_agent(typed=f"read\n{command}\nwrite\n")
    assert (workspace / "a").read_text() == expected
    assert ("have not read" in result.err) == (command == "/reset")


def test_reset_clears_private_sources_and_approvals(server, run_agent, workspace):
    def approve_url():
        tools.CONTEXT.get().approved_destinations.add("http://a.test/")

    (workspace / "a").write_text("text")
    server.script += [
        build_call_reply("read_file", path="a"),
        build_call_reply("approve_url"),
        "done",
    ] * 2
    all_tools = tools.TOOLS | {"approve_url": approve_url}
    context = tools.CONTEXT.get()

    run_agent(typed="go\n", tools=all_tools)
    assert context.private_sources and context.approved_destinations
    run_agent(typed="go\n/reset\n", tools=all_tools)
    assert context.private_sources == context.approved_destinations == set()


@pytest.mark.parametrize(
    ("old_provider", "new_provider"), [*itertools.product(PROVIDERS, repeat=2)]
)
def test_model_switch_preserves_the_conversation_and_drops_signatures(
    server, run_agent, old_provider, new_provider
):
    server.script += [Reply("Drawing.", [ASCII_CALL, ASCII_CALL]), "one"]
    server.script += [build_call_reply("list_files"), "two"]
    stdin_text = f"hi\n/model {new_provider}:b\nagain\n"
    result = run_agent("--model", f"{old_provider}:a", typed=stdin_text)
    assert result.out == "one\ntwo\n"
    assert server.requests[-1].model == "b"
    assert "Drawing." in server.requests[-1].text


def test_conversation_continues_after_the_step_limit(server, run_agent, spec):
    server.script += [build_call_reply("list_files"), "done"]
    result = run_agent("--model", spec, "--max-steps", 1, typed="go\ncontinue\n")
    assert "limit (1)" in result.err
    assert "continue" in result.err
    assert result.out == "done\n"


def test_roles_still_alternate_after_a_failed_turn(server, run_in_each_mode):
    server.script += [
        build_call_reply("list_files"),
        build_error_response(403, "No"),
        "done",
    ]
    messages, stdin_text = [], "go\ncontinue\nagain\n"
    run_in_each_mode(
        "--model=chat:m", "--max-steps=1", typed=stdin_text, messages=messages
    )
    roles = [message["role"] for message in messages]
    assert roles == [
        "user",
        "assistant",
        "tool",
        "assistant",
        *["user", "assistant"] * 2,
    ]


def test_exception_in_show_is_reported_and_the_repl_continues(run_agent):
    result = run_agent(
        typed="a\nb\nc\nd\n", show=lambda message: Path("no/log").read_text()
    )
    assert (result.status, result.err.count("No such file")) == (0, 2)


def test_prompts_are_passed_to_a_notebooks_input_function(monkeypatch, run_agent):
    prompts, lines = [], iter(["hi", "hello", "/quit"])

    def read_from_widget(prompt):
        prompts.append(prompt)
        return next(lines)

    monkeypatch.setattr("builtins.input", read_from_widget)
    assert run_agent().out == "hello\n"
    assert prompts == ["you> ", "model> ", "you> "]
