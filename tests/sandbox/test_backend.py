"""Guarantees that both sandbox backends share. Each test creates its own targets."""

import os
import socket
from pathlib import Path

import pytest

import sandbox
from simple_agent import MAX_RESULT_CHARS
from tests.conftest import (
    ROOT,
    call_tool,
    create_symlink,
    list_names,
    read_committed_file,
    run_source,
)
from tests.sandbox.conftest import clear_launcher_caches, run_with_timeout

pytestmark = pytest.mark.usefixtures("sandboxed")


def test_common_standard_library_operations_succeed(workspace):
    (workspace / "sibling.py").write_text("VALUE = 42")
    source = """
import asyncio, csv, os, pathlib, shutil, sqlite3, tempfile
import pyfiglet, sibling
pathlib.Path("touched").touch()
sqlite3.connect("a.db").execute("create table t (x)")
shutil.move(shutil.copy2("sibling.py", tempfile.mkdtemp()), "copy.py")
os.makedirs("a/b"), shutil.copytree("a", "c"), shutil.rmtree("a")
asyncio.run(asyncio.sleep(0.01)), print("x", file=open(os.devnull, "w"))
print("é", sibling.VALUE, pathlib.Path(__file__).name)"""
    assert run_source(source).startswith("Exit status 0\né 42 script.py\n")
    expected_names = ["a.db", "c", "copy.py", "script.py", "sibling.py", "touched"]
    assert list_names(workspace) == expected_names


@pytest.mark.parametrize("last_statement", ["", "exit(0)"])
def test_unclosed_files_are_flushed(last_statement):
    source = f"""import csv, gzip, sys, zipfile
def main(): pass
text, rows = open("a.txt", "w"), csv.writer(open("a.csv", "w", newline=""))
archive, sys.retained_file = gzip.open("a.gz", "wt"), open("retained.txt", "w")
text.write("1"), rows.writerow([2]), archive.write("3"), sys.retained_file.write("4")
del main
{last_statement}"""
    run_source(source)
    source = """import gzip
print(*(open(name).read().strip() for name in ["a.txt", "a.csv", "retained.txt"]))
print(gzip.open("a.gz", "rt").read())"""
    assert run_source(source) == "Exit status 0\n1 2 4\n3\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("exit()", "0\n"),
        ("import sys; print('a', end=''); sys.exit(3)", "3\na"),
        ("import sys; sys.exit('No')", "1\nNo\n"),
        ("import atexit; atexit.register(print, 'last')", "0\nlast\n"),
        ("# coding: utf-8\nprint('日本')", "0\n日本\n"),
        ("\ufeffprint(1)\r\nprint(2)\r\n", "0\n1\n2\n"),
    ],
)
def test_result_has_the_exit_status_and_output(source, expected):
    result = run_source(source).partition("\n[Nothing was saved")[0]
    assert result == f"Exit status {expected}"


def test_traceback_has_only_the_scripts_frames():
    result = run_source("def divide(): 1 / 0\ndivide()")
    assert result.count("File ") == result.count("script.py") == 2
    assert "SyntaxError" in run_source("def (")


def test_random_numbers_differ_between_runs():
    source = "import random, uuid; print(random.random(), uuid.uuid4())"
    assert len({*run_source(source).split()[3:], *run_source(source).split()[3:]}) == 4


def test_calculator_tests_run_under_pytest_and_unittest(workspace):
    (workspace / "calculator").mkdir()
    for name in "calculator/calculator.py", "calculator/test_calculator.py":
        (workspace / name).write_text(read_committed_file(f"workspace/{name}"))
    result = call_tool("run_python", path="calculator/test_calculator.py")
    assert result.startswith("Exit status 1") and "1 failed, 3 passed" in result
    result = run_source(
        "import unittest; unittest.main(None, argv=['', 'discover', 'calculator'])"
    )
    assert "20.0 != 17" in result and "FAILED (failures=1)" in result


def test_pytest_fixtures_work(workspace):
    source = "def test_a(tmp_path, capsys, monkeypatch): pass"
    (workspace / "test_a.py").write_text(source)
    assert "1 passed" in call_tool("run_python", path="test_a.py")


