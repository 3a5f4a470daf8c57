"""No tool accesses a path that is protected or is outside the workspace."""

import os
import random
import sys
import unicodedata
from pathlib import Path

import pytest

import tools
from tests.conftest import call_tool, create_symlink, run_source

# fmt: off
SECRET_NAMES = [
    ".env", ".ENV", ".env.local", "prod.env", ".envrc", ".envs", ".dev.vars",
    ".git", ".git-credentials", ".simple-agent", ".simple-agent-data",
    ".ssh", ".aws", ".gnupg", ".kube", ".netrc", "_netrc", ".npmrc", ".pypirc",
    ".pgpass", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519_sk", "work_id_rsa",
    "server.pem", "server.key", "client.p12", "client.pfx", "terraform.tfstate",
    "credentials", "credentials.csv", "credentials.json", "aws_credentials.toml",
    "secrets.txt", "secrets.toml", "secret.yaml", "app-secrets.prod.yml",
    "db_secret.json", "db_secret.prod.yaml", "api_secret_key.json",
    "client_secret_123.apps.json", "service-account.json", "my_service_account.yaml",
    "token.json", "gmail_token.json",
]
BARE_REPOSITORY_NAMES = ["project2.git", "project2.git.bak"]
COPY_NAME_TEMPLATES = [
    "{}~", "{}.bak", "{}.1", "{}.txt", "{}_old", "{}-2025-01-31", "{}-staging.txt",
    "{} (1)", "{} copy", "{}.~2~", "{}.",
]
OTHER_COPY_NAMES = [
    "credentials (1).json", "server (1).pem", "db_secret (1).yaml", "#.env#",
    "..env.swp", "..npmrc.swp", ".server.key.swo", "Copy of secrets.yaml",
    "Copy of .netrc", "#.pgpass#", ".env.local.js", "prod.env2",
]
UNPROTECTED_NAMES = [
    "01.git-basics.md", "01.git-basics.txt", "01.git-basics", "jest.env.js",
    "jest.env.mjs", "vite.env.d.ts", "the_secret_garden.json", "the_secret_garden.txt",
    ".gitignore", ".github", ".gitattributes", "secrets.py", "credentials.go",
    "env.py", "a.keys.js", "api.key.ts", "talk.keynote", "02.environment.txt",
    "tokenizer.json", "secret_santa.csv", ".env.example", "secrets.yaml.dist",
]
# fmt: on


@pytest.fixture
def outside_directory(workspace):
    """A sibling of the workspace, to which some of the workspace's symlinks point."""
    directory = workspace.with_name("workspace2")
    directory.mkdir()
    (directory / "key").write_text("TOP SECRET")
    (workspace / "sub").mkdir()
    create_symlink(workspace / "out", directory)
    create_symlink(workspace / "link", directory / "key")
    create_symlink(workspace / "dangling", directory / "new")
    create_symlink(workspace / "loop", "loop")
    return directory


def test_paths_outside_the_workspace_are_rejected(outside_directory):
    paths = ["../workspace2/key", str(outside_directory / "key"), "out/key", "link"]
    for path in [*paths, "dangling", "loop/../out/key"]:
        for tool_name in "read_file", "list_files", "run_python":
            assert "outside the workspace" in call_tool(tool_name, path=path)
        result = call_tool("write_file", path=path, content="x")
        assert "outside the workspace" in result


def test_random_paths_never_escape_the_workspace(outside_directory, workspace):
    rng = random.Random(0)
    names = ["..", "..", ".", "", "sub", "out", "link", "dangling", "loop", "key"]
    names += ["new", "~", "\0", "é", "workspace", "workspace2"]
    names += [str(outside_directory), str(workspace)]
    for _ in range(1500):
        first_name = rng.choice(names) or "."
        path = "/".join([first_name, *rng.choices(names, k=rng.randrange(5))])
        assert "TOP SECRET" not in call_tool("read_file", path=path), path
        assert "key  10" not in call_tool("list_files", path=path), path
        call_tool("write_file", path=path, content="x")
    assert sorted(os.listdir()) == ["workspace", "workspace2"]
    assert os.listdir(outside_directory) == ["key"]
    assert (outside_directory / "key").read_text() == "TOP SECRET"


def test_listing_tolerates_broken_symlinks(outside_directory):
    names = [line.split()[0] for line in call_tool("list_files").splitlines()]
    assert names == ["dangling", "link", "loop", "out/", "sub/"]


@pytest.mark.parametrize("path", ["~/Desktop/list.txt", "~/list.txt", "~"])
def test_home_directory_is_outside_the_workspace(workspace, tmp_path, path):
    os.environ.update(HOME=str(tmp_path), USERPROFILE=str(tmp_path))
    assert "outside the workspace" in call_tool("write_file", path=path, content="x")
    assert os.listdir(workspace) == [] and os.listdir(tmp_path) == ["workspace"]


