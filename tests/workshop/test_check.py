import shutil
from pathlib import Path

import pytest

import tools
from tests.conftest import ROOT, run_interpreter
from tests.workshop.helpers import (
    ANSWERS,
    BLANK,
    list_solutions,
    load_answer,
    load_function,
    paste_solution,
    read_exercise,
)
from workshop.check import EXERCISES, check_exercise, load_solution


@pytest.mark.parametrize("number", EXERCISES)
def test_blank_fails_and_correct_answers_pass(number, capsys):
    assert not check_exercise(number, load_answer(number, BLANK))
    assert "Hint: Write your code in" in capsys.readouterr().out
    assert check_exercise(number, load_solution(number))
    assert check_exercise(number, load_answer(number, ANSWERS[number]))


@pytest.mark.parametrize("number", EXERCISES)
def test_pasted_solution_and_stretch_pass(number):
    solution, stretch = list_solutions(number)
    if f"def {EXERCISES[number][1]}(" not in stretch:
        stretch += solution
    for code in solution, stretch:
        source = paste_solution(read_exercise(number), number, code)
        assert check_exercise(number, load_function(number, source))


def test_check_leaves_the_workspace_and_the_tool_context_unchanged(workspace, capsys):
    assert check_exercise(2, load_solution(2))
    assert list(workspace.iterdir()) == [] and capsys.readouterr().err == ""
    assert not tools.CONTEXT.get().private_sources


def test_solution_flag():
    process = run_interpreter("-m", "workshop.check", "3", "--solution")
    assert process.returncode == 0 and process.stdout.endswith("passes.\n")


@pytest.mark.parametrize(
    ("answer", "expected_output"),
    [
        (BLANK, "Hint: Write your code in workshop/shorten.py"),
        ("return mesages", ": return mesages\nNameError"),
        ("return (", "FAIL  loading the file"),
    ],
)
def test_command_checks_the_learners_file(answer, expected_output):
    shutil.copytree(ROOT / "workshop", "workshop")
    Path("workshop/shorten.py").write_text(read_exercise(3).replace(BLANK, answer))
    process = run_interpreter("-m", "workshop.check", "3")
    assert process.returncode == 1 and expected_output in process.stdout
