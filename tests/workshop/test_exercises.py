"""exercises.ipynb matches the exercises' files, and runs in a real Jupyter kernel."""

import ast
import json
import os
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, read_committed_file
from tests.fake_provider import build_call_reply
from tests.workshop import helpers
from workshop.check import EXERCISES

START_COMMAND = "uv run --extra notebook jupyter notebook workshop/exercises.ipynb"
DICE_INPUTS = ["Roll a die", "roll(1)", "You rolled 1.", "/quit"]


@pytest.fixture
def cells():
    return json.loads(read_committed_file("workshop/exercises.ipynb"))["cells"]


@pytest.fixture
def source_by_id(cells):
    return {cell["id"]: "".join(cell["source"]) for cell in cells}


@pytest.fixture
def run_cell(workspace):
    """Execute code in a kernel that starts in workshop/. Return what it displays."""
    kernel_managers = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    helpers.copy_workspace(workspace)
    Path("workshop").mkdir()
    Path("workshop/exercises.ipynb").touch()
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    manager, client = kernel_managers.start_new_kernel(cwd="workshop", env=env)
    del sys.modules["ipykernel"]  # The agent takes it to mean that this is a notebook.

    def run_cell(source, inputs):
        outputs = []

        def record_output(message):
            outputs.append(message["content"].get("text", ""))

        def send_input(message):
            is_approval = message["content"]["prompt"] == ""  # There is no sandbox.
            client.input("y" if is_approval else inputs.pop(0))

        reply = client.execute_interactive(
            source,
            allow_stdin=True,
            stdin_hook=send_input,
            output_hook=record_output,
            timeout=120,
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(outputs)

    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run_all(cells, source_by_id, run_cell):
    """Execute every code cell in order. Return the outputs by cell id."""

    def run_all(inputs):
        cell_ids = [cell["id"] for cell in cells if cell["cell_type"] == "code"]
        return {
            cell_id: run_cell(source_by_id[cell_id], inputs) for cell_id in cell_ids
        }

    return run_all


def paste_solutions(source_by_id):
    for number, (name, *_) in EXERCISES.items():
        solution = helpers.list_solutions(number)[0]
        source_by_id[name] = helpers.paste_solution(
            source_by_id[name], number, solution
        )


@pytest.mark.parametrize("number", EXERCISES)
def test_cells_match_the_exercise_file(number, source_by_id):
    name, function_name, _ = EXERCISES[number]
    source = helpers.read_exercise(number)
    docstring = ast.get_docstring(ast.parse(source))
    code = source.partition('"""\n')[2].partition("if __name__")[0]
    assert source_by_id[f"{name}-text"] == f"## {docstring}"
    assert source_by_id[name] == code.replace("import sys\n", "").strip()
    assert source_by_id[f"{name}-check"] == f"check_exercise({number}, {function_name})"


def test_instructions_match_the_handout(source_by_id):
    assert START_COMMAND in source_by_id["introduction"]
    assert START_COMMAND in helpers.HANDOUT
    typed_lines = helpers.list_typed_lines("2. Write a tool")
    assert "\n    ".join(typed_lines) in source_by_id["edit-run-text"]


def test_notebook_is_valid_and_has_no_outputs(cells):
    nbformat = pytest.importorskip("nbformat")
    nbformat.validate(json.loads(read_committed_file("workshop/exercises.ipynb")))
    assert not any(cell.get("outputs") for cell in cells)


def test_blank_exercises_give_hints(run_all, run_cell):
    output_by_id = run_all(["I cannot fix it.", *DICE_INPUTS])
    for name, function_name, _ in EXERCISES.values():
        assert f"Write your code in {function_name}()" in output_by_id[f"{name}-check"]
    assert "NotImplementedError" in output_by_id["loop-run"]
    assert "You rolled 1." in output_by_id["agent-run"]

    source = "def shorten_history(messages, max_recent):\n    return mesages"
    output = run_cell(f"{source}\ncheck_exercise(3, shorten_history)", [])
    assert "Line 2: return mesages\nNameError" in output


def test_solved_exercises_pass_and_fix_the_calculator(run_all, source_by_id):
    paste_solutions(source_by_id)
    edit_inputs = helpers.list_typed_lines("2. Write a tool")
    output_by_id = run_all(['ascii("hi")', "Drawn.", *edit_inputs, *DICE_INPUTS])
    for number, (name, *_) in EXERCISES.items():
        assert f"Exercise {number} passes." in output_by_id[f"{name}-check"]
    assert "| |__ (_)" in output_by_id["loop-run"]
    assert "20.0 != 17" in output_by_id["edit-run"]
    assert "Exit status 0" in output_by_id["edit-run"]
    assert "tool | 1" in output_by_id["agent-run"]


def test_model_variable_selects_a_provider(server, run_all, source_by_id):
    paste_solutions(source_by_id)
    source_by_id["setup"] = source_by_id["setup"].replace('"human"', '"chat:test"')
    server.script += [
        "Drawn.",
        "Fixed.",
        build_call_reply("roll", sides=1),
        "You rolled 1.",
    ]
    output_by_id = run_all(["Roll a die", "/quit"])
    assert "Drawn." in output_by_id["loop-run"]
    assert "You rolled 1." in output_by_id["agent-run"]
