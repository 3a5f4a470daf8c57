"""connect() and its HTTP client: presets, API keys, timeouts, retries and errors."""

import os
import socket

import httpx2
import pytest

from simple_agent import ModelError, connect, run
from tests.agent.helpers import (
    PER_DAY_QUOTA_ID,
    build_quota_error,
    get_dummy_key,
    run_conversation,
    start_conversation,
)
from tests.fake_provider import (
    FakeProvider,
    HttpResponse,
    build_call_reply,
    build_error_response,
)

ANTHROPIC_URL = "https://api.anthropic.com/v1/"
GEMINI_URL = "https://generativelanguage.googleapis.com"


@pytest.mark.parametrize(
    ("spec", "base_url", "api_key", "model_name"),
    [
        ("openai", "https://api.openai.com/v1/", "OPENAI_API_KEY", "gpt-6-luna"),
        ("anthropic", ANTHROPIC_URL, "ANTHROPIC_API_KEY", "claude-haiku-5-5"),
        ("anthropic:m", ANTHROPIC_URL, "ANTHROPIC_API_KEY", "m"),
        ("ollama:qwen3:4b", "http://127.0.0.1:11434/v1/", "none", "qwen3:4b"),
        ("lmstudio:m", "http://127.0.0.1:1234/v1/", "none", "m"),
        ("gemini", GEMINI_URL, "GEMINI_API_KEY", "gemini-3.5-flash-lite"),
    ],
)
def test_preset_configures_the_client(spec, base_url, api_key, model_name):
    """No request is sent."""
    for variable in "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY":
        os.environ[variable] = variable
    os.environ.update(OPENAI_BASE_URL="", GOOGLE_GEMINI_BASE_URL=" ")
    client, name = connect(spec).args
    if spec == "gemini":
        client = client._api_client
        url = client._http_options.base_url
    else:
        url = client.base_url
    assert (str(url), client.api_key, name) == (base_url, api_key, model_name)


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ("openai", {"reasoning": {"effort": "high"}}, '"effort": "high"'),
        ("chat:m", {"reasoning_effort": "high"}, '"reasoning_effort": "high"'),
        ("gemini", {"thinking_config": {"thinking_level": "high"}}, "HIGH"),
    ],
)
def test_options_are_passed_to_the_sdk(server, spec, options, expected):
    server.script.append("done")
    run(start_conversation(), connect(spec, **options), {})
    assert expected in server.requests[0].text


def test_query_in_the_base_url_is_preserved(server, run_in_each_mode):
    os.environ["CHAT_BASE_URL"] += "?api-version=7"
    server.script.append("done")
    run_in_each_mode("go", "--model=chat:m")
    assert server.requests[0].path == "/v1/chat/completions?api-version=7"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_loopback_request_bypasses_the_proxy(server, run_in_each_mode, spec, scheme):
    server.script.append("done")
    with FakeProvider() as proxy:
        proxy_url = proxy.url.replace("http", scheme)
        os.environ.update(HTTP_PROXY=proxy_url, ALL_PROXY=proxy_url)
        assert run_in_each_mode("go", "--model", spec).out == "done\n"
    assert not proxy.requests