def test_tilde_may_name_the_workspace_or_begin_a_file_name(workspace, tmp_path):
    os.environ.update(HOME=str(tmp_path), USERPROFILE=str(tmp_path))
    tools.write_file("~/workspace/list.txt", "x")
    tools.write_file("./~draft.txt", "x")
    assert sorted(os.listdir(workspace)) == ["list.txt", "~draft.txt"]


def test_workspace_may_be_a_symlink(workspace):
    create_symlink("alias", workspace)
    os.environ["AGENT_WORKSPACE"] = "alias"
    tools.write_file("a", "hi")
    assert tools.read_file("a") == (workspace / "a").read_text() == "hi"


def test_workspace_may_have_a_protected_name():
    os.environ["AGENT_WORKSPACE"] = "site.git/credentials"
    tools.write_file("a", "hi")
    assert tools.list_files() == "a  2"


@pytest.mark.parametrize("name", ["a", "é"])
def test_path_depth_is_limited(workspace, name):
    deepest_path = "/".join([name] * tools.MAX_PATH_COMPONENTS)
    assert tools.inside(deepest_path) == workspace / deepest_path
    with pytest.raises(ValueError, match="more than 100 components"):
        tools.write_file(f"{deepest_path}/{name}", "x")
    assert os.listdir(workspace) == []


@pytest.mark.parametrize("requested_form", ["NFC", "NFD"])
@pytest.mark.parametrize("stored_form", ["NFC", "NFD"])
def test_name_resolves_in_either_unicode_normal_form(
    workspace, stored_form, requested_form
):
    directory = workspace / unicodedata.normalize(stored_form, "Café")
    directory.mkdir()
    (directory / "résumé.txt").write_text("mine")
    path = unicodedata.normalize(requested_form, "Café/résumé.txt")
    assert tools.read_file(path) == "mine"
    tools.write_file(path, "mine too")
    tools.write_file(path.replace(".txt", ".md"), "new")
    assert len(os.listdir(directory)) == 2 and len(list(workspace.glob("C*"))) == 1


@pytest.mark.parametrize(
    "name", SECRET_NAMES + OTHER_COPY_NAMES + BARE_REPOSITORY_NAMES
)
def test_secret_is_listed_as_protected_and_rejected(workspace, name):
    (workspace / name).write_text("hunter2")
    assert tools.list_files() == f"{name}  (protected)"
    assert "no tool may use it" in call_tool("read_file", path=name)
    assert "no tool may use it" in call_tool("write_file", path=name, content="x")
    assert (workspace / name).read_text() == "hunter2"


@pytest.mark.parametrize("template", COPY_NAME_TEMPLATES)
def test_copy_of_a_secret_is_protected(template):
    names = [template.format(name) for name in SECRET_NAMES]
    assert [name for name in names if not tools.is_secret_name(name)] == []


@pytest.mark.parametrize("name", UNPROTECTED_NAMES)
def test_name_that_resembles_a_secret_is_not_protected(name):
    tools.write_file(name, "x")
    assert tools.list_files() == f"{name}  1"
    assert tools.read_file(name) == "x"


@pytest.mark.parametrize(
    "path",
    [".env", "app/.env.local", "a/b/prod.env", "a/.npmrc.1", "credentials (1).json"]
    + [".git/config", ".git/hooks/hook.py", ".ssh.bak/config"],
)
def test_secret_is_protected_at_any_depth(workspace, auto_approve, path):
    from lessons.coding import delete, move, search

    (workspace / path).parent.mkdir(parents=True, exist_ok=True)
    (workspace / path).write_text("hunter2")
    assert "no tool may use it" in call_tool("read_file", path=path)
    assert "no tool may use it" in call_tool("write_file", path=path, content="x")
    assert search("hunter2").startswith("No match")
    with pytest.raises(PermissionError):
        move(Path(path).parts[0], "b")
    with pytest.raises(PermissionError):
        delete(path)
    assert (workspace / path).read_text() == "hunter2"


def test_target_of_the_dotenv_symlink_is_protected(workspace, auto_approve):
    (workspace / "settings.txt").write_text("hunter2")
    create_symlink(workspace / ".env", "settings.txt")
    assert "no tool may use it" in call_tool("read_file", path="settings.txt")
    assert "FileNotFoundError" in run_source("print(open('settings.txt').read())")


@pytest.mark.parametrize(
    ("symlink_name", "target_name"),
    [("notes", ".env"), ("credentials.json", "settings.txt")],
)
def test_symlink_is_protected_if_either_name_is(workspace, symlink_name, target_name):
    (workspace / target_name).write_text("hunter2")
    create_symlink(workspace / symlink_name, target_name)
    assert "no tool may use it" in call_tool("read_file", path=symlink_name)


def test_context_can_protect_any_path(workspace):
    tools.write_file("private/a.txt", "hunter2")
    tools.CONTEXT.get().protected_paths.add(workspace / "private")
    assert tools.list_files() == "private  (protected)"
    assert "no tool may use it" in call_tool("read_file", path="private/a.txt")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_proc_is_protected_in_any_workspace():
    os.environ["AGENT_WORKSPACE"] = "/"
    assert "no tool may use it" in call_tool("read_file", path="proc/self/environ")
