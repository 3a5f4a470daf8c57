"""main() with one task: flags, start-up, output streams and exit statuses."""

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import simple_agent
from simple_agent import SYSTEM_PROMPT, configure_process, main
from tests.agent.helpers import (
    ASCII_BANNER_ROW,
    ScriptedModel,
    get_dummy_key,
    raise_keyboard_interrupt,
)
from tests.conftest import (
    AGENT_PATH,
    BUILTIN_TOOL_NAMES,
    ROOT,
    parse_wire_log,
    posix_only,
    run_interpreter,
)
from tests.fake_provider import Reply, build_call_reply, build_error_response
from tools import TOOLS

KEY_VARIABLES = "OPENAI_API_KEY, GEMINI_API_KEY, ANTHROPIC_API_KEY"


# ---- Output


def test_answer_goes_to_stdout_and_the_trace_to_stderr(server, run_agent, workspace):
    server.script += [build_call_reply("ascii", text="hi"), "done"]
    result = run_agent("/not a command")
    assert (result.status, result.out) == (0, "done\n")
    startup_info = (
        f"model | openai:gpt-6-luna, at 127.0.0.1\n workspace | {workspace}\n"
    )
    assert startup_info in result.err
    assert "assistant | ascii(text='hi')\n" in result.err
    assert ASCII_BANNER_ROW in result.err
    assert "\x1b" not in result.err


def test_verbose_shows_untruncated_results_and_token_counts(
    server, run_agent, workspace
):
    (workspace / "a").write_text("line\n" * 200 + "the end")
    server.script += [build_call_reply("read_file", path="a"), "done"] * 2
    assert "the end" not in run_agent("go").err
    verbose_stderr = run_agent("go", "--verbose").err
    assert "the end" in verbose_stderr
    assert "total_tokens" in verbose_stderr


def test_wire_shows_each_http_body_and_no_api_key(server, run_agent, spec):
    api_key = get_dummy_key(spec)
    server.script += [
        build_call_reply("ascii", text="é\x1b"),
        build_error_response(401, f"Bad {api_key}"),
    ]
    stderr = run_agent("go", "--model", spec, "--wire").err
    first_request, reply, second_request, error = parse_wire_log(stderr)
    assert [first_request, second_request] == [
        request.body for request in server.requests
    ]
    assert "ascii" in str(reply)
    assert error["error"]["message"] == "Bad [redacted API key]"
    assert api_key not in stderr
    assert "\x1b" not in stderr


def test_api_key_that_a_script_prints_is_not_sent_or_shown(
    server, run_agent, spec, workspace
):
    api_key = get_dummy_key(spec)
    (workspace / "a.py").write_text(f"print({api_key!r})")
    server.script += [build_call_reply("run_python", path="a.py"), "done"]
    result = run_agent("go", "--model", spec, "--yes", "--verbose")
    assert "[redacted API key]" in server.requests[1].text
    assert api_key not in server.requests[1].text + result.err


def test_control_characters_are_escaped(server, run_agent, workspace):
    (workspace / "a").write_text("\x1b[2J\x9b\u202e", "utf-8")
    server.script += [
        Reply("\x1b]0;x\x07", [("read_file", {"path": "a"})]),
        "ok\r\x1b[1A",
    ]
    result = run_agent("go")
    assert result.out == "ok\\r\\x1b[1A\n"
    assert "\\x1b[2J\\x9b\\u202e" in result.err
    assert set("\x1b\x07\x9b\u202e").isdisjoint(result.err)


def test_legacy_stream_encoding_and_invalid_bytes_do_not_crash():
    stdin_bytes = b"go \x81\nwrite_file('a', '\\U0001f642')\nread_file('a')\nok \x81\n"
    env = {"PYTHONIOENCODING": "cp1252"}
    process = run_interpreter(AGENT_PATH, typed=stdin_bytes, env=env, encoding=None)
    assert (process.returncode, process.stdout.decode().strip()) == (0, "ok \ufffd")
    assert b"Traceback" not in process.stderr


