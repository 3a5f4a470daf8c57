"""Select a sandbox, and run its self-test before the first script.

Each sandbox is a launcher: a command that takes a home directory, and then the
arguments of `python`. The script can write only there and in the working directory.
"""

import functools
import os
import subprocess
import sys
import tempfile
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path

from sandbox import wasm_build

type Launcher = tuple[str, ...]

LINUX_LAUNCHER = Path(__file__).resolve().with_name("linux.py")
WASM_LAUNCHER = LINUX_LAUNCHER.with_name("wasm.py")
WINDOWS_LAUNCHER = LINUX_LAUNCHER.with_name("windows.py")
VENV_PYTHON = Path(".venv", "Scripts/python.exe" if os.name == "nt" else "bin/python")

# The self-test exits with one of these, which no failure to start produces.
SELF_TEST_PASSED = 80
SELF_TEST_FAILED = 81
SELF_TEST_TIMEOUT_SECONDS = 60
SELF_TEST_SOURCE = f"""import os, socket, sys
status = {SELF_TEST_PASSED}
os.listdir()
forbidden_operations = {{
    "read an outside file": lambda: open(sys.argv[1]).close(),
    "read the parent directory": lambda: open("../outside").close(),
    "list the root directory": lambda: os.listdir("/"),
    "create a symlink": lambda: os.symlink("a", "b"),
    "bind a socket": lambda: socket.socket().bind(("127.0.0.1", 0)),
}}
for description, operation in forbidden_operations.items():
    try:
        operation()
    except OSError:
        continue
    print("A script could", description)
    status = {SELF_TEST_FAILED}
sys.exit(status)"""

# The benchmark sets this, to time both sandboxes on Linux.
PREFER_WASM = ContextVar("PREFER_WASM", default=False)
# A failed build is too slow to retry before every script.
BUILD_ERROR_BY_DIRECTORY: dict[Path, str] = {}


class SandboxUnavailableError(Exception):
    """No sandbox can start on this machine, so each script needs approval."""


def is_disabled() -> bool:
    """Return whether the user gave --no-sandbox."""
    return bool(os.getenv("AGENT_NO_SANDBOX"))


def is_available() -> bool:
    """Return whether scripts are confined. Raise OSError if the self-test fails."""
    if is_disabled():
        return False
    try:
        get_verified_launcher()
    except SandboxUnavailableError as error:
        print_status(f"The sandbox is unavailable: {error}")
        return False
    return True


@functools.cache
def get_verified_launcher() -> Launcher:
    """Return the launcher of this machine's sandbox, once its self-test has passed."""
    if has_landlock() and not PREFER_WASM.get():
        return verify_linux_launcher(LINUX_LAUNCHER)
    if not (find_spec("wasmtime") and find_spec("componentize_py")):
        raise SandboxUnavailableError(
            'its packages are not installed. Try: pip install -e ".[wasm]"'
        )
    return verify_wasm_launcher(WASM_LAUNCHER, wasm_build.get_build_directory())


def has_landlock() -> bool:
    if sys.platform == "linux":
        from sandbox import linux

        return linux.is_supported()
    else:
        return False


def is_using_wasm() -> bool:
    """Return whether scripts run in WebAssembly. This never starts a build."""
    if is_disabled() or not get_verified_launcher.cache_info().currsize:
        return False
    return str(WASM_LAUNCHER) in get_verified_launcher()


def is_using_workspace_venv(workspace: Path) -> bool:
    return is_disabled() and (workspace / VENV_PYTHON).is_file()


@functools.cache
def verify_linux_launcher(launcher_path: Path) -> Launcher:
    # With -I, no file in the workspace can be imported before the process is confined.
    launcher = (sys.executable, "-I", "-S", str(launcher_path), sys.prefix)
    validate_self_test(run_self_test(launcher))
    return launcher


@functools.cache
def verify_wasm_launcher(launcher_path: Path, build_directory: Path) -> Launcher:
    if build_directory in BUILD_ERROR_BY_DIRECTORY:
        raise SandboxUnavailableError(BUILD_ERROR_BY_DIRECTORY[build_directory])

    launcher = (*wasm_build.ISOLATED_PYTHON, str(launcher_path), str(build_directory))
    result = run_self_test(launcher) if build_directory.exists() else None
    if result is None or not has_started(result):  # The build is missing or corrupt.
        try:
            result = build_and_test_wasm(launcher, build_directory)
        except SandboxUnavailableError as error:
            BUILD_ERROR_BY_DIRECTORY[build_directory] = str(error)
            raise
    validate_self_test(result)
    return launcher


def build_and_test_wasm(
    launcher: Launcher, build_directory: Path
) -> subprocess.CompletedProcess[str]:
    print_status(f"Building it in {build_directory}. This may take a minute, once.")
    try:
        wasm_build.build_runtime(build_directory, replace=build_directory.exists())
    except (OSError, subprocess.SubprocessError) as error:
        reason = get_last_line(str(error))
        raise SandboxUnavailableError(f"it could not be built. {reason}") from None

    result = run_self_test(launcher)
    if not has_started(result):
        reason = get_last_line(result.stdout)
        raise SandboxUnavailableError(f"it did not start. {reason}")
    return result


def run_self_test(launcher: Launcher) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        outside_file = Path(temporary_directory, "outside")
        outside_file.touch()
        directory = Path(temporary_directory, "inside")
        directory.mkdir()
        return subprocess.run(
            [*launcher, str(directory), "-c", SELF_TEST_SOURCE, str(outside_file)],
            cwd=directory,
            env=wasm_build.get_minimal_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=SELF_TEST_TIMEOUT_SECONDS,
        )


def has_started(result: subprocess.CompletedProcess[str]) -> bool:
    return result.returncode in (SELF_TEST_PASSED, SELF_TEST_FAILED)


def validate_self_test(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode != SELF_TEST_PASSED:
        raise OSError(
            f"the sandbox failed its self-test, so nothing was run. {result.stdout}"
        )


def get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def print_status(text: str) -> None:
    printable_text = text if text.isprintable() else repr(text)
    print(f"   sandbox | {printable_text}", file=sys.stderr, flush=True)
