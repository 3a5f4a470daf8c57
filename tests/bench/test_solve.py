"""bench/solve.py. A framework's tests are skipped unless it is installed."""

import pytest

from bench import solve
from tests.fake_provider import (
    HttpResponse,
    Reply,
    build_call_reply,
    build_error_response,
)

ONLY_ONE_TASK = "--only=tyre-pressure"


@pytest.fixture(autouse=True)
def clear_model_cache():
    solve.connect_once.cache_clear()


@pytest.fixture(params=solve.CONTENDERS)
def contender(request, server):
    modules = {"openai_agents": "agents", "smolagents": "smolagents"}
    if request.param in modules:
        pytest.importorskip(modules[request.param])
        server.is_strictest = False  # openai-agents sends a null content.
    return request.param


def test_core_is_scored_on_any_provider(server, run_agent, spec):
    server.script += [build_call_reply("read_file", path="car.md"), "Use 2.9 bar"]
    result = run_agent("core", spec, ONLY_ONE_TASK, "--trace", main=solve.main)
    assert "Solved 1 of 1, in 2 requests and 30 tokens" in result.out
    assert "Tyre pressure" in result.err and "Use 2.9 bar" in result.err


def test_contenders_get_the_same_file_names_and_options(server, run_agent, contender):
    server.script.append("<code>final_answer(2.9)</code>")
    result = run_agent(contender, "chat:m", ONLY_ONE_TASK, main=solve.main)
    assert "Solved 1 of 1, in 1 request and 15 tokens" in result.out
    [request] = server.requests
    assert (request.body["temperature"], request.body["max_tokens"]) == (0, 600)
    assert "films.txt" in request.text


@pytest.mark.parametrize(
    "response", [build_error_response(500, "Down"), HttpResponse(502, b"Down")]
)
def test_failed_request_aborts_without_a_score(server, run_agent, contender, response):
    server.script.append(response)
    result = run_agent(contender, "chat:m", ONLY_ONE_TASK, main=solve.main)
    assert (result.status, result.out) == (1, "") and "Down" in result.err


def test_context_overflow_fails_the_task(server, run_agent, contender):
    server.script.append(
        HttpResponse(400, {"error": {"type": "exceed_context_size_error"}})
    )
    result = run_agent(contender, "chat:m", ONLY_ONE_TASK, main=solve.main)
    assert "Solved 0 of 1" in result.out


def test_token_budget_applies_to_every_contender(
    server, run_agent, contender, monkeypatch
):
    monkeypatch.setattr(solve, "MAX_TASK_TOKENS", 0)
    result = run_agent(contender, "chat:m", ONLY_ONE_TASK, main=solve.main)
    assert "Solved 0 of 1, in 0 requests" in result.out and not server.requests


def test_truncated_reply_counts_its_tokens(server, run_agent):
    server.script.append(Reply("2.9", is_truncated=True))
    result = run_agent("core", "chat:m", ONLY_ONE_TASK, main=solve.main)
    assert "Solved 0 of 1, in 1 request and 15 tokens" in result.out


@pytest.mark.parametrize("contender", ["smolagents"], indirect=True)
def test_code_agent_gets_bare_values_and_the_workspace(server, run_agent, contender):
    server.script += [
        "<code>text = read_file('readings.txt') + run_python('meter.py')[9:]\n"
        "write_file('readings.txt', text)</code>",
        "<code>import io\nfinal_answer(io.open('meter.py').read())</code>",
    ]
    result = run_agent(contender, "chat:m", "--only=record-reading", main=solve.main)
    assert "Solved 1 of 1, in 2 requests" in result.out


def test_invalid_spec_is_a_usage_error(run_agent):
    result = run_agent("core", "smollm3", main=solve.main)
    assert result.status == 2 and "PROVIDER:NAME" in result.err