def test_every_attempt_has_a_short_connect_timeout_and_a_long_read_timeout(
    server, run_in_each_mode, spec, monkeypatch
):
    timeouts = []
    handle_request = httpx2.HTTPTransport.handle_request

    def record_timeouts(transport, request):
        timeouts.append(request.extensions["timeout"])
        return handle_request(transport, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", record_timeouts)
    server.script += [build_error_response(500, "oops"), "done"]
    assert run_in_each_mode("go", "--model", spec).out == "done\n"
    timeout_pairs = [(timeout["connect"], timeout["read"]) for timeout in timeouts]
    assert timeout_pairs == [(5, 600)] * 2


# ---- API keys


def test_provider_gets_only_its_own_api_key(server, spec):
    for variable in (
        "OPENAI_ORG_ID",
        "OPENAI_PROJECT_ID",
        "OPENAI_ADMIN_KEY",
        "GOOGLE_API_KEY",
    ):
        os.environ[variable] = "dummy-other"
    os.environ["OPENAI_CUSTOM_HEADERS"] = "X-Secret: dummy-other"
    os.environ["GOOGLE_GENAI_USE_VERTEXAI"] = "1"
    environment = dict(os.environ)
    server.script.append("done")
    run_conversation(spec)

    header_values = server.requests[0].headers.values()
    sent_secrets = {
        value.removeprefix("Bearer ") for value in header_values if "dummy" in value
    }
    expected = {get_dummy_key(spec)}
    if spec == "openai:test":
        expected.add("dummy-other")
    assert sent_secrets == expected
    assert os.environ == environment


def test_no_api_key_is_sent_to_a_keyless_server(server):
    del os.environ["CHAT_API_KEY"]
    server.script.append("done")
    run_conversation("chat:org/name:7b")
    assert "dummy" not in str(server.requests[0].headers)
    assert server.requests[0].model == "org/name:7b"


def test_redirect_is_not_followed(server, spec):
    with FakeProvider() as redirect_target, pytest.raises(ModelError, match="307"):
        server.script.append(
            HttpResponse(307, {}, {"location": f"{redirect_target.url}/v1/responses"})
        )
        run_conversation(spec)
    assert redirect_target.requests == []


def test_rejected_api_key_is_not_shown(server, run_agent, spec):
    server.script.append(
        build_error_response(401, f"Incorrect key {get_dummy_key(spec)}")
    )
    stderr = run_agent("hi", "--model", spec).err
    assert "Incorrect key" in stderr
    assert "dummy" not in stderr
    assert "human" not in stderr


# ---- Retries


def test_transient_error_is_retried(server, spec):
    server.script += [
        build_error_response(429, "slow down"),
        build_error_response(500, "oops"),
        "done",
    ]
    assert run_conversation(spec)[-1]["content"] == "done"


def test_persistent_error_preserves_the_conversation_and_repeats_no_call(
    server, run_agent, spec
):
    executions = []
    tools = {"count": lambda: executions.append(1)}
    server.script += [
        build_call_reply("count"),
        *[build_error_response(429, "Quota spent")] * 3,
        "done",
    ]
    result = run_agent("--model", spec, typed="go\nagain\n", tools=tools)
    assert "Quota spent" in result.err
    assert (result.out, executions) == ("done\n", [1])


def test_gemini_retry_delay_is_honored_and_shown(
    server, run_in_each_mode, retry_delays
):
    server.script += [build_quota_error("37.4s"), "done"]
    result = run_in_each_mode("go", "--model=gemini")
    assert (result.status, retry_delays[0]) == (0, 38)
    assert "waiting | 38 s" in result.err


def test_gemini_daily_quota_fails_without_a_retry(
    server, run_in_each_mode, retry_delays
):
    server.script += [build_quota_error("37s", PER_DAY_QUOTA_ID)] * 3
    result = run_in_each_mode("go", "--model=gemini")
    assert (result.status, retry_delays, len(server.requests)) == (1, [], 1)
    assert "exceeded your quota" in result.err
    assert "waiting |" not in result.err


def test_gemini_daily_quota_is_reported_through_its_chat_endpoint(
    server, run_in_each_mode, retry_delays
):
    server.script += [build_quota_error("37s", PER_DAY_QUOTA_ID)] * 3
    result = run_in_each_mode("go", "--model=chat:m")
    assert result.status == 1
    assert "exceeded your quota" in result.err
    assert 38 not in retry_delays


@pytest.mark.parametrize("spec", ["openai", "chat:m"])
def test_retry_after_header_is_honored(server, run_in_each_mode, spec, retry_delays):
    server.script += [
        HttpResponse(429, {"message": "Slow down"}, {"retry-after": "20"}),
        "done",
    ]
    assert run_in_each_mode("go", "--model", spec).status == 0
    assert retry_delays == [20]


# ---- Error messages


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_quota_error("600s"), "exceeded your quota"),
        (build_error_response(429, "insufficient_quota"), "insufficient_quota"),
        (HttpResponse(401, {"detail": "Unauthorized"}), "Unauthorized"),
        (HttpResponse(404, b"404 page not found"), "page not found"),
        (HttpResponse(404, [{"error": {"message": "No model x"}}]), "No model x"),
        (HttpResponse(422, {"detail": [{"msg": "Odd", "loc": ["a"]}]}), "Odd"),
        (build_error_response(400, "maximum context length is 9"), "length is 9"),
        (HttpResponse(403, b"<html><h1>Blocked</h1></html>"), "Blocked"),
    ],
)
def test_http_error_shows_the_response_body(
    server, run_in_each_mode, spec, response, expected
):
    server.script += [response] * 3
    result = run_in_each_mode("go", "--model", spec)
    assert result.status == 1
    assert expected in result.err
    assert "Traceback" not in result.err


HTML_PAGE = HttpResponse(
    200, b"<html>Log in" + b"." * 10**6, {"content-type": "text/html"}
)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_error_response(404, "No such model"), "No such model"),
        (build_error_response(400, "Context too long"), "Context too long"),
        (HttpResponse(200, {"error": "Unexpected endpoint"}), "no reply"),
        (HTML_PAGE, "stopped | "),
    ],
)
def test_failed_request_shows_the_host_and_a_short_reason(
    server, run_agent, spec, response, expected
):
    server.script += [response] * 3
    result = run_agent("hi", "--model", spec)
    assert (result.status, result.out) == (1, "")
    assert len(result.err) < 3000
    assert "127.0.0.1" in result.err
    assert expected in result.err
    assert "Traceback" not in result.err


def test_connection_error_shows_the_host_and_no_password(server, run_agent, spec):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # It is bound, but not listening.
        port = reserved_socket.getsockname()[1]
        for variable in server.env:
            if variable.endswith("URL"):
                os.environ[variable] = f"http://me:secret@127.0.0.1:{port}"
        result = run_agent("hi", "--model", spec)
    assert result.status == 1
    assert "127.0.0.1" in result.err
    assert "Connect" in result.err
    assert "secret" not in result.err
