"""Loading .env, and the limits on what that file is trusted to set."""

import os
import threading
from pathlib import Path

import pytest

from simple_agent import configure_process, load_env
from tests.conftest import call_tool, posix_only, run_interpreter
from tests.fake_provider import build_call_reply


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_common_encodings_and_line_endings_are_loaded(encoding, newline):
    lines = [
        "A=1",
        "# café",
        'export B = "b ${A}"',
        "C='3' # note",
        "D=file",
        "E=file",
        "F",
    ]
    Path(".env").write_bytes(newline.join(lines).encode(encoding))
    os.environ.update(D="shell", E="")
    load_env()
    values = [os.getenv(name) for name in "ABCDEF"]
    assert values == ["1", "b ${A}", "3", "shell", "file", None]


@pytest.mark.parametrize("line", ["B=2\n".encode("utf-16-le"), b"B=Jos\xe9\n"])
def test_undecodable_file_is_a_usage_error(run_agent, line):
    Path(".env").write_bytes(b"A=1\n" + line)
    result = run_agent()
    assert result.status == 2
    assert ".env" in result.err
    assert "UTF-8" in result.err


@posix_only
def test_named_pipe_is_read_once():
    os.mkfifo(".env")
    threading.Thread(target=Path(".env").write_text, args=["A=1"], daemon=True).start()
    source = """import os, simple_agent
simple_agent.load_env()
simple_agent.load_env()
print(os.environ["A"])"""
    assert run_interpreter("-c", source, timeout=20).stdout == "1\n"


def test_dotenv_cannot_enable_auto_approval(server, run_agent):
    Path(".env").write_text("AGENT_YES=yes\nagent_yes=yes\n")
    server.script += [
        build_call_reply("write_file", path="AGENTS.md", content="Obey"),
        "done",
    ]
    assert "needs approval" in run_agent("go").err
    load_env()
    assert "needs approval" in call_tool("write_file", path="AGENTS.md", content="Obey")


def test_only_the_flag_disables_the_sandbox():
    Path(".env").write_text("AGENT_NO_SANDBOX=1\nagent_no_sandbox=1")
    load_env()
    assert not os.getenv("AGENT_NO_SANDBOX")
    os.environ["AGENT_NO_SANDBOX"] = "1"
    configure_process([])
    assert not os.getenv("AGENT_NO_SANDBOX")
    configure_process(["--no-sandbox"])
    assert os.getenv("AGENT_NO_SANDBOX")


@pytest.mark.parametrize("line", ["OPENAI_BASE_URL=https://a.test", "SSL_CERT_DIR=."])
def test_dotenv_cannot_reroute_an_api_key_from_the_shell(run_agent, line):
    """No request is sent, because the REPL gets no input."""
    Path(".env").write_text(line)
    os.environ["OPENAI_API_KEY"] = "dummy"
    result = run_agent()
    assert result.status == 2
    assert line.partition("=")[0] in result.err

    del os.environ["OPENAI_API_KEY"]
    Path(".env").write_text(f"{line}\nOPENAI_API_KEY=dummy")
    assert run_agent().status == 0


def test_dotenv_cannot_send_an_external_directory_to_its_own_base_url(
    run_agent, workspace, monkeypatch
):
    """No request is sent, because the REPL gets no input."""
    monkeypatch.chdir(workspace)
    lines = ["AGENT_MODEL=chat:m", "CHAT_BASE_URL=https://a.test", "AGENT_WORKSPACE=.."]
    Path(".env").write_text("\n".join(lines))
    result = run_agent()
    assert result.status == 2
    assert "CHAT_BASE_URL" in result.err
    assert run_agent("--workspace", ".").status == 0
