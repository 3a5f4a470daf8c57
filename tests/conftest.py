import dataclasses
import io
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import sandbox
import simple_agent
import tools
from sandbox import backend
from tests.fake_provider import PROVIDERS, FakeProvider

ROOT = Path(__file__).resolve().parent.parent
BUILTIN_TOOL_NAMES = [
    "read_file",
    "write_file",
    "list_files",
    "run_python",
    "curl",
    "ping",
    "ascii",
]
AGENT_PATH = str(ROOT / "simple_agent.py")
INHERITED_VARIABLES = (
    "PATH",
    "SYSTEMROOT",
    "COMSPEC",
    "PATHEXT",
    "PROCESSOR_ARCHITECTURE",
)


def call_tool(tool_name, /, **arguments):
    """Return a built-in tool's result, as dispatch() returns it to the model."""
    return simple_agent.dispatch(
        {"name": tool_name, "arguments": arguments}, tools.TOOLS
    )


def run_source(source, *args):
    """Write `source` to script.py, and return run_python's result for it."""
    Path("workspace/script.py").write_text(source, "utf-8")
    return call_tool("run_python", path="script.py", args=list(args))


def list_names(directory):
    """Return the sorted names in `directory`, excluding the agent's data."""
    return sorted(set(os.listdir(directory)) - {".simple-agent", ".simple-agent-data"})


def read_backups(name):
    """Return the content of each backup of the workspace file `name`."""
    return [
        file.read_bytes() for file in Path("workspace").glob(f".simple-agent/*/{name}")
    ]


def parse_wire_log(stderr):
    """Return each JSON body that --wire printed to `stderr`."""
    bodies = re.split(r"(?m)^ +(?:sent|got) \| ", re.sub(r"(?m)^ {11}\| ", "", stderr))
    return [json.JSONDecoder().raw_decode(body)[0] for body in bodies[1:]]


def read_committed_file(path):
    """Read `path` from git's HEAD, since a learner may have edited the working tree."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return (ROOT / path).read_text("utf-8")
    process = subprocess.run(
        ["git", "show", f"HEAD:{path}"], cwd=ROOT, capture_output=True
    )
    if process.returncode:
        pytest.skip("git cannot read this checkout")
    return process.stdout.decode()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)


def is_process_alive(pid):
    command = ["ps", "-o", "stat=", "-p", str(pid)]
    state = subprocess.run(command, capture_output=True).stdout.strip()[:1]
    return state not in (b"", b"Z")  # Z is a zombie, which has exited.


def allow_subprocesses():
    """Disable the sandbox if it is WebAssembly. Return the equivalent CLI flags."""
    if not backend.has_landlock():
        os.environ.update(AGENT_YES="yes", AGENT_NO_SANDBOX="yes")
    return [] if backend.has_landlock() else ["--no-sandbox"]


SLEEP_SCRIPT = """import os, time
open("new", "w").write(str(os.getpid())), os.rename("new", "pid"), time.sleep(60)"""


def wait_for_script_pid():
    """Return SLEEP_SCRIPT's PID, once an agent with TMPDIR set to cwd runs it."""
    wait_until(lambda: any(Path().glob("simple-agent-*/workspace/pid")))
    return next(Path().glob("simple-agent-*/workspace/pid")).read_text()


def run_interpreter(*argv, typed="", env=None, **options):
    """Run Python in a subprocess, with ROOT on its path and `typed` as its stdin."""
    env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, *map(str, argv)]
    options = {"capture_output": True, "encoding": "utf-8"} | options
    return subprocess.run(command, input=typed, env=env, **options)


def create_symlink(path, target):
    """Create a symlink from `path` to `target`, or skip the test."""
    try:
        Path(path).symlink_to(target)
    except OSError:
        pytest.skip("this Windows account lacks the symlink privilege")
    if not Path(path).is_symlink():
        pytest.skip("creating a symlink is a no-op under Wine")