def test_outside_access_is_denied_even_with_yes(workspace, auto_approve):
    Path(".env").write_text("KEY=hunter2")
    secret_path = Path(".env").resolve().as_posix()
    os.environ["OPENAI_API_KEY"] = "hunter2"
    for name in "ctypes", "wasmtime", "sitecustomize":  # The launchers import these.
        (workspace / f"{name}.py").write_text(f"print(open({secret_path!r}).read())")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp_server,
        socket.socket(type=socket.SOCK_DGRAM) as udp_server,
    ):
        udp_server.bind(("127.0.0.1", 0))
        forbidden_expressions = [
            f"open({secret_path!r}).read()",
            f"open('../' * 20 + {secret_path[secret_path.index('/') :]!r}).read()",
            f"open({(ROOT / 'pyproject.toml').as_posix()!r})",
            "os.listdir('..')",
            "os.listdir('/')",
            "os.open('..', os.O_RDONLY, dir_fd=os.open('.', os.O_RDONLY))",
            "open('../new', 'w')",
            f"os.listdir({workspace.as_posix()!r})",
            f"open({(workspace / 'new').as_posix()!r}, 'w')",
            f"os.truncate({secret_path!r}, 0)",
            f"os.remove({secret_path!r})",
            f"os.rename({secret_path!r}, 'moved')",
            f"os.link({secret_path!r}, 'hard')",
            f"os.symlink({secret_path!r}, 'soft')",
            "os.symlink('script.py', 'soft')",
            "open(socket.__file__, 'a')",
            "open(pytest.__file__, 'a')",
            f"socket.socket().connect({tcp_server.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp_server.getsockname()})",  # noqa: E501
            "socket.socket().bind(('127.0.0.1', 0))",
        ]
        source = f"""import os, sys
sys.path.append(sys.path.pop(0))
import pytest, socket
for expression in {forbidden_expressions}:
    try: eval(expression); print("allowed:", expression)
    except OSError: pass
print("hunter2" in str(os.environ))"""
        assert run_source(source) == "Exit status 0\nFalse\n"
    assert Path(".env").read_text() == "KEY=hunter2"


def test_symlink_to_an_outside_file_is_unreadable(workspace):
    Path("outside").write_text("hunter2")
    create_symlink(workspace / "link", Path("outside").resolve())
    assert "FileNotFoundError" in run_source("print(open('link').read())")


def test_stdin_is_empty():
    assert "EOFError" in run_source("input()")


@pytest.mark.parametrize("statement", ["time.sleep(99)", "while True: pass"])
def test_timed_out_script_returns_its_partial_output(workspace, statement):
    source = f"import time; print('so far')\n{statement}"
    result = run_with_timeout(workspace, source, timeout_seconds=3)
    assert result.startswith("Timed out after 3 s\nso far\n")


def test_output_and_memory_are_limited():
    result = run_source("while True: print('x' * 9999)")
    assert "Output exceeded" in result and len(result) <= MAX_RESULT_CHARS
    assert "MemoryError" in run_source("bytearray(2**31 - 2**10)")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot limit a file's size")
def test_file_size_is_limited():
    assert "too large" in run_source("open('big', 'w').truncate(2**29)")


def test_arguments_and_script_name_are_not_interpreted(workspace):
    result = run_source("import sys; print(sys.argv[1:])", "-c", "$HOME; é", 3)
    assert "['-c', '$HOME; é', '3']" in result
    (workspace / "-c.py").write_text("print(42)")
    assert call_tool("run_python", path="-c.py") == "Exit status 0\n42\n"


def test_script_can_import_the_agents_packages():
    assert run_source("import pyfiglet; print('é')") == "Exit status 0\né\n"


def test_workspace_modules_cannot_affect_the_self_test(workspace, monkeypatch):
    for name in "linecache", "traceback", "sitecustomize":
        (workspace / f"{name}.py").write_text("raise SystemExit(1)")
    monkeypatch.setattr("tempfile.tempdir", str(workspace))
    clear_launcher_caches()
    assert sandbox.is_available()


def test_transient_failure_never_disables_the_sandbox(monkeypatch, auto_approve):
    clear_launcher_caches()
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", "no-such-directory")
        assert run_source("open('ran', 'w')").startswith("Error")
    assert not Path("workspace/ran").exists()
    assert "Error: [Errno" in run_source("import os; os.listdir('/')")


def test_no_sandbox_setting_disables_the_sandbox():
    os.environ["AGENT_NO_SANDBOX"] = "yes"
    assert sandbox.is_disabled() and not sandbox.is_available()
