import pytest

from tests.conftest import ROOT, run_interpreter

LESSON_NAMES = [path.stem for path in ROOT.glob("lessons/[!_]*.py")]


@pytest.mark.parametrize(("flags", "expected_status"), [([], 2), (["--help"], 0)])
def test_help_lists_each_lesson_with_its_summary(flags, expected_status):
    result = run_interpreter("-m", "lessons", *flags, env={"COLUMNS": "300"})
    lines = (result.stdout if flags else result.stderr).splitlines()
    assert result.returncode == expected_status
    assert any("Simple Agent's lessons" in line for line in lines)
    assert {line.split()[0] for line in lines if line} >= set(LESSON_NAMES)
    assert any(
        line.split()[:4] == ["plan", "Plan", "and", "execute:"] for line in lines
    )


def test_help_imports_no_lesson():
    result = run_interpreter("-X", "importtime", "-m", "lessons", "--help")
    modules = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in modules and "simple_agent" not in modules


def test_unknown_name_is_a_usage_error():
    result = run_interpreter("-m", "lessons", "plna")
    assert result.returncode == 2 and "invalid choice: 'plna'" in result.stderr


def test_lesson_gets_the_remaining_arguments():
    typed = 'plan([{"tool": "list_files"}])\ndone\n'
    result = run_interpreter(
        "-m", "lessons", "plan", "go", "--model=human", typed=typed
    )
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "Every step ran" in result.stderr
