"""The five top-level files are the whole agent, and imports follow the design."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, read_committed_file
from tests.fake_provider import build_call_reply

FIVE_FILES = [
    "simple_agent.py",
    "tools.py",
    "test_tools.py",
    "pyproject.toml",
    "README.md",
]
SOURCE_DIRECTORIES = ["bench", "lessons", "sandbox", "starters", "workshop"]
# An editable install puts the checkout on sys.path, so this launcher removes it.
ISOLATED_LAUNCHER = f"""import runpy, sys
sys.path[:] = [entry for entry in sys.path if entry != {str(ROOT)!r}]
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)"""


@pytest.fixture
def run_module(workspace):
    """Run a module in a directory that has only a copy of the five files."""
    workspace.rmdir()
    for name in FIVE_FILES:
        shutil.copy(ROOT / name, name)

    def run_module(*argv, typed=""):
        command = [sys.executable, "-c", ISOLATED_LAUNCHER, *argv]
        return subprocess.run(
            command, input=typed, capture_output=True, encoding="utf-8"
        )

    return run_module


def list_imports(source):
    """Return the dotted name of everything that `source` imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def test_example_tests_pass(run_module):
    process = run_module("pytest")
    assert process.returncode == 0, process.stdout


def test_example_tests_pass_with_a_new_first_tool_and_no_ping_program(run_module):
    header = "TOOLS: dict[str, Callable[..., Any]] = {\n"
    source = Path("tools.py").read_text("utf-8")
    assert header in source
    source = source.replace(header, header + '    "toss_coin": lambda: "heads",\n')
    Path("tools.py").write_text(source, "utf-8")
    os.environ["PATH"] = os.getcwd()
    process = run_module("pytest")
    assert process.returncode == 0, process.stdout


def test_learners_test_file_is_collected_and_the_workspace_is_not(run_module):
    Path("workspace").mkdir()
    for path in "test_my_agent.py", "workspace/test_exercise.py":
        Path(path).write_text("def test_example_failure(): assert False")
    process = run_module("pytest", "-k", "test_example_failure")
    assert process.returncode == 1
    assert "FAILED test_my_agent.py::test_example_failure" in process.stdout
    assert "test_exercise" not in process.stdout


def test_human_model_works(run_module):
    process = run_module("simple_agent", typed='draw hi\nascii("hi")\nThere you are.\n')
    assert process.stdout == "There you are.\n"
    assert "| |__ (_)" in process.stderr


def test_each_api_works_and_a_script_needs_approval(run_module, server, spec):
    os.mkdir("sandbox")  # The user's own directory must not be taken for the package.
    server.script.append(
        build_call_reply("write_file", path="a.py", content="print(6 * 7)")
    )
    for flags, expected in ([], "needs approval"), (["--yes"], "42"):
        server.script += [build_call_reply("run_python", path="a.py"), "done"]
        process = run_module("simple_agent", "go", "--model", spec, *flags)
        assert process.stdout == "done\n"
        assert expected in str(server.requests[-1].history[-1])


@pytest.mark.parametrize(
    ("name", "expected"), [("simple_agent.py", {"tools"}), ("tools.py", {"sandbox"})]
)
def test_core_imports_only_the_allowed_project_modules(name, expected):
    project_modules = {path.stem for path in ROOT.iterdir()}
    imports = list_imports(read_committed_file(name))
    assert {
        module.partition(".")[0] for module in imports
    } & project_modules == expected


def test_no_source_file_imports_unittest_mock():
    paths = [ROOT / "simple_agent.py", ROOT / "tools.py", ROOT / "test_tools.py"]
    for directory in SOURCE_DIRECTORIES:
        paths += (ROOT / directory).rglob("*.py")
    violations = [
        path.relative_to(ROOT).as_posix()
        for path in paths
        for module in list_imports(path.read_text("utf-8"))
        if module.startswith("unittest.mock")
    ]
    assert violations == []
