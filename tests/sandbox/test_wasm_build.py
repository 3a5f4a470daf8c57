"""Building the WebAssembly sandbox, and handling a build failure."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import sandbox
from sandbox import backend, wasm_build
from tests.conftest import (
    call_tool,
    run_source,
    wait_until,
)
from tests.sandbox.conftest import WASM_AGENT_SOURCE

pytestmark = pytest.mark.usefixtures("wasm")


@pytest.fixture
def build_directory(wasm, monkeypatch, tmp_path):
    """A build directory that does not exist yet. A build copies the real one."""
    real_directory = wasm_build.get_build_directory()
    original_run = subprocess.run

    def run_or_copy(command, cwd, **options):
        if command[-1] == wasm_build.__file__:
            shutil.copytree(real_directory, cwd, dirs_exist_ok=True)
        elif command[-1] != wasm_build.WARM_UP_SOURCE:
            return original_run(command, cwd=cwd, **options)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run_or_copy)
    monkeypatch.setattr(wasm_build, "CACHE_DIRECTORY", tmp_path / "caches")
    backend.get_verified_launcher.cache_clear()
    return wasm_build.get_build_directory()


def test_build_is_logged_once_and_is_private(build_directory, capsys):
    assert run_source("print(1)") == run_source("print(1)") == "Exit status 0\n1\n"
    assert capsys.readouterr().err.count("Building") == 1
    assert os.listdir(build_directory.parent) == [build_directory.name]
    assert os.name == "nt" or build_directory.parent.stat().st_mode & 0o077 == 0


def test_concurrent_builds_succeed(build_directory):
    errors = []

    def build_runtime():
        try:
            wasm_build.build_runtime(build_directory, replace=False)
        except OSError as error:
            errors.append(error)

    threads = [threading.Thread(target=build_runtime) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors and os.listdir(build_directory.parent) == [build_directory.name]
    assert sandbox.is_available()


def test_corrupt_build_is_replaced_and_stale_builds_are_removed(build_directory):
    (build_directory.parent / "unfinished-old").mkdir(parents=True)
    os.utime(build_directory.parent / "unfinished-old", (1, 1))
    build_directory.mkdir()
    (build_directory / "python.native").write_text("damaged")
    assert run_source("print(1)") == "Exit status 0\n1\n"
    assert os.listdir(build_directory.parent) == [build_directory.name]


def test_interrupted_build_leaves_no_files_and_the_repl_continues(
    spawn_terminal, workspace
):
    (workspace / "a.py").touch()
    child = spawn_terminal(
        "-c", WASM_AGENT_SOURCE, Path("caches").resolve(), "--model=human"
    )
    child.expect("you>")
    child.sendline("go")
    child.expect("model>")
    child.sendline('run_python("a.py")')
    child.expect("Building")
    wait_until(lambda: any(Path("caches").glob("*/guest.wit")))
    child.sendintr()
    child.expect("stopped.*you>")
    assert os.listdir("caches") == []


def test_build_failure_is_reported_and_requires_approval(build_directory, capsys):
    build_directory.parent.touch()  # A file blocks the cache directory.
    assert "needs approval" in run_source("print(1)")
    assert "needs approval" in run_source("print(1)")
    stderr = capsys.readouterr().err
    assert (stderr.count("Building"), stderr.count("could not be built")) == (1, 2)


def test_start_failure_is_reported_and_requires_approval(
    build_directory, patch_launcher, capsys
):
    patch_launcher("WASM_LAUNCHER", "import os", "raise OSError('Blocked by a policy')")
    assert "needs approval" in run_source("print(1)")
    assert "Blocked by a policy" in capsys.readouterr().err


def test_missing_packages_are_reported_and_require_approval(monkeypatch, capsys):
    backend.get_verified_launcher.cache_clear()
    monkeypatch.setitem(sys.modules, "componentize_py", None)
    assert "needs approval" in run_source("print(1)")
    assert ".[wasm]" in capsys.readouterr().err


def test_build_is_protected_in_a_workspace_that_contains_it():
    os.environ["AGENT_WORKSPACE"] = str(wasm_build.CACHE_DIRECTORY.parent)
    file = wasm_build.get_build_directory() / "python.native"
    assert "no tool may use it" in call_tool("read_file", path=str(file))
