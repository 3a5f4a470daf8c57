"""Isolate run_python's scripts. You need none of this to understand an agent.

    transaction.py      commits a script's changes if it succeeds, or else none of them
    workspace_copy.py   the copy of the workspace that a script runs in, without secrets
    file_scan.py        scans a directory tree, and diffs two scans
    commit.py           applies a diff to a directory, all or nothing
    databases.py        the special cases for SQLite files
    backend.py          selects one of the two sandboxes, and runs its self-test
    linux.py            the first: Landlock and seccomp
    wasm.py             the second: WebAssembly, on any system
    wasm_build.py       builds a Python for it, once
    wasm_guest.py       runs inside it
    windows.py          confines nothing, but kills a script's children when it exits

tools.py and the lessons use the names in __all__.
"""

import sys

from sandbox import backend
from sandbox.backend import VENV_PYTHON, WINDOWS_LAUNCHER, is_available, is_disabled
from sandbox.transaction import Transaction, begin_transaction

__all__ = [
    "VENV_PYTHON",
    "WINDOWS_LAUNCHER",
    "Transaction",
    "begin_transaction",
    "build_python_command",
    "is_available",
    "is_disabled",
]


def build_python_command(transaction: Transaction, is_sandboxed: bool) -> list[str]:
    """Return the command that starts Python. Append the script and its arguments."""
    if is_sandboxed:
        return [*backend.get_verified_launcher(), str(transaction.home_directory)]

    executable = sys.executable
    if backend.is_using_workspace_venv(transaction.workspace):
        executable = str(transaction.workspace / VENV_PYTHON)
    if sys.platform == "win32":
        return [sys.executable, "-I", str(WINDOWS_LAUNCHER), f'"{executable}"']
    return [executable]
