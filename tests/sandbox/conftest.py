import os

import pytest

import sandbox
import tools
from sandbox import backend

# An agent on a system without Landlock. Its first argument is the cache directory.
WASM_AGENT_SOURCE = """import pathlib, sys, sandbox, simple_agent
sandbox.backend.has_landlock = lambda: False
sandbox.wasm_build.CACHE_DIRECTORY = pathlib.Path(sys.argv.pop(1))
sys.exit(simple_agent.main())"""


def create_files(directory, content_by_name):
    for name, content in content_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def read_tree(root):
    """Map each name to its bytes, or None for a directory. Omit the agent's files."""
    tree = {}
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        if not name.startswith((".simple-agent", "script.py")):
            tree[name] = path.read_bytes() if path.is_file() else None
    return tree


def run_with_timeout(workspace, source, timeout_seconds):
    (workspace / "script.py").write_text(source)
    return str(tools.run_script("script.py", timeout_seconds=timeout_seconds))


def clear_launcher_caches():
    backend.get_verified_launcher.cache_clear()
    backend.verify_linux_launcher.cache_clear()
    backend.verify_wasm_launcher.cache_clear()


@pytest.fixture(params=["landlock", "wasm", "no-sandbox"])
def execution_mode(request, workspace):
    """Parametrize the test over both sandbox backends and --no-sandbox."""
    if request.param == "no-sandbox":
        os.environ.update(AGENT_NO_SANDBOX="yes", AGENT_YES="yes")
    else:
        request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def before_commit(monkeypatch):
    """Register a function to call after a script has run, and before its commit."""
    original_finish = sandbox.Transaction.finish

    def register_callback(callback):
        def call_and_finish(*arguments):
            callback()
            return original_finish(*arguments)

        monkeypatch.setattr(sandbox.Transaction, "finish", call_and_finish)

    return register_callback


@pytest.fixture
def patch_launcher(monkeypatch, tmp_path):
    """Point the backend at a copy of a launcher, with `old_text` replaced."""

    def patch_launcher(constant_name, old_text, new_text):
        source = getattr(backend, constant_name).read_text()
        assert old_text in source
        launcher_path = tmp_path / "patched_launcher.py"
        launcher_path.write_text(source.replace(old_text, new_text))
        monkeypatch.setattr(backend, constant_name, launcher_path)
        backend.get_verified_launcher.cache_clear()

    yield patch_launcher
    backend.get_verified_launcher.cache_clear()
