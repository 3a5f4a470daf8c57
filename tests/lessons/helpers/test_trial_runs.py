from lessons.helpers.trial_runs import (
    MAX_TRIAL_RUNS,
    find_scripts_to_verify,
    run_without_saving,
)
from tests.conftest import list_names


def test_test_file_is_preferred_and_an_executed_script_is_skipped(workspace):
    for name in "a.py", "a_test.py", "b.py", "c.py", "d.txt":
        (workspace / name).write_text(f"# {name}")
    scripts = find_scripts_to_verify(["a.py", "b.py", "c.py", "d.txt"], {b"# b.py"})
    assert scripts == ["a_test.py", "c.py"]


def test_number_of_trial_runs_is_limited(workspace):
    names = [f"script{index}.py" for index in range(10)]
    for name in names:
        (workspace / name).touch()
    assert len(find_scripts_to_verify(names, set())) == MAX_TRIAL_RUNS


def test_trial_run_changes_no_file(sandboxed, workspace):
    (workspace / "a.py").write_text("import os; os.remove('a.py'); print('ran')")
    assert run_without_saving("a.py").output == "ran\n"
    assert list_names(workspace) == ["a.py"]
