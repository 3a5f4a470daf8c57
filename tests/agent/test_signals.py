"""SIGINT, SIGTERM and SIGHUP while a script is running."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import (
    AGENT_PATH,
    SLEEP_SCRIPT,
    allow_subprocesses,
    is_process_alive,
    list_names,
    posix_only,
    wait_for_script_pid,
    wait_until,
)
from tests.fake_provider import Reply, build_call_reply

pytestmark = posix_only

PARENT_SCRIPT = """import subprocess, sys
subprocess.run([sys.executable, "child.py"])"""


def start_agent(*argv):
    """Start the agent with its temporary files in the current directory."""
    return subprocess.Popen(
        [sys.executable, AGENT_PATH, "--yes", *argv],
        env=os.environ | {"TMPDIR": os.getcwd()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_ctrl_c_kills_the_script_and_the_conversation_continues(
    server, spawn_terminal, workspace, spec
):
    (workspace / "a.py").write_text(SLEEP_SCRIPT)
    server.script += [
        Reply(calls=[("run_python", {"path": "a.py"})] * 2),
        "hello again",
    ]
    flags = ["--model", spec, "--yes", *allow_subprocesses()]
    child = spawn_terminal(AGENT_PATH, *flags, TMPDIR=os.getcwd())
    child.expect("you>")
    child.sendline("go")
    script_pid = wait_for_script_pid()
    child.sendintr()
    child.expect(r"stopped \| Interrupted.*you>")
    assert not is_process_alive(script_pid)
    child.sendline("hi")
    child.expect("hello again")
    assert server.requests[-1].text.count("Error: interrupted") == 2


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("argv", [["go"], [], ["go", "--no-sandbox"]], ids=str)
def test_signal_kills_the_scripts_child_and_removes_the_copy(
    server, workspace, signal_name, argv
):
    signal_number = getattr(signal, signal_name)
    (workspace / "parent.py").write_text(PARENT_SCRIPT)
    (workspace / "child.py").write_text(SLEEP_SCRIPT)
    server.script.append(build_call_reply("run_python", path="parent.py"))
    with start_agent(*argv, *allow_subprocesses()) as agent:
        agent.stdin.write("go\n")
        agent.stdin.close()
        child_pid = wait_for_script_pid()
        agent.send_signal(signal_number)
        assert agent.wait(timeout=20) == 128 + signal_number
        assert "Traceback" not in agent.stderr.read()
    wait_until(lambda: not is_process_alive(child_pid))
    assert list(Path().glob("simple-agent-*")) == []
    assert list_names(workspace) == ["child.py", "parent.py"]
    assert len(server.requests) == 1


def test_sighup_stays_ignored_under_nohup(server):
    def send_sighup(request):
        agent.send_signal(signal.SIGHUP)
        return "done"

    server.script.append(send_sighup)
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is inherited.
    agent = start_agent("go")
    signal.signal(signal.SIGHUP, previous_handler)
    stdout, _ = agent.communicate(timeout=60)
    assert (agent.returncode, stdout) == (0, "done\n")
