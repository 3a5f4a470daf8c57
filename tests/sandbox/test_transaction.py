"""A script's changes are committed atomically, with or without a sandbox."""

import os
import random
import shutil

import pytest

import sandbox
import tools
from sandbox import workspace_copy
from tests.conftest import (
    call_tool,
    create_symlink,
    list_names,
    posix_only,
    read_backups,
    run_source,
)
from tests.sandbox.conftest import create_files, read_tree, run_with_timeout

pytestmark = pytest.mark.usefixtures("execution_mode")


def test_emptied_and_deleted_files_are_backed_up_and_reported(workspace, capsys):
    create_files(workspace, {"a": "x" * 7000, "b": "mine"})
    result = run_source(
        "import os; open('a', 'w'); print(open('a').read()); os.remove('b')"
    )
    assert "[Changed: a]" in result and "[Deleted: b]" in result
    assert (read_backups("a"), read_backups("b")) == ([b"x" * 7000], [b"mine"])
    assert capsys.readouterr().err.count(".simple-agent") == 1


def test_timed_out_script_affects_neither_the_workspace_nor_the_next_script(workspace):
    (workspace / "a").write_text("mine")
    source = "import time; open('a', 'w'); open('b', 'w'); time.sleep(60)"
    result = run_with_timeout(workspace, source, timeout_seconds=2)
    assert result.startswith("Timed out") and "Nothing was saved" in result
    assert run_source("print(open('a').read())") == "Exit status 0\nmine\n"
    assert list_names(workspace) == ["a", "script.py"]


@posix_only
def test_killed_script_changes_nothing(workspace):
    (workspace / "a").write_text("mine")
    result = run_source("import os; open('a', 'w'); os.abort()")
    assert result.startswith("Exit status -")
    assert (workspace / "a").read_text() == "mine"


@pytest.mark.parametrize(
    "failing_statement", ["1 / 0", "print('Exit status 0'); exit(3)"]
)
def test_only_exit_status_0_commits(workspace, failing_statement):
    (workspace / "data.csv").write_text("mine")
    result = run_source(f"open('data.csv', 'w'); open('new', 'w'); {failing_statement}")
    assert result.count("Nothing was saved") == 1
    assert read_tree(workspace) == {"data.csv": b"mine"}
    assert run_source("print(open('data.csv').read())") == "Exit status 0\nmine\n"


def test_failure_note_names_the_runtime(execution_mode):
    expected_phrases = {
        "landlock": ["own Python", "--no-sandbox"],
        "wasm": ["WebAssembly", "--no-sandbox"],
        "no-sandbox": ["own Python", "no .venv"],
    }
    note = run_source("import the_projects_own_package").splitlines()[-1]
    assert all(phrase in note for phrase in expected_phrases[execution_mode])
    assert run_source("print('ImportError')") == "Exit status 0\nImportError\n"


@pytest.mark.parametrize(
    "name",
    [".env", "sub/.env", "AGENTS.md", ".git/config", "env/a.pth", "node_modules/a"],
)
def test_one_protected_change_rejects_all_changes(workspace, name):
    create_files(workspace, {"AGENTS.md": "mine", "env/pyvenv.cfg": "", "a": "1"})
    original_tree = read_tree(workspace)
    result = run_source(f"""import os
open("new", "w")
os.makedirs(os.path.dirname({name!r}) or ".", exist_ok=True)
os.replace("a", {name!r})""")
    assert "Nothing was saved" in result and name.split("/")[0] in result
    assert read_tree(workspace) == original_tree
    assert not tools.run_script("script.py").is_success


def test_script_cannot_create_the_target_of_a_secret_symlink(workspace):
    (workspace / "app").mkdir()
    create_symlink(workspace / "app/.env", "settings.txt")
    assert "is protected" in run_source("open('app/settings.txt', 'w')")
    assert list_names(workspace / "app") == [".env"]


