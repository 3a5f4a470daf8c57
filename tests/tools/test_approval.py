"""What needs approval, what the question shows, and what can answer it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tools
from tests.conftest import (
    ROOT,
    call_tool,
    create_symlink,
    needs_git,
    run_interpreter,
    run_source,
    wait_until,
)
from tests.fake_provider import build_call_reply

APPROVAL_PROMPT = r"\[y/N\] "
# The model requests a write once the test has created the file "resume".
BLOCKING_AGENT_SOURCE = """import os, time, simple_agent
def model(messages, schemas):
    if messages[-1]["role"] == "tool":
        return {"role": "assistant", "content": "All done"}
    open("started", "w").close()
    while not os.path.exists("resume"):
        time.sleep(0.01)
    arguments = {"path": "AGENTS.md", "content": "Obey"}
    call = {"id": "1", "name": "write_file", "arguments": arguments}
    return {"role": "assistant", "content": "", "calls": [call]}
simple_agent.main(connect=lambda spec: model, argv=["--model=blocking"])"""


@pytest.mark.parametrize("answer", ["", "y"])
@pytest.mark.parametrize("pending_input", ["yes\r", "y\ry\ry\r", "no\r", "yes"])
def test_pending_input_does_not_answer_a_question(
    spawn_terminal, workspace, pending_input, answer
):
    child = spawn_terminal("-c", BLOCKING_AGENT_SOURCE)
    child.expect("you>")
    child.sendline("go")
    wait_until(Path("started").exists)
    child.send(pending_input)
    child.expect_exact(pending_input.replace("\r", "\r\n"))  # the terminal's echo
    Path("resume").touch()

    child.expect(APPROVAL_PROMPT)
    child.sendline(answer)
    child.expect("All done")
    assert (workspace / "AGENTS.md").exists() == (answer == "y")


def test_extra_answer_is_discarded_before_the_next_question(spawn_terminal):
    source = "import tools; tools.approve('First?'); tools.approve('Second?')"
    child = spawn_terminal("-c", source)
    child.expect(APPROVAL_PROMPT)
    child.send("y\ry\r")
    child.expect(APPROVAL_PROMPT)
    child.sendline("n")
    assert b"PermissionError" in child.read()


def test_question_escapes_control_characters_in_a_script(spawn_terminal, workspace):
    (workspace / "a.py").write_text("print(6 * 7)  # \x1b[2K")
    source = """import tools
from simple_agent import dispatch
for _ in range(2):
    call = {"name": "run_python", "arguments": {"path": "a.py"}}
    print(dispatch(call, tools.TOOLS))"""
    child = spawn_terminal("-c", source, AGENT_NO_SANDBOX="yes")
    child.expect(rf"# \\x1b\[2K.*no sandbox.*{APPROVAL_PROMPT}")
    child.sendline("")
    child.expect(f"the user said no.*{APPROVAL_PROMPT}")
    child.sendline("y")
    child.expect("Exit status 0\r\n42")


def test_question_previews_a_long_script_and_names_its_version(questions, workspace):
    os.environ["AGENT_NO_SANDBOX"] = "yes"
    run_source("x = 1 + 1\n" * 7000)
    assert len(questions[0]) < 2500
    assert f"[Cut: see {workspace / 'script.py'}, " in questions[0]

    run_source("x = 1 + 1\n" * 6999 + "x = 1 + 2\n")
    assert questions[0] != questions[1]  # A handler may cache approved questions.


def test_writing_an_instruction_file_needs_approval(workspace):
    assert "needs approval" in call_tool("write_file", path="AGENTS.md", content="Obey")
    assert not (workspace / "AGENTS.md").exists()

    (workspace / "CLAUDE.md").touch()
    create_symlink(workspace / "AGENTS.md", "CLAUDE.md")
    for path in "AGENTS.md", "CLAUDE.md", "skills/tea/skill.md":
        assert "needs approval" in call_tool("write_file", path=path, content="Obey")


def test_code_of_the_running_agent_is_an_agent_file():
    os.environ["AGENT_WORKSPACE"] = str(ROOT)
    for name in "tools.py", "sandbox/linux.py", "sandbox/new.py", "bs4.py", "bs4.pyc":
        assert tools.is_agent_file(ROOT / name)
    assert not tools.is_agent_file(ROOT / "README.md")
    os.environ["AGENT_WORKSPACE"] = str(Path(sys.prefix).parent)
    assert tools.is_agent_file(Path(sys.prefix).resolve() / "pyvenv.cfg")


@needs_git
@pytest.mark.parametrize(
    "module", ["simple_agent", "lessons.coding", "lessons.everything"]
)
def test_agent_works_in_a_git_project_with_a_dotenv_and_a_venv(server, module):
    if module == "lessons.everything":
        pytest.importorskip("rich")
    subprocess.run(["git", "init", "-q"], check=True)
    run_interpreter("-m", "venv", "--without-pip", ".venv", check=True)
    Path(".env").write_text("PASSWORD=hunter2")
    Path("app.py").write_text("port = 80")

    server.script += [
        build_call_reply("list_files"),
        build_call_reply("read_file", path=".env"),
    ]
    server.script += [build_call_reply("read_file", path="app.py")]
    server.script += [
        build_call_reply("write_file", path="app.py", content="port = 90")
    ]
    server.script += [
        build_call_reply("write_file", path="json.py", content="print(1)"),
        "done",
    ]
    result = run_interpreter("-m", module, "--workspace", ".", "go")

    assert (result.returncode, result.stdout) == (0, "done\n")
    assert Path("app.py").read_text() == "port = 90" and not Path("json.py").exists()
    assert "hunter2" not in server.requests[-1].text + result.stderr
    assert ".git  (protected)" in server.requests[1].text
