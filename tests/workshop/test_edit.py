from pathlib import Path

from tests.conftest import run_interpreter
from tests.workshop import helpers


def test_handouts_calls_fix_the_calculator(workspace):
    helpers.copy_workspace(workspace)
    solution = helpers.list_solutions(2)[0]
    source = helpers.paste_solution(helpers.read_exercise(2), 2, solution)
    Path("my_edit.py").write_text(source)
    typed = "\n".join(helpers.list_typed_lines("2. Write a tool"))
    process = run_interpreter(
        "my_edit.py", "--model=human", "--yes", "Fix", typed=typed
    )
    assert process.stdout == "Fixed.\n"
    assert "20.0 != 17" in process.stderr and "Exit status 0" in process.stderr