def run_task_with_stdout(stdout):
    return run_interpreter(
        AGENT_PATH, "go", capture_output=False, stdout=stdout, stderr=subprocess.PIPE
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="/dev/full does not exist")
def test_full_disk_fails_the_task_with_a_one_line_error(server):
    server.script.append("done")
    with open("/dev/full", "w") as full_device:
        process = run_task_with_stdout(full_device)
    assert process.returncode == 1
    assert process.stderr.endswith("No space left on device\n")
    assert "Traceback" not in process.stderr
    assert "Exception" not in process.stderr


@posix_only
def test_closed_stdout_fails_the_task(server):
    server.script.append("done")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as closed_pipe:
        process = run_task_with_stdout(closed_pipe)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr


# ---- Exit statuses and errors


def test_step_limit_exits_with_status_1(server, run_agent):
    server.script.append(build_call_reply("list_files"))
    assert run_agent("go", "--max-steps", 1).status == 1


def test_ctrl_c_exits_with_status_130(server, run_agent):
    server.script.append(build_call_reply("stop"))
    result = run_agent("go", tools={"stop": raise_keyboard_interrupt})
    assert result.status == 130
    assert result.err.endswith("stopped | Interrupted\n")


def test_ctrl_c_during_startup_has_no_traceback(run_agent, monkeypatch):
    monkeypatch.setattr(
        simple_agent, "system_message", lambda tools: raise_keyboard_interrupt()
    )
    result = run_agent("go", "--model=human")
    assert result.status == 130
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    "argument", ["--nope", "--max-steps=0", " ", "--model=x:y", "--model=chat"]
)
def test_usage_error_exits_with_status_2(server, run_agent, argument):
    assert run_agent(argument).status == 2


def send_data(connection: socket.socket): ...


@pytest.mark.parametrize(
    ("tool", "expected"), [(send_data, "socket"), (1, "not a callable")]
)
def test_invalid_tool_fails_the_task_with_the_reason(run_agent, tool, expected):
    result = run_agent("go", "--model=human", tools={"invalid": tool})
    assert result.status == 1
    assert expected in result.err


def test_tool_exception_shows_its_type_and_verbose_adds_the_traceback(
    server, run_agent
):
    def get_weather():
        return {}["regoin"]

    tools = {"get_weather": get_weather}
    server.script += [build_call_reply("get_weather"), "done"] * 2
    stderr = run_agent("go", tools=tools).err
    assert "'regoin' (KeyError)" in stderr
    assert "Traceback" not in stderr
    assert '{}["regoin"]' in run_agent("go", "--verbose", tools=tools).err


def test_bug_in_a_custom_loop_shows_its_source_line(run_agent):
    def run_with_bug(messages, *other_arguments):
        return messages[-1]["tool_calls"]

    result = run_agent("go", "--model=human", run=run_with_bug)
    assert result.status == 1
    assert 'messages[-1]["tool_calls"]' in result.err


def test_bug_in_an_adapter_shows_its_traceback(server):
    source = Path(AGENT_PATH).read_text("utf-8")
    Path("modified_agent.py").write_text(
        source.replace("response.output", "response.outpt"), "utf-8"
    )
    server.script.append("done")
    process = run_interpreter("modified_agent.py", "go")
    assert process.returncode == 1
    assert "in ask_openai" in process.stderr
    assert "AttributeError" in process.stderr
    assert "server" not in process.stderr


# ---- Choosing the model


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "human"),
        ({"OPENAI_API_KEY": " ", "GEMINI_API_KEY": "k"}, "gemini:"),
        ({"OPENAI_API_KEY": "k", "GEMINI_API_KEY": "k"}, "openai:"),
        ({"ANTHROPIC_API_KEY": "k"}, "anthropic:claude"),
        ({"OPENAI_API_KEY": "k", "AGENT_MODEL": "ollama:m"}, "ollama:m"),
    ],
)
def test_default_model_follows_the_environment(run_agent, env, expected):
    """No request is sent, because the REPL gets no input."""
    os.environ.update(env)
    assert f" model | {expected}" in run_agent().err


