import os
import random
import sys

import pytest

import sandbox
import simple_agent
from lessons.helpers import shell
from lessons.helpers.shell import build_venv_prompt, run_shell_command
from tests.conftest import posix_only

WAIT_FOR_DISPLAY = """
import os, sys, time
os.write(1, b"first\\n" + {head!r})
while not os.path.exists("shown"):
    time.sleep(0.01)
os.write(1, {tail!r})
"""


def run_source(workspace, source):
    (workspace / "script.py").write_text(source, "utf-8")
    return run_shell_command(f'"{sys.executable}" script.py', timeout_seconds=20)


@pytest.fixture
def shown_lines(workspace, monkeypatch):
    """Record each displayed line, and create the file that a script may wait for."""
    lines = []

    def record_line(text, file=None):
        lines.append(text)
        (workspace / "shown").touch()

    monkeypatch.setattr(shell, "print", record_line, raising=False)
    monkeypatch.setattr(shell, "note", lambda label, text: record_line(text))
    return lines


@pytest.mark.parametrize(
    ("head", "tail", "expected"),
    [
        (b"", b"no newline", "no newline"),
        (b"caf\xc3", b"\xa9\r\n", "café"),
        (b"dummy-k", b"ey-1234\n", "[redacted API key]"),
        (b"\x1b", b"[2J\r\xff\n", "\\x1b[2J\\r\ufffd"),
    ],
)
def test_output_is_shown_live_and_sanitized(
    workspace, shown_lines, head, tail, expected
):
    os.environ["OPENAI_API_KEY"] = "dummy-key-1234"
    assert run_source(
        workspace, WAIT_FOR_DISPLAY.format(head=head, tail=tail)
    ).is_success
    assert shown_lines == ["first", expected, "Exit status 0"]


def test_each_line_is_shown_once_however_writes_are_split(workspace, shown_lines):
    rng = random.Random(0)
    lines = ["".join(rng.choices("aé漢 ", k=rng.randrange(9))) for _ in range(100)]
    data = "".join(line + rng.choice(["\n", "\r\n"]) for line in lines).encode()
    chunks = [data[start : start + 7] for start in range(0, len(data), 7)]
    source = f"import os, time\nfor c in {chunks}: os.write(1, c), time.sleep(0.001)"
    assert run_source(workspace, source).output.splitlines() == lines
    assert shown_lines == [*lines, "Exit status 0"]


def test_large_burst_is_truncated_and_keeps_its_end(workspace, shown_lines):
    run_source(workspace, "print('x' * 1_000_000, 'the end')")
    assert sum(map(len, shown_lines)) < 11_000 and shown_lines[-2].endswith("the end")


@posix_only
def test_redirect_to_dev_stderr_loses_no_output(shown_lines):
    run_shell_command("echo a; echo b > /dev/stderr; echo c", timeout_seconds=20)
    assert shown_lines == ["a", "b", "c", "Exit status 0"]


def test_secrets_are_not_inherited(workspace):
    names = ["OPENAI_API_KEY", "gh_token", "FROM_DOTENV", "AGENT_YES", "EDITOR"]
    os.environ.update(dict.fromkeys(names, "dummy"))
    simple_agent.DOTENV_VARIABLES.add("FROM_DOTENV")
    source = f"import os; print(*filter(os.getenv, {names}))"
    assert str(run_source(workspace, source)) == "Exit status 0\nEDITOR\n"


def test_prompt_names_the_venv_only_if_it_exists(workspace):
    assert build_venv_prompt() == ""
    (workspace / sandbox.VENV_PYTHON).parent.mkdir(parents=True)
    (workspace / sandbox.VENV_PYTHON).touch()
    assert str(sandbox.VENV_PYTHON) in build_venv_prompt()
