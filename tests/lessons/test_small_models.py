import os

import pytest

from lessons import small_models
from simple_agent import connect
from tests.conftest import list_names
from tools import TOOLS


def wrap_code(code):
    return f"<execute>\n{code}\n</execute>"


def get_last_text(request):
    return request.history[-1]["content"]


@pytest.fixture
def run_lesson(run_agent):
    def run_lesson(*argv, **options):
        argv = ("--model=chat:m", *argv)
        return run_agent(*argv, main=small_models.run_lesson, **options)

    return run_lesson


def test_lesson_works_with_each_api(server, spec, run_lesson):
    server.script += [wrap_code("6 * 7"), "42"]
    assert run_lesson("go", "--model", spec).out == "42\n"


def test_local_model_gets_default_temperature_and_max_tokens(server, run_lesson):
    server.script += ["a", "b"]
    run_lesson("go")
    run_lesson("go", "--temperature=0")
    assert [request.body["temperature"] for request in server.requests] == [0.4, 0]
    assert server.requests[0].body["max_tokens"] == 4096


def test_each_request_extends_the_previous_one(server, run_lesson, workspace):
    (workspace / "a.txt").write_text("one")
    server.script += [wrap_code('write_file("a.txt", "two")'), "Done", "Done"]
    run_lesson(typed="Change a.txt\nCheck a.txt\n")
    first, second, third = (request.history for request in server.requests)
    assert second[: len(first)] == first and third[: len(second)] == second
    assert "\none\n" in first[-1]["content"] and "\ntwo\n" in third[-1]["content"]


@pytest.mark.parametrize("technique", small_models.TECHNIQUES)
def test_each_technique_can_be_turned_off(server, run_lesson, workspace, technique):
    (workspace / "a.txt").write_text("contents")
    server.script += [wrap_code('open("b.py", "w").write("print(6 * 7)")')] * 2
    server.script += [wrap_code("raise KeyError"), "Done"]
    assert run_lesson("Open a.txt", "--without", technique).out == "Done\n"
    text = server.requests[2].text
    assert ("espresso" in text) == (technique != "example")
    assert ("contents" in text) == (technique != "files")
    assert (small_models.REPEAT_FEEDBACK in text) == (technique != "repeats")
    last_text = get_last_text(server.requests[3])
    assert (small_models.RETRY_FEEDBACK in last_text) == (technique != "retry")
    assert ("Exit status 0\\n42" in text) == (technique != "verify")


@pytest.mark.parametrize(
    "task", ["What is the total for February in sales.csv?", "Save it to total.txt"]
)
def test_task_wording_never_overrides_a_reply(server, run_lesson, workspace, task):
    (workspace / "sales.csv").write_text("month,total\nJanuary,17\nFebruary,25\n")
    server.script.append("43")
    assert run_lesson(task).out == "43\n"
    assert len(server.requests) == 1 and list_names(workspace) == ["sales.csv"]


def test_repeated_call_is_not_run_and_its_tokens_count(server, run_lesson, workspace):
    server.script += [wrap_code('open("a.txt", "a").write("x")')] * 2 + ["Done"]
    result = run_lesson("go", "--verbose")
    assert (workspace / "a.txt").read_text() == "x"
    assert "'input_tokens': 20" in result.err


def test_model_may_insist_once_to_confirm_a_write(server, run_lesson, workspace):
    (workspace / "a.txt").write_text("a long first line\nend\n")
    server.script += [wrap_code('write_file("a.txt", "end")')] * 3 + ["Done"]
    assert run_lesson("Remove the first line of a.txt").out == "Done\n"
    assert (workspace / "a.txt").read_text() == "end"


def test_model_may_give_up_after_repeated_errors(server, run_lesson):
    server.script += [wrap_code(f"{number} / 0") for number in range(3)] + ["I cannot"]
    assert run_lesson("go").out == "I cannot\n"
    texts = map(get_last_text, server.requests)
    is_prompted = [small_models.RETRY_FEEDBACK in text for text in texts]
    assert is_prompted == [False, True, True, False]


def test_endless_repetition_stops_the_turn(server, run_lesson):
    server.script += [wrap_code("1")] * 5
    result = run_lesson("go")
    assert result.status == 1 and "repeating itself" in result.err


def test_check_may_be_repeated_after_each_edit(server, run_lesson):
    for number in range(3):
        server.script += [wrap_code(f"x = {number}"), wrap_code("list_files()")]
    server.script.append("Done")
    assert run_lesson("go").out == "Done\n" and len(server.requests) == 7


def test_call_may_be_repeated_in_a_later_turn(server, run_lesson):
    server.script += [wrap_code("1"), "a", wrap_code("1"), "b"]
    assert run_lesson(typed="one\ntwo\n").out == "a\nb\n"
    assert len(server.requests) == 4


def test_changed_module_is_verified_by_its_test_file(server, run_lesson, workspace):
    (workspace / "test_a.py").write_text("import a\ndef test_x(): assert a.X == 2")
    server.script += [wrap_code('write_file("a.py", "X = 1")'), "Done"]
    run_lesson("go")
    text = get_last_text(server.requests[1])
    assert "1 failed" in text and small_models.RETRY_FEEDBACK in text
    assert (workspace / "a.py").read_text() == "X = 1"


def test_edit_that_changes_nothing_is_reported(server, run_lesson, workspace):
    (workspace / "a.py").write_text("1 / 0")
    server.script += [wrap_code('write_file("a.py", read_file("a.py"))'), "Done"]
    run_lesson("go")
    text = get_last_text(server.requests[1])
    assert "Unchanged" in text and "ZeroDivisionError" in text


def test_trial_run_saves_nothing(server, run_lesson, workspace):
    script = "open('b.txt', 'w'); print(6 * 7)"
    server.script += [wrap_code(f"write_file('a.py', {script!r})"), "Done"]
    run_lesson("go")
    assert "42" in get_last_text(server.requests[1])
    assert list_names(workspace) == ["a.py"]


def test_script_that_the_code_ran_gets_no_trial_run(server, run_lesson, workspace):
    (workspace / "old.txt").touch()
    script = "import os; os.rename('old.txt', 'new.txt')"
    code = f"write_file('a.py', {script!r})\nrun_python('a.py')"
    server.script += [wrap_code(code), "Done"]
    run_lesson("go")
    assert "Trial" not in get_last_text(server.requests[1])
    assert list_names(workspace) == ["a.py", "new.txt"]


def test_no_trial_run_without_a_sandbox(server, run_lesson, workspace):
    server.script += [wrap_code("write_file('a.py', 'print(6 * 7)')"), "Done"]
    run_lesson("go", "--no-sandbox", "--yes")
    assert "Trial" not in get_last_text(server.requests[1])
    assert os.path.exists(workspace / "a.py")


def test_request_with_no_tools_is_sent_unchanged(server):
    server.script.append("A summary")
    messages = [{"role": "user", "content": "Summarise"}]
    model = small_models.add_techniques(connect("chat:m"), TOOLS)
    assert model(messages, [])["content"] == "A summary"
    assert server.requests[0].history == messages