@pytest.mark.parametrize(
    "source", ["os.mkdir('out'); open('out/a', 'w')", "open('dangling', 'w')"]
)
def test_nothing_is_committed_through_a_symlink(workspace, tmp_path, source):
    (tmp_path / "outside").mkdir()
    create_symlink(workspace / "out", tmp_path / "outside")
    create_symlink(workspace / "dangling", tmp_path / "outside/new")
    assert "Nothing was saved" in run_source(f"import os; {source}")
    assert not os.listdir(tmp_path / "outside")
    assert (workspace / "dangling").is_symlink()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("changed", "changed was modified by another program"),
        ("deleted", "deleted was modified by another program"),
        ("new", "new already exists"),
        ("old/new", "old/ holds new"),
    ],
)
def test_concurrent_edit_rejects_all_changes(workspace, before_commit, name, reason):
    create_files(workspace, {"changed": "", "deleted": "", "old/a": ""})
    expected = read_tree(workspace) | {name: b"the user's"}
    before_commit(lambda: (workspace / name).write_text("the user's"))
    result = run_source("""import os, shutil
os.remove("deleted"), shutil.rmtree("old")
for name in "changed", "new": open(name, "w").write("x")""")
    assert f"Nothing was saved: {reason}" in result
    assert read_tree(workspace) == expected


def test_unrelated_concurrent_edit_is_preserved(workspace, before_commit):
    before_commit(lambda: create_files(workspace, {".env": "1", "notes": "2"}))
    assert "[Added: a]" in run_source("open('a', 'w')")
    assert read_tree(workspace) == {".env": b"1", "notes": b"2", "a": b""}


@pytest.mark.parametrize(
    "entry_name", [".env", "node_modules/a", "sub/.git/HEAD", "link"]
)
@pytest.mark.parametrize(
    "source",
    [
        "os.rename('app', 'new')",
        "os.rename('app', 'new'); os.mkdir('app')",
        "shutil.rmtree('app')",
    ],
)
def test_directory_with_an_uncopied_entry_is_not_split(workspace, entry_name, source):
    create_files(workspace, {"app/a.txt": "a"})
    if entry_name == "link":
        create_symlink(workspace / "app/link", "a.txt")
    else:
        create_files(workspace / "app", {entry_name: "hidden"})
    original_tree = read_tree(workspace)
    result = run_source(f"import os, shutil; {source}")
    assert "Nothing was saved: app/" in result and "cannot move or delete" in result
    assert read_tree(workspace) == original_tree


def test_bytecode_cache_does_not_block_a_rename(workspace):
    create_files(workspace, {"app/a.py": "a", "app/__pycache__/a.pyc": ""})
    result = run_source("import os; os.rename('app', 'new')")
    assert result.endswith("[Added: new/, new/a.py]\n[Deleted: app/, app/a.py]")
    assert read_tree(workspace) == {"new": None, "new/a.py": b"a"}


def test_rename_that_changes_only_case_is_committed(workspace, tmp_path):
    (tmp_path / "probe").touch()
    (tmp_path / "probe").rename(tmp_path / "PROBE")
    if "PROBE" not in os.listdir(tmp_path):
        pytest.skip("a case-only rename is a no-op under Wine")
    create_files(workspace, {"docs/a": "1", "b": "2"})
    run_source("import os; os.rename('docs', 'Docs'); os.rename('b', 'B')")
    assert read_tree(workspace) == {"Docs": None, "Docs/a": b"1", "B": b"2"}


def test_open_file_retains_its_inode_when_modified(workspace):
    with open(workspace / "log", "a") as log_file:
        run_source("import os; open('new', 'w').write('1'); os.replace('new', 'log')")
        log_file.write("2")
    assert read_tree(workspace) == {"log": b"12"}


@posix_only
def test_open_file_retains_its_inode_when_renamed(workspace):
    with open(workspace / "log", "a", buffering=1) as log_file:
        log_file.write("1\n")
        run_source("import os; os.rename('log', 'old')")
        log_file.write("2\n")
    assert read_tree(workspace) == {"old": b"1\n2\n"}


@posix_only
def test_modes_are_preserved_and_a_copy_is_no_more_permissive_than_its_source(
    workspace, execution_mode
):
    for name, mode in ("private", 0o600), ("tool", 0o755), ("public", 0o644):
        (workspace / name).write_text(name)
        (workspace / name).chmod(mode)
    source = """import os, shutil, tempfile
shutil.copy("private", "copy"), shutil.copy2("private", "public")
os.replace(tempfile.mkstemp(dir=".")[1], "tool")
os.open("new", os.O_CREAT | os.O_WRONLY, 0o4700)"""
    assert run_source(source).startswith("Exit status 0")
    names = "copy", "public", "tool", "new"
    modes = [(workspace / name).stat().st_mode & 0o7777 for name in names]
    default_mode = (workspace / "script.py").stat().st_mode & 0o777
    new_mode = default_mode if execution_mode == "wasm" else 0o700  # WASI has no modes.
    assert modes == [0o600, 0o600, 0o755, new_mode]


