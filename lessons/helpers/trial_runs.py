"""Choose the scripts that can verify a step's changes, and run them without effects."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import sandbox
import tools
from lessons.helpers.messages import Tools
from tools import PYTEST_FILE_GLOBS, ProcessResult, get_workspace

MAX_TRIAL_RUNS = 3  # for one step


def record_script_runs(tool_by_name: Tools, executed_sources: set[bytes]) -> Tools:
    """Wrap run_python, so that it adds each script's source to `executed_sources`."""
    if "run_python" not in tool_by_name:
        return tool_by_name

    @functools.wraps(tool_by_name["run_python"])
    def run_and_record(path: str, **arguments: Any) -> Any:
        if (script := tools.inside(path)).is_file():
            executed_sources.add(script.read_bytes())
        return tool_by_name["run_python"](path=path, **arguments)

    return tool_by_name | {"run_python": run_and_record}


def find_scripts_to_verify(
    written_names: Sequence[str], executed_sources: Collection[bytes]
) -> list[str]:
    """For each Python file, choose its test file, or else itself if it has not run."""
    workspace = get_workspace()
    scripts = set()
    for path in map(PurePosixPath, written_names):
        if path.suffix != ".py":
            continue
        test_names = [glob.replace("*", path.stem) for glob in PYTEST_FILE_GLOBS]
        tests = [path.with_name(name) for name in test_names]
        if existing_tests := [test for test in tests if (workspace / test).is_file()]:
            scripts.update(existing_tests)
        elif (workspace / path).read_bytes() not in executed_sources:
            scripts.add(path)
    return sorted(map(str, scripts))[:MAX_TRIAL_RUNS]


def run_without_saving(path: str) -> ProcessResult | None:
    """Run a script, and discard its changes. With no sandbox, nothing is run."""
    if not sandbox.is_available():
        return None
    arguments = tools.build_python_arguments(tools.inside(path), [])
    workspace = tools.get_workspace()
    with sandbox.begin_transaction(workspace, tools.is_protected_path) as transaction:
        python = sandbox.build_python_command(transaction, is_sandboxed=True)
        result = tools.run_subprocess([*python, *arguments], cwd=transaction.directory)
        return replace(result, output=transaction.rewrite_paths(result.output))
