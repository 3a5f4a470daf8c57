"""What only the WebAssembly sandbox allows or denies."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import wasm_build
from tests.conftest import (
    ROOT,
    is_process_alive,
    posix_only,
    run_source,
    wait_until,
)
from tests.sandbox.conftest import WASM_AGENT_SOURCE

pytestmark = pytest.mark.usefixtures("wasm")


def test_failed_self_test_runs_nothing_even_with_yes(patch_launcher, auto_approve):
    patch_launcher("WASM_LAUNCHER", '"/dev": home}', '"/dev": home, "/": Path("..")}')
    assert "could list the root" in run_source("open('ran', 'w')")
    assert not Path("workspace/ran").exists()


@posix_only
def test_self_test_detects_that_symlinks_are_allowed(patch_launcher, auto_approve):
    patch_launcher("WASM_LAUNCHER", "    deny_link_creation(linker)\n", "")
    assert "could create a symlink" in run_source("pass")


@pytest.mark.parametrize("directory", ["/bytecode", "/python", "/packages0"])
def test_runtime_directories_are_read_only(directory):
    result = run_source(
        f"import os; os.listdir({directory!r}); open('{directory}/new', 'w')"
    )
    assert re.search("PermissionError.*/new", result)


@pytest.mark.parametrize(
    "source",
    [
        "import pydantic_core",
        "import subprocess; subprocess.run('python')",
        "import threading; threading.Thread().start()",
    ],
)
def test_unsupported_feature_names_the_flag(source):
    assert "--no-sandbox" in run_source(source)


def test_crash_is_reported_and_changes_nothing(workspace):
    (workspace / "a").write_text("mine")
    result = run_source("import json; open('a', 'w'); json.loads('[' * 10**6)")
    assert "call stack exhausted" in result and (workspace / "a").read_text() == "mine"


@posix_only
def test_script_exits_when_the_agent_is_killed(workspace):
    (workspace / "a.py").write_text("open('started', 'w')\nwhile True: pass")
    command = [
        sys.executable,
        "-c",
        WASM_AGENT_SOURCE,
        wasm_build.CACHE_DIRECTORY,
        "go",
        "--model=human",
    ]
    env = os.environ | {"TMPDIR": os.getcwd(), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as agent:
        agent.stdin.write(b'run_python("a.py")\n')
        agent.stdin.flush()
        wait_until(lambda: any(Path().glob("simple-agent-*/workspace/started")))
        pid = int(subprocess.check_output(["pgrep", "-P", str(agent.pid)]))
        agent.kill()
    wait_until(lambda: not is_process_alive(pid))