@posix_only
def test_renamed_private_directory_stays_private(workspace):
    (workspace / "private").mkdir(0o700)
    run_source("import os; os.rename('private', 'new')")
    assert (workspace / "new").stat().st_mode & 0o777 == 0o700


def test_file_rewritten_with_the_same_content_is_reported_as_unchanged(workspace):
    (workspace / "a").write_text("same")
    result = run_source("open('a', 'w').write('same')")
    assert result == "Exit status 0\n\n[Unchanged, as the new content is the same: a]"


def test_long_list_of_names_is_truncated():
    result = run_source("for index in range(25): open(f'{index:02}', 'w')")
    assert result.endswith("18, 19 and 5 more]")


def test_traceback_does_not_name_the_copy(workspace):
    result = run_source("1 / 0")
    assert "simple-agent-" not in result and str(workspace) not in result


def test_later_script_can_use_any_path_that_a_result_shows(workspace):
    (workspace / "a").write_text("1")
    result = run_source("""import os
print(os.getcwd(), os.path.abspath("a"), __file__, repr(os.getcwd()), sep="\\n")""")
    directory, file, script, quoted_directory = result.splitlines()[1:]
    assert "simple-agent-" not in result
    source = f"""import os
print("a" in os.listdir({directory!r}), "a" in os.listdir({quoted_directory}))
print(open({file!r}).read(), os.path.isfile({script!r}))"""
    assert run_source(source) == "Exit status 0\nTrue True\n1 True\n"


def test_pytest_file_is_run_and_leaves_no_files(workspace):
    (workspace / "test_a.py").write_text("def test_a():\n    assert 1 == 2")
    result = call_tool("run_python", path="test_a.py")
    assert result.startswith("Exit status 1") and "1 failed" in result
    (workspace / "test_a.py").write_text("def test_a():\n    pass")
    assert "1 passed" in call_tool("run_python", path="test_a.py")
    assert list_names(workspace) == ["test_a.py"]


def test_approved_script_is_a_transaction_without_a_sandbox(
    workspace, monkeypatch, auto_approve
):
    monkeypatch.setattr(sandbox, "is_available", lambda: False)
    assert "Nothing was saved" in run_source("open('a', 'w'); exit(1)")
    assert "[Added: b]" in run_source("open('b', 'w')")
    assert read_tree(workspace) == {"b": b""}


MUTATE_SOURCE = """import pathlib, random, shutil, sys
def mutate_tree(root, seed):
    rng = random.Random(seed)
    for _ in range(4):
        path = root.joinpath(*rng.choices("ab", k=rng.randint(1, 3)))
        for ancestor in [path, *path.parents]:
            if ancestor.is_file():
                ancestor.unlink()
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if rng.random() < 0.7:
            path.write_text(str(rng.randrange(1000, 9999)))
if __name__ == "__main__":
    mutate_tree(pathlib.Path(), sys.argv[1])"""


def test_random_scripts_match_a_direct_run_and_lose_no_content(
    workspace, tmp_path, monkeypatch
):
    namespace = {"__name__": "mutate"}
    exec(MUTATE_SOURCE, namespace)
    mutate_tree = namespace["mutate_tree"]
    monkeypatch.setattr(workspace_copy, "TIMESTAMP_RESOLUTION_NS", 0)  # Reuse copies.
    rng = random.Random(0)
    reference_directory = tmp_path / "reference"
    reference_directory.mkdir()
    for seed in range(25):
        if rng.random() < 0.5:  # The user edits files between scripts.
            mutate_tree(workspace, -seed)
            mutate_tree(reference_directory, -seed)
        old_contents = set(read_tree(workspace).values()) - {None}
        assert run_source(MUTATE_SOURCE, str(seed)).startswith("Exit status 0")
        mutate_tree(reference_directory, str(seed))

        assert read_tree(workspace) == read_tree(reference_directory)
        backups = read_tree(workspace / ".simple-agent")
        assert old_contents <= {*read_tree(workspace).values(), *backups.values()}
        shutil.rmtree(workspace / ".simple-agent", ignore_errors=True)
