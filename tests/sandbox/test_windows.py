"""A job object (Windows) or a process group terminates a script's children."""

import os
import time
from pathlib import Path

from tests.conftest import allow_subprocesses
from tests.sandbox.conftest import run_with_timeout


def test_child_process_is_killed_at_the_timeout(monkeypatch, workspace):
    allow_subprocesses()
    (workspace / "child.py").write_text(
        "import time\n"
        "while True: print(1, file=open('heartbeat', 'a')); time.sleep(0.02)"
    )
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    source = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    result = run_with_timeout(workspace, source, timeout_seconds=3)
    assert result.startswith("Timed out")
    time.sleep(0.2)
    (heartbeat_file,) = Path().glob("simple-agent-*/workspace/heartbeat")
    heartbeats = heartbeat_file.read_text()
    time.sleep(0.3)
    assert heartbeat_file.read_text() == heartbeats