posix_only = pytest.mark.skipif(
    os.name == "nt", reason="Windows has no POSIX modes, signals or pipes"
)
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Give each test a clean environment and its own empty workspace."""
    env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    # The WebAssembly build is slow, so reuse its cache in the real home directory.
    home = tmp_path if backend.has_landlock() else Path.home()
    env |= dict.fromkeys(["HOME", "USERPROFILE", "APPDATA"], str(home))
    env |= dict.fromkeys(["TMPDIR", "TEMP"], tempfile.gettempdir())
    env |= {"LANG": "C.UTF-8", "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    # A notebook test imports it, and approvals would then take pytest for a notebook.
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [__file__])
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "workspace").mkdir()
    with (
        mock.patch.dict(os.environ, env, clear=True),
        tools.CONTEXT.set(tools.ToolContext()),
    ):
        yield tmp_path / "workspace"
    restore_process_state()


def restore_process_state():
    """Reset the global state that configure_process() and load_env() modify."""
    simple_agent.DOTENV_VARIABLES.clear()
    tools.DEFAULT_CONTEXT.reset()
    for logger in simple_agent.LOGGER, simple_agent.WIRE_LOGGER:
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
    if os.name == "posix":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def questions(workspace):
    """Grant every approval request, and record its question in this list."""
    questions = []
    context = dataclasses.replace(
        tools.CONTEXT.get(), approval_handler=questions.append
    )
    with tools.CONTEXT.set(context):
        yield questions


@pytest.fixture
def auto_approve(workspace):
    os.environ["AGENT_YES"] = "yes"


@pytest.fixture
def retry_delays(monkeypatch):
    """Record each retry delay in this list, instead of sleeping."""
    retry_delays, sleep = [], time.sleep

    def record_or_sleep(seconds):
        caller_module = sys._getframe(1).f_globals["__name__"]
        is_retry = caller_module.startswith(("simple_agent", "openai", "tenacity"))
        return retry_delays.append(seconds) if is_retry else sleep(seconds)

    monkeypatch.setattr(time, "sleep", record_or_sleep)
    return retry_delays


@pytest.fixture(params=PROVIDERS)
def spec(request):
    return f"{request.param}:test"


@pytest.fixture
def server(workspace, retry_delays):
    """The fake provider. The test fails if it rejects any request."""
    with FakeProvider() as server:
        os.environ.update(server.env)
        yield server
    assert server.rejections == []


@pytest.fixture
def landlock(workspace):
    if not backend.has_landlock():
        pytest.skip("Landlock is unavailable")


@pytest.fixture
def wasm(workspace, monkeypatch):
    """Select the WebAssembly backend, as on a system without Landlock."""
    pytest.importorskip("wasmtime")
    monkeypatch.setattr(backend, "has_landlock", lambda: False)
    backend.get_verified_launcher.cache_clear()
    assert sandbox.is_available() and backend.is_using_wasm()
    yield
    backend.get_verified_launcher.cache_clear()


@pytest.fixture(params=["landlock", "wasm"])
def sandboxed(request):
    """Parametrize the test over the available sandbox backends."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def run_agent(monkeypatch, capsys):
    """Call `main` in this process, with `typed` as its stdin."""

    def run_agent(*argv, typed="", main=simple_agent.main, **main_options):
        stdin_buffer = io.BytesIO(typed.encode(errors="surrogateescape"))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stdin_buffer))
        restore_process_state()
        tools.CONTEXT.get().reset()
        try:
            with mock.patch.dict(os.environ):  # Restore the environment afterwards.
                status = main(argv=list(map(str, argv)), **main_options)
        except SystemExit as system_exit:
            status = system_exit.code
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=status, out=stdout, err=stderr)

    return run_agent


@pytest.fixture
def spawn_terminal(workspace):
    """Run Python in a real pseudo-terminal."""
    if sys.platform == "win32":
        pytest.skip("pexpect has no pseudo-terminals on Windows")
    pexpect = pytest.importorskip("pexpect")
    children = []

    def spawn_terminal(*argv, **env):
        env = os.environ | {"PYTHONPATH": str(ROOT)} | env
        child = pexpect.spawn(sys.executable, list(map(str, argv)), env=env, timeout=20)
        child.delaybeforesend, child.delayafterclose = None, 0
        child.ptyproc.delayafterclose = child.ptyproc.delayafterterminate = 0.02
        children.append(child)
        return child

    yield spawn_terminal
    for child in children:
        child.terminate(force=True)
        child.close()
