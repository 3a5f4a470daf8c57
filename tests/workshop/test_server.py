import os
import re
import socket
from pathlib import Path

import httpx2
import pytest

from tests.conftest import AGENT_PATH, read_committed_file, run_interpreter
from tests.fake_provider import PROVIDERS, build_call_reply
from tests.workshop.helpers import get_transcript, start_server


def run_starter(source, typed="Roll\n"):
    Path("my_agent.py").write_text(source, "utf-8")
    return run_interpreter("my_agent.py", typed=typed, timeout=120)


def test_printed_variables_connect_the_agent_and_a_starter():
    with start_server() as process:
        process.type_replies("From the agent", "roll(1); roll(1)", "roll(1)", "Ones")
        assert run_interpreter(AGENT_PATH, "hi").stdout == "From the agent\n"
        starter = run_starter(read_committed_file("starters/chat_agent.py"))
    assert "Ones" in starter.stdout
    assert "assistant | [call_1] roll(sides=1)\n" in process.log
    assert "tool | [call_2] 1\n" in process.log and "[call_3] 1\n" in process.log


@pytest.mark.parametrize("provider", PROVIDERS)
def test_starter_that_drops_the_reply_is_rejected(provider):
    source, replacement_count = re.subn(
        r"history(\.append\((reply|response\.candidates).*| \+= response\.output)",
        "pass",
        read_committed_file(f"starters/{provider}_agent.py"),
    )
    assert replacement_count == 1
    with start_server() as process:
        process.type_replies("roll(6)", "This reply must not be read.")
        starter = run_starter(source)
    assert "'call_1" in starter.stderr and "has no call" in starter.stderr
    assert process.log.count("your turn") == 1
    if provider == "chat":
        assert get_transcript("4. Build your own agent") in process.log


def test_real_models_ids_are_shown_and_passed_through(server):
    server.script += [build_call_reply("roll", sides=1), "One"]
    with start_server("--model=chat:test") as process:
        starter = run_starter(read_committed_file("starters/chat_agent.py"))
    assert "One" in starter.stdout and "tool | [call_1_0] 1\n" in process.log


def test_streaming_agent_falls_back_to_whole_replies(spec):
    with start_server() as process:
        process.type_replies('ascii("hi")', "Drawn")
        agent = run_interpreter("-m", "lessons.streaming", "go", "--model", spec)
    assert agent.stdout == "Drawn\n"


def test_invalid_request_is_rejected_and_the_server_continues():
    valid_body = {"messages": [{"role": "user", "content": "hi"}]}
    with start_server() as process, httpx2.Client(trust_env=False) as client:
        process.type_replies("Hello")
        url = os.environ["CHAT_BASE_URL"] + "/chat/completions"
        for request in (
            {"content": b"{"},
            {"json": []},
            {"json": {"messages": []}},
            {"json": {"messages": [7]}},
            {"json": {"messages": [{"role": "\x1b[2J", "content": "hi"}]}},
            {"json": valid_body, "headers": {"origin": "http://a.test"}},
        ):
            assert client.post(url, **request).status_code == 400
        assert client.post(url, json=valid_body).json()["model"] == "human"
    assert "\x1b" not in process.log


def test_server_refuses_to_be_its_own_provider():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = {"CHAT_BASE_URL": f"http://127.0.0.1:{port}/v1"}
    arguments = ["-m", "workshop.server", "--model=chat:test", "--port", port]
    process = run_interpreter(*arguments, env=env, timeout=60)
    assert process.returncode == 2 and "is this server" in process.stderr


def test_busy_port_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = run_interpreter("-m", "workshop.server", "--port", port, timeout=60)
    assert process.returncode == 1 and "--port" in process.stderr
