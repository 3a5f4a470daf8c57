"""What only the Linux sandbox allows or denies. Each test creates its own targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import (
    AGENT_PATH,
    SLEEP_SCRIPT,
    is_process_alive,
    list_names,
    run_interpreter,
    run_source,
    wait_for_script_pid,
    wait_until,
)
from tests.fake_provider import build_call_reply

pytestmark = pytest.mark.usefixtures("landlock")


@pytest.fixture(params=["this kernel", "Landlock 3"])
def kernel(request, patch_launcher):
    """Also test the rules for the oldest supported kernel."""
    if request.param == "Landlock 3":
        patch_launcher("LINUX_LAUNCHER", "abi = get_landlock_abi()", "abi = 3")


def test_common_standard_library_operations_succeed(workspace, kernel):
    (workspace / "sibling.py").write_text("VALUE = 42")
    source = """
import asyncio, csv, mimetypes, os, shutil, sqlite3
import pathlib, subprocess, tempfile, threading, unittest
import sibling
pathlib.Path("touched").touch(), subprocess.run(["touch", "touched"], check=True)
sqlite3.connect("a.db").execute("create table t (x)")
shutil.move(shutil.copy2("sibling.py", tempfile.mkdtemp()), "copy.py")
os.makedirs("a/b"), shutil.copytree("a", "c"), shutil.rmtree("a")
asyncio.run(asyncio.sleep(0)), threading.Thread(target=int).start(), mimetypes.init()
subprocess.run(["python", "-c", "print('é')"], check=True, stderr=subprocess.DEVNULL)
print(sibling.VALUE)"""
    assert run_source(source).startswith("Exit status 0\né\n42\n")
    assert list_names(workspace) == [
        "a.db",
        "c",
        "copy.py",
        "script.py",
        "sibling.py",
        "touched",
    ]


def test_outside_access_is_denied_even_with_yes(workspace, kernel, auto_approve):
    Path(".env").write_text("KEY=hunter2")
    old_stat, secret_path = Path(".env").stat(), str(Path(".env").resolve())
    os.environ["OPENAI_API_KEY"] = "hunter2"
    (workspace / "ctypes.py").write_text(f"print(open({secret_path!r}).read())")
    with subprocess.Popen(["sleep", "20"]) as other_process:
        forbidden_expressions = [
            f"print(open({secret_path!r}).read())",
            "os.listdir('..')",
            "open('../new', 'w')",
            f"os.listdir({str(workspace)!r})",
            f"open({str(workspace / 'new')!r}, 'w')",
            f"os.truncate({secret_path!r}, 0)",
            f"os.remove({secret_path!r})",
            f"os.link({secret_path!r}, 'hard')",
            f"os.symlink({secret_path!r}, 'soft')",
            "os.mkfifo('pipe')",
            f"open('/proc/{other_process.pid}/environ')",
            f"os.kill({other_process.pid}, 9)",
            f"resource.prlimit({other_process.pid}, resource.RLIMIT_NOFILE, (0, 0))",
            "socket.socket()",
            "socket.socket(type=socket.SOCK_DGRAM)",
            "socket.socket(socket.AF_UNIX)",
            "socket.socketpair(type=socket.SOCK_DGRAM)",
            "os.setpgid(0, 0)",
        ]
        source = f"""import os, resource, socket
for expression in {forbidden_expressions}:
    try: eval(expression); print("allowed:", expression)
    except OSError: pass
os.chmod({secret_path!r}, 0), os.utime({secret_path!r}, (0, 0))
print("hunter2" in str(os.environ))"""
        result = run_source(source)
        other_process.kill()
    assert result == "Exit status 0\nFalse\n"
    new_stat = Path(".env").stat()
    assert (new_stat.st_mode, new_stat.st_mtime, new_stat.st_size) == (
        old_stat.st_mode,
        old_stat.st_mtime,
        11,
    )


def test_no_process_outlives_the_script(kernel):
    source = """import os, time
if child_pid := os.fork(): print(child_pid)
else:
    try: os.setsid()
    finally: time.sleep(20)"""
    pid = int(run_source(source).split()[3])
    wait_until(lambda: not is_process_alive(pid))


@pytest.mark.parametrize(
    "statement",
    ["sys.exit(1)", "sys.exit(0)", "os.execv(sys.executable, sys.argv[2:])"],
)
def test_launcher_that_fails_or_does_not_confine_runs_nothing(
    patch_launcher, statement, auto_approve
):
    patch_launcher("LINUX_LAUNCHER", "abi = get_landlock_abi()", statement)
    assert "nothing was run" in run_source("open('ran', 'w')")
    assert not Path("workspace/ran").exists()


def test_keyring_and_system_v_calls_are_denied():
    # Every argument is invalid, so a permitted system call would create nothing.
    source = """import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
is_x86 = os.uname().machine == "x86_64"
calls = {
    "request_key": lambda: libc.syscall(249 if is_x86 else 218, None, None, None, 0),
    "msgget": lambda: libc.msgget(-12345, 0),
    "msgctl": lambda: libc.msgctl(-1, 2, None),
    "semget": lambda: libc.semget(-12345, -1, 0),
    "semop": lambda: libc.syscall(65 if is_x86 else 193, -1, None, 0),
    "semtimedop": lambda: libc.semtimedop(-1, None, 0, None),
    "semctl": lambda: libc.semctl(-1, 0, 12),
}
for name, call in calls.items():
    if call() != -1 or ctypes.get_errno() != errno.EPERM:
        print("allowed:", name)"""
    assert run_source(source) == "Exit status 0\n"


def test_lower_inherited_limit_is_preserved_and_the_script_stays_confined(workspace):
    (workspace / "a.py").write_text(
        "import os, resource as r; print(r.getrlimit(r.RLIMIT_FSIZE)); os.listdir('/')"
    )
    source = """import resource, tools
resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, 10**8))
print(tools.run_python("a.py"))"""
    output = run_interpreter("-c", source).stdout
    assert "(100000000, 100000000)" in output and "PermissionError" in output


def test_script_exits_when_the_agent_is_killed(server, workspace):
    (workspace / "a.py").write_text(SLEEP_SCRIPT)
    server.script.append(build_call_reply("run_python", path="a.py"))
    command = [sys.executable, AGENT_PATH, "go"]
    env = os.environ | {"TMPDIR": os.getcwd()}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env) as agent:
        pid = wait_for_script_pid()
        agent.kill()
    wait_until(lambda: not is_process_alive(pid))
    assert list_names(workspace) == ["a.py"]


def test_importing_readline_prints_no_warning(kernel):
    """pytest imports it, so a warning would be in every test result."""
    pytest.importorskip("readline")
    assert run_source("import readline") == "Exit status 0\n"
