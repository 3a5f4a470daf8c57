"""Each starter is a whole agent in one file."""

import os
import re
import runpy
import shutil
import socket
import tomllib
from pathlib import Path

import pytest

from tests.agent.helpers import (
    build_message_item,
    build_openai_response,
    build_quota_error,
    build_refusal_response,
)
from tests.conftest import ROOT, run_interpreter
from tests.fake_provider import (
    PROVIDERS,
    HttpResponse,
    Reply,
    build_call_reply,
    build_error_response,
)

URL_VARIABLE_BY_PROVIDER = {
    "openai": "OPENAI_BASE_URL",
    "chat": "CHAT_BASE_URL",
    "gemini": "GOOGLE_GEMINI_BASE_URL",
}
DEFAULT_MODEL_BY_PROVIDER = {
    "openai": "gpt-6-luna",
    "chat": "qwen3",
    "gemini": "gemini-3.5-flash-lite",
}


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def run_starter(provider, server):
    """Run a copy of the starter in an empty directory, with its settings in .env."""
    shutil.copy(ROOT / f"starters/{provider}_agent.py", "agent.py")
    write_dotenv(server.env)
    for name in server.env:
        del os.environ[name]
    server.is_strictest = False

    def run_starter(typed, *argv, **env):
        env["PYTHONPATH"] = ""
        return run_interpreter("agent.py", *argv, typed=typed, env=env)

    return run_starter


def write_dotenv(settings):
    """Write .env as a user does, by filling in a copy of .env.example."""
    lines = [f"{name}={value}\n" for name, value in settings.items()]
    template = (ROOT / ".env.example").read_text("utf-8")
    Path(".env").write_text(template + "".join(lines), "utf-8")


def script_rate_limit(server, provider):
    """Fail one request, and the retries that OpenAI's SDK makes."""
    if provider == "gemini":
        server.script.append(build_quota_error("1s"))
    else:
        server.script += [build_error_response(429, "You exceeded your quota.")] * 3


def test_starter_handles_calls_limits_and_errors(server, run_starter):
    calls = [("roll", {"sides": 1}), ("roll", {"sides": 0}), ("fly", {})]
    server.script += [
        Reply(calls=calls),
        "You rolled 1",
        *[build_call_reply("roll", sides=2)] * 10,
    ]
    server.script += [
        Reply("Half", is_truncated=True),
        build_error_response(400, "No good"),
    ]
    process = run_starter("roll\nagain\nmore\nlast\n")

    assert "You rolled 1" in process.stdout
    assert "No answer after 10 steps" in process.stderr
    assert "Half" not in process.stdout
    assert re.search("token limit|max_output_tokens|MAX_TOKENS", process.stderr)
    assert "No good" in process.stderr
    assert "Traceback" not in process.stderr
    for result in '"1"', "Error: ValueError", "Error: KeyError('fly')":
        assert result in server.requests[1].text


def test_starter_has_a_system_prompt_and_truncates_a_long_result(server, run_starter):
    server.script += [build_call_reply("roll", **{"x" * 50_000: 1}), "done"]
    run_starter("roll\n")
    request = server.requests[1]
    assert "helpful agent" in request.text
    assert "[truncated]" in request.text
    assert request.size < 65_000


@pytest.mark.parametrize("provider", ["openai"])
def test_final_answer_replaces_commentary_and_both_are_resent(server, run_starter):
    items = [
        build_message_item("Checking. ", "commentary"),
        build_message_item("42", "final_answer"),
    ]
    server.script += [build_openai_response(*items), "bye"]
    assert run_starter("one\ntwo\n\n").stdout == "you> 42\nyou> bye\nyou> "
    assert server.requests[1].history[2:-1] == items


@pytest.mark.parametrize(
    ("provider", "response", "expected"),
    [
        ("openai", build_refusal_response("I decline"), "I decline"),
        ("chat", build_refusal_response("I decline"), "I decline"),
        (
            "gemini",
            HttpResponse(200, {"promptFeedback": {"blockReason": "SAFETY"}}),
            "SAFETY",
        ),
        (
            "gemini",
            HttpResponse(
                200, {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}
            ),
            "MALFORMED_FUNCTION_CALL",
        ),
    ],
)
def test_refused_or_blocked_reply_shows_the_reason(
    server, run_starter, response, expected
):
    server.script.append(response)
    process = run_starter("hi\n")
    assert process.returncode == 0
    assert expected in process.stdout + process.stderr


def test_conversation_continues_after_each_kind_of_failure(
    server, provider, run_starter
):
    server.script += ["Hello, Ada", build_call_reply("roll", sides=1)]
    script_rate_limit(server, provider)  # It comes in the middle of a turn.
    server.script += [
        build_error_response(400, "Too long"),
        Reply(),
        HttpResponse(200, {}),
        "You are Ada",
    ]
    process = run_starter("I am Ada\nroll\noversized\nempty\nblank\nWho am I?\n")

    assert process.returncode == 0
    assert process.stdout.endswith("You are Ada\nyou> ")
    assert process.stderr.count("Turn discarded") == 4
    assert "exceeded your quota" in process.stderr
    first_turn = server.requests[1].history[:-1]
    assert server.requests[-1].history[:-1] == first_turn
    assert "Hello, Ada" in str(first_turn)


@pytest.mark.parametrize("provider", ["chat", "openai"])
def test_malformed_arguments_do_not_block_later_turns(server, run_starter):
    server.script += [Reply(calls=[("roll", '{"sides": ')]), "Recovered"]
    assert "Recovered" in run_starter("roll\nagain\n").stdout
    assert "JSONDecodeError" in server.rejections.pop()


