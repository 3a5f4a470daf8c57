"""Run a shell command without the user's secrets, and show its output as it runs."""

import os
import re
import sys

import sandbox
from simple_agent import (
    DOTENV_VARIABLES,
    FLAG_ONLY_VARIABLES,
    MAX_RESULT_CHARS,
    note,
    sanitize_output,
    truncate_text,
)
from tools import (
    PYTHON_VARIABLES,
    ProcessResult,
    decode_output,
    get_workspace,
    run_subprocess,
)

SECRET_VARIABLE_PATTERN = re.compile(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|BASE_URL|CUSTOM_HEADERS)$", re.IGNORECASE
)


def run_shell_command(command: str, timeout_seconds: int) -> ProcessResult:
    """Run `command` in the workspace. Print its output, then its status, to stderr."""
    shown_output = bytearray()

    def show_new_lines(output: bytearray) -> None:
        data = output[len(shown_output) :]
        # A partial line waits, since it could end in half of a character or a key.
        if complete_lines := data[: data.rfind(b"\n") + 1]:
            shown_output.extend(complete_lines)
            _show_output(decode_output(complete_lines))

    arguments, env = _build_arguments(command), _build_environment()
    result = run_subprocess(
        arguments, timeout_seconds, show_new_lines, cwd=get_workspace(), env=env
    )
    _show_output(result.output.removeprefix(decode_output(shown_output)))
    note("shell", result.limit_error or f"Exit status {result.returncode}")
    return result


def _show_output(text: str) -> None:
    """Print `text`. A large burst is truncated, so that the terminal keeps up."""
    for line in truncate_text(sanitize_output(text), MAX_RESULT_CHARS).splitlines():
        print(line, file=sys.stderr)  # With note()'s label, an 80-column line wraps.


def _build_environment() -> dict[str, str]:
    excluded_names = {*DOTENV_VARIABLES, *FLAG_ONLY_VARIABLES}
    env = {
        name: value
        for name, value in os.environ.items()
        if name.upper() not in excluded_names
        and not SECRET_VARIABLE_PATTERN.search(name)
    }
    search_path = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return env | PYTHON_VARIABLES | {"PATH": os.pathsep.join(search_path)}


def _build_arguments(command: str) -> list[str]:
    if os.name != "nt":
        return ["/bin/sh", "-c", command]
    if "\n" in command.strip():
        raise ValueError("cmd runs only one line: join the commands with &&")
    system = os.path.join(os.environ["SYSTEMROOT"], "System32")
    select_utf8 = f'"{system}\\chcp.com" 65001 >nul'  # The child has its own console.
    line = f'"{system}\\cmd.exe" /d /s /c "{select_utf8} & {command.strip()}"'
    return [sys.executable, "-I", str(sandbox.WINDOWS_LAUNCHER), line]


def build_venv_prompt(is_absolute: bool = False) -> str:
    """Name the workspace's .venv. On PATH, its programs could shadow ones like `ls`."""
    python = get_workspace() / sandbox.VENV_PYTHON
    if not python.exists():
        return ""
    command = f'"{python}"' if is_absolute else sandbox.VENV_PYTHON
    return f"To run this project's code or tests, use shell, with {command}"
