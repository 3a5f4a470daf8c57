import os

import pytest

import tools
from lessons.helpers.workspace_paths import (
    create_private_directory,
    resolve_outside_workspace,
    use_workspace,
)
from tests.conftest import create_symlink


def test_configuration_path_must_be_outside_the_workspace(workspace, tmp_path):
    assert resolve_outside_workspace("a") == tmp_path / "a"
    with pytest.raises(ValueError, match="is in the workspace"):
        resolve_outside_workspace(workspace / "a")


def test_private_directory_is_git_ignored_and_never_a_symlink(workspace):
    create_private_directory(workspace / "data")
    assert (workspace / "data/.gitignore").read_text() == "*"
    create_symlink(workspace / "link", workspace / "data")
    with pytest.raises(PermissionError):
        create_private_directory(workspace / "link")


def test_workspace_is_restored(tmp_path):
    with use_workspace(tmp_path / "outer"):
        with use_workspace(tmp_path / "inner"):
            assert tools.get_workspace() == tmp_path / "inner"
        assert tools.get_workspace() == tmp_path / "outer"
    assert "AGENT_WORKSPACE" not in os.environ