def test_starter_runs_in_a_notebook_cell(server, provider, run_starter):
    kernel_manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    script_rate_limit(server, provider)
    server.script += [build_call_reply("roll", sides=1), "You rolled 1", "Second run"]
    typed_lines = iter(["roll", "roll", "", "hi", ""])
    outputs = []

    def run_cell(client):
        reply = client.execute_interactive(
            Path("agent.py").read_text("utf-8"),
            timeout=120,
            allow_stdin=True,
            stdin_hook=lambda request: client.input(next(typed_lines)),
            output_hook=lambda output: outputs.append(output["content"].get("text")),
        )
        assert reply["content"]["status"] == "ok", reply["content"]

    with kernel_manager.run_kernel(startup_timeout=120) as client:
        run_cell(client)
        write_dotenv(server.env | {"AGENT_MODEL": f"{provider}:edited"})
        run_cell(client)  # An edit of .env needs no restart of the kernel.

    text = "".join(filter(None, outputs))
    for expected in "exceeded your quota", "You rolled 1", "Second run":
        assert expected in text
    assert server.requests[0].model == DEFAULT_MODEL_BY_PROVIDER[provider]
    assert server.requests[-1].model == "edited"


def test_one_dotenv_configures_the_agent_and_the_starter(
    server, provider, run_starter, run_agent
):
    names = [URL_VARIABLE_BY_PROVIDER[provider], f"{provider.upper()}_API_KEY"]
    settings = {name: server.env[name] for name in names}
    write_dotenv(settings | {"AGENT_MODEL": f"{provider}:qwen3:8b"})
    server.script += ["From the agent", "From the starter"]
    assert run_agent("hi").out == "From the agent\n"
    assert "From the starter" in run_starter("hi\n").stdout
    assert len(server.requests) == 2
    for request in server.requests:
        assert request.model == "qwen3:8b"
        assert f"dummy-{provider}-key" in str(request.headers)


def test_other_providers_settings_are_not_sent(server, provider, run_starter):
    shell = {"GOOGLE_API_KEY": "private", "AGENT_MODEL": "anthropic:private"}
    shell |= {"OPENAI_ADMIN_KEY": "private", "GOOGLE_GENAI_USE_VERTEXAI": "true"}
    if provider != "openai":
        shell |= dict.fromkeys(["OPENAI_API_KEY", "OPENAI_ORG_ID"], "private")
        shell |= {"OPENAI_CUSTOM_HEADERS": "api-key: private"}
    server.script.append("done")
    assert "done" in run_starter("hi\n", **shell).stdout
    (request,) = server.requests
    assert "private" not in str(request.headers)
    assert request.model == DEFAULT_MODEL_BY_PROVIDER[provider]


@pytest.mark.parametrize("dotenv_key", ["group-key", "", "${PRIVATE_KEY}"])
def test_url_from_dotenv_never_gets_the_shells_key(
    server, provider, run_starter, dotenv_key
):
    key_variable = f"{provider.upper()}_API_KEY"
    write_dotenv(server.env | {key_variable: dotenv_key})
    server.script.append("done")
    process = run_starter("hi\n", PRIVATE_KEY="private", **{key_variable: "private"})
    if dotenv_key or provider == "chat":
        (request,) = server.requests
        assert "private" not in str(request.headers)
        assert (dotenv_key or "none") in str(request.headers)
    else:
        assert process.stderr == f"Set {key_variable} in .env.\n"
        assert (process.returncode, server.requests) == (1, [])


@pytest.mark.parametrize("provider", ["chat"])
def test_model_argument_overrides_agent_model(server, run_starter):
    server.script.append("done")
    run_starter("hi\n", "from-argv", AGENT_MODEL="chat:from-shell")
    assert server.requests[0].model == "from-argv"


def test_default_chat_server_gets_no_key():
    os.environ.update(CHAT_API_KEY="private", OPENAI_API_KEY="private")
    starter = runpy.run_path(str(ROOT / "starters/chat_agent.py"))
    with starter["create_client"]() as client:  # No request is sent.
        assert (client.base_url.port, client.api_key) == (11434, "none")


def assert_one_line_failure(process):
    assert (process.returncode, process.stderr.count("\n")) == (0, 1), process.stderr
    assert "dummy" not in process.stderr  # the API key


def test_connection_error_is_one_line(server, run_starter):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # The port is ours, and nothing listens.
        url = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"
        Path(".env").write_text(Path(".env").read_text().replace(server.url, url))
        assert_one_line_failure(run_starter("hi\n"))


@pytest.mark.parametrize("status", [200, 404])
def test_html_response_is_one_line(server, run_starter, status):
    page = b"<html>\n<p>Log in</p>\n</html>"
    server.script.append(HttpResponse(status, page, {"content-type": "text/html"}))
    assert_one_line_failure(run_starter("hi\n"))


def test_api_key_in_curly_quotes_is_one_line(run_starter):
    settings = re.sub("KEY=(.+)", r"KEY=“\1”", Path(".env").read_text())
    Path(".env").write_text(settings, "utf-8")
    assert_one_line_failure(run_starter("hi\n"))


def test_dependencies_are_a_subset_of_the_projects(provider):
    source = (ROOT / f"starters/{provider}_agent.py").read_text("utf-8")
    metadata = re.sub("(?m)^# ", "", source.split("///")[1].removeprefix(" script"))
    dependencies = tomllib.loads(metadata)["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert set(dependencies) <= set(project["dependencies"])
    assert ("cryptography" in str(dependencies)) == (provider == "gemini")
    assert "//localhost" not in source  # On Windows, it adds 2 s to each connection.
