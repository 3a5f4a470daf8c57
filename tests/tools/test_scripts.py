"""run_python and run_subprocess. tests/sandbox covers isolation and commits."""

import os
import sys
import venv

import pytest

import tools
from simple_agent import configure_process
from tests.conftest import call_tool, read_backups, run_interpreter, run_source
from tools import run_python, run_script, run_subprocess, write_file

FAILING_TEST_SOURCE = '''"""test_total checks a sum. Run it with __main__ or pytest."""
def test_total():
    assert 1 + 1 == 3
'''


@pytest.fixture
def venv_project(workspace):
    """A workspace whose script imports a package from its own .venv."""
    venv.create(workspace / ".venv", symlinks=os.name != "nt")
    site_packages = next(workspace.glob(".venv/**/site-packages"))
    (site_packages / "own.py").write_text("VALUE = 42")
    (workspace / "a.py").write_text("import own; print(own.VALUE, file=open('a', 'w'))")
    (workspace / "a").write_text("old")


@pytest.mark.parametrize("path", ["test_total.py", "total_test.py", "a/test_total.py"])
def test_file_named_as_a_test_runs_under_pytest(auto_approve, path):
    write_file(path, FAILING_TEST_SOURCE)
    result = run_script(path)
    assert result.returncode == 1 and "1 failed" in result.output


@pytest.mark.parametrize("path", ["train.py", "latest.py", "test_data/train.py"])
def test_other_file_runs_as_a_script(auto_approve, path):
    write_file(path, "def test_model(): assert False\nprint(__name__)")
    assert run_python(path) == "Exit status 0\n__main__\n"


def test_test_file_without_tests_does_not_succeed(auto_approve):
    write_file("test_nothing.py", "x = 1")
    result = run_script("test_nothing.py")
    assert not result.is_success and "no tests ran" in result.output


@pytest.mark.parametrize("name", ["stock.csv", "notes.txt", "stock", "a.py.txt"])
def test_file_that_is_not_python_is_rejected(auto_approve, name):
    write_file(name, "1,2\n3,4\n")  # This is also valid Python.
    with pytest.raises(ValueError, match=r"not a Python file.*create a \.py file"):
        run_python(name)


def test_script_name_is_never_parsed_as_a_flag(auto_approve):
    write_file("-V.py", "print('ran')")
    assert run_python("-V.py") == "Exit status 0\nran\n"


@pytest.mark.parametrize("last_statement", ["print(key)", "raise ValueError(key)"])
def test_api_key_in_script_output_is_redacted(tmp_path, questions, last_statement):
    os.environ.update(OPENAI_API_KEY="dummy-key-1234", AGENT_NO_SANDBOX="yes")
    key_file = tmp_path / "key.txt"
    key_file.write_text("dummy-key-1234")
    result = run_source(f"key = open({str(key_file)!r}).read()\n{last_statement}")
    assert "[redacted API key]" in result and "dummy-key" not in result


def test_script_runs_in_the_workspace_without_the_sandbox_package(
    workspace, questions, monkeypatch
):
    monkeypatch.setattr(tools, "sandbox", None)
    assert run_source("open('a', 'w').close()") == "Exit status 0\n"
    assert (workspace / "a").exists() and len(questions) == 1


def test_no_sandbox_always_needs_approval_and_uses_the_venv(
    venv_project, workspace, questions
):
    assert "--no-sandbox" in call_tool("run_python", path="a.py")
    questions.clear()

    configure_process(["--no-sandbox"])
    assert "[Changed: a]" in call_tool("run_python", path="a.py")
    assert (workspace / "a").read_text() == "42\n" and read_backups("a") == [b"old"]
    assert "This ran in .venv/" in run_source("import missing_module")
    assert len(questions) == 2


def test_no_sandbox_without_a_venv_uses_the_agents_python():
    configure_process(["--no-sandbox"])
    assert "needs approval" in run_source("pass")
    configure_process(["--no-sandbox", "--yes"])
    assert run_source("import pydantic_core") == "Exit status 0\n"


def test_lesson_forwards_the_no_sandbox_flag(venv_project, workspace):
    flags = "--model=human", "--no-sandbox", "--yes"
    stdin_text = 'run_python("a.py")\nok\n'
    run_interpreter("-m", "lessons.loop_guard", "go", *flags, typed=stdin_text)
    assert (workspace / "a").read_text() == "42\n"


def test_subprocess_is_killed_at_the_output_limit(monkeypatch):
    monkeypatch.setattr(tools, "MAX_BYTES", 1000)
    result = run_subprocess([sys.executable, "-c", "while True: print('x' * 100)"])
    assert str(result).startswith("Output exceeded 1000 bytes\n")
    assert result.returncode is None and not result.is_success


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /dev/stderr")
def test_reopening_stderr_loses_no_output():
    command = ["/bin/sh", "-c", "echo a; echo b > /dev/stderr; echo c"]
    assert tools.run_subprocess(command).output == "a\nb\nc\n"


def test_value_is_stdout_without_the_status_stderr_or_notes(auto_approve):
    source = "import sys; print('warning', file=sys.stderr); print(42); open('a', 'w')"
    write_file("script.py", source)
    result = run_python("script.py")
    assert result == "Exit status 0\n42\nwarning\n\n[Added: a]"
    assert result.value == "42\n"


@pytest.mark.parametrize("last_statement", ["exit(1)", "open('AGENTS.md', 'w')"])
def test_failed_or_rolled_back_script_has_no_value(auto_approve, last_statement):
    write_file("script.py", f"print(42); {last_statement}")
    result = run_python("script.py")
    assert "\n42\n" in result and result.value is None
