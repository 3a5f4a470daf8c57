"""Build the Python that wasm.py runs. This is done once, and needs no network.

componentize-py has CPython for WebAssembly inside it. It links that with wasm_guest.py,
and wasmtime compiles the result to native code.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

GUEST_PATH = Path(__file__).resolve().with_name("wasm_guest.py")
# This name is protected from the tools, even if the workspace is the home directory. It
# has no setting, because an untrusted .env could then choose the native code that runs.
CACHE_DIRECTORY = Path(os.path.expanduser("~/.cache/.simple-agent"))
# With -E and -P, nothing in the workspace can be imported outside the sandbox.
ISOLATED_PYTHON = [sys.executable, "-E", "-P"]
BUILD_TIMEOUT_SECONDS = 900
STALE_BUILD_AGE_SECONDS = 3600

WIT_INTERFACE = """package our:guest;
world guest { export run: func(arguments: list<string>) -> u8; }"""
# A script cannot save bytecode, so common modules are compiled in advance.
WARM_UP_SOURCE = """import argparse, asyncio, csv, datetime, decimal, json, random
import socket, sqlite3, statistics, tempfile, unittest, importlib.util
if importlib.util.find_spec("pytest"):
    import pytest
    pytest.main(["-qq"])"""


def get_build_directory() -> Path:
    """Each version of the packages, and of our own code, has its own build."""
    packages = "wasmtime", "componentize-py"
    parts = [importlib.metadata.version(package) for package in packages]
    source = GUEST_PATH.read_bytes() + Path(__file__).read_bytes()
    parts += [sysconfig.get_platform(), hashlib.sha256(source).hexdigest()[:8]]
    return CACHE_DIRECTORY / "-".join(parts)


def get_minimal_environment() -> dict[str, str]:
    """Return what Python and wasmtime need, also after `pip install --user`."""
    names = "SYSTEMROOT", "HOME", "USERPROFILE", "APPDATA", "PROCESSOR_ARCHITECTURE"
    return {name: os.environ[name] for name in names if name in os.environ}


def build_runtime(build_directory: Path, replace: bool) -> None:
    """Create `build_directory` atomically, despite Ctrl-C or a concurrent build."""
    cache_directory = build_directory.parent
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    remove_stale_builds(cache_directory)

    with tempfile.TemporaryDirectory(
        prefix="unfinished-", dir=cache_directory, ignore_cleanup_errors=True
    ) as temporary_directory:
        output_directory = Path(temporary_directory, "output")
        output_directory.mkdir(mode=0o700)
        run_build_steps(output_directory)
        if replace:
            shutil.rmtree(build_directory, ignore_errors=True)
        try:
            output_directory.rename(build_directory)
        except OSError:
            if not build_directory.exists():  # Otherwise another build finished first.
                raise


def remove_stale_builds(cache_directory: Path) -> None:
    """Remove the partial builds of agents that were killed."""
    for directory in cache_directory.glob("unfinished-*"):
        if os.path.getmtime(directory) < time.time() - STALE_BUILD_AGE_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)


def run_build_steps(output_directory: Path) -> None:
    temporary_directory = output_directory.parent
    environment = get_minimal_environment()
    for name in "TMPDIR", "TEMP", "VIRTUAL_ENV":
        environment[name] = str(temporary_directory)
    # Without this, componentize-py would search for other Python installations.
    (temporary_directory / "site-packages").mkdir()

    launcher_path = GUEST_PATH.with_name("wasm.py")
    compile_step = [__file__]
    warm_up_step = [launcher_path, output_directory, output_directory]
    for step in compile_step, [*map(str, warm_up_step), "-c", WARM_UP_SOURCE]:
        result = subprocess.run(
            [*ISOLATED_PYTHON, *step],
            cwd=output_directory,
            env=environment,
            capture_output=True,
            timeout=BUILD_TIMEOUT_SECONDS,
        )
        if result.returncode:
            stderr = result.stderr.decode(errors="replace")
            raise OSError(stderr or f"Exit status {result.returncode}")


def compile_python() -> None:
    """Build in the working directory, in a subprocess that Ctrl-C can kill at once."""
    import componentize_py  # type: ignore[import-untyped]
    from wasmtime import Engine
    from wasmtime.component import Component

    shutil.copy(GUEST_PATH, ".")
    Path("bytecode").mkdir()
    Path("../guest.wit").write_text(WIT_INTERFACE)
    sys.argv[1:] = ["-q", "-d", "../guest.wit", "componentize", GUEST_PATH.stem]
    sys.argv += ["-o", "../python.wasm"]
    componentize_py.script()

    component = Component.from_file(Engine(), "../python.wasm")
    Path("python.native").write_bytes(component.serialize())


if __name__ == "__main__":
    compile_python()