@pytest.mark.parametrize(
    ("argv", "status", "expected"),
    [
        ([], 0, KEY_VARIABLES),
        (["go"], 2, KEY_VARIABLES),
        (["--model=gemini"], 2, "GEMINI_API_KEY"),
    ],
)
def test_supported_variables_are_listed_if_only_google_api_key_is_set(
    run_agent, argv, status, expected
):
    os.environ["GOOGLE_API_KEY"] = "dummy-google-key"
    result = run_agent(*argv)
    assert result.status == status
    assert expected in result.err


@pytest.mark.parametrize("api_key", [None, "", "“curly”", "two words", "a\nb"])
def test_invalid_api_key_is_reported_in_one_line_before_any_prompt(run_agent, api_key):
    shutil.copy(ROOT / ".env.example", ".env")
    if api_key is not None:
        os.environ["OPENAI_API_KEY"] = api_key
    result = run_agent("--model", "openai", typed="hi\n")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "OPENAI_API_KEY" in result.err


@pytest.mark.parametrize(
    ("spec", "tip_count"), [("ollama:m", 1), ("lmstudio:m", 1), ("openai", 0)]
)
def test_only_a_local_model_gets_the_context_size_tip(run_agent, spec, tip_count):
    """No request is sent, because the REPL gets no input."""
    os.environ["OPENAI_API_KEY"] = "dummy"
    stderr = run_agent("--model", spec).err
    assert len(re.findall("tip .*16384.*small_models", stderr)) == tip_count


# ---- The workspace and the system message


def test_workspace_is_created_or_rejected(run_agent):
    Path(".env").touch()
    assert run_agent("--workspace", "~no-such-user/x").status == 2
    assert run_agent("--workspace", ".env").status == 2
    assert run_agent("--workspace", "new/directory").status == 0
    assert Path("new/directory").is_dir()


def test_empty_workspace_is_reported(run_agent, workspace):
    assert re.search("It is empty.*--workspace", run_agent().err)
    (workspace / "a").touch()
    assert "It is empty" not in run_agent().err


def test_file_list_in_the_system_message_is_truncated(
    server, run_agent, spec, workspace
):
    (workspace / ".env").touch()
    for index in range(500):
        (workspace / f"report number {index}.txt").touch()
    server.script.append("done")
    run_agent(
        "go", "--model", spec, tools={name: TOOLS[name] for name in BUILTIN_TOOL_NAMES}
    )
    (request,) = server.requests
    assert "report number 0.txt" in request.text
    assert ".env" not in request.text
    assert SYSTEM_PROMPT.splitlines()[1] in request.text
    assert request.size < 3500


# ---- main()'s parameters


def test_custom_tools_get_no_workspace_and_no_file_list(server, run_agent, workspace):
    workspace.rmdir()
    server.script.append("done")
    result = run_agent(typed="go\n", tools={"double": lambda number: number * 2})
    assert result.out == "done\n"
    assert not workspace.exists()
    assert "helpful" in server.requests[0].text
    assert not re.search("_file|run_python|[Ff]iles", server.requests[0].text)


def test_custom_list_files_is_not_called_at_startup(run_agent):
    executions = []
    tools = {"list_files": lambda: executions.append(1)}
    result = run_agent("go", "--model=human", typed="done\n", tools=tools)
    assert (result.status, executions) == (0, [])


def test_custom_connect_accepts_any_spec(run_agent):
    result = run_agent("go", "--model=mine", connect=lambda spec: ScriptedModel(spec))
    assert (result.status, result.out) == (0, "mine\n")


def test_namespace_is_used_without_parsing_again(monkeypatch, capsys):
    parent = argparse.ArgumentParser(add_help=False)
    parent.add_argument("--language")
    args = configure_process(["--model=first", "--language=Frisian", "--yes"], parent)
    monkeypatch.setattr(sys, "argv", ["program", "--unknown-flag"])
    Path(".env").write_text("LATE_VARIABLE=1")
    environment = dict(os.environ)
    lines = iter(["hi", "/model second", "hi", "/quit"])

    status = main(argv=args, connect=ScriptedModel, read=lambda prompt: next(lines))
    assert (status, capsys.readouterr().out) == (0, "first\nsecond\n")
    assert (args.model, args.language) == ("second", "Frisian")
    assert os.environ == environment
