"""The task format, each grader, and each shipped task."""

import json
import random
import re
import tomllib
from pathlib import Path

import pytest

from lessons import evals
from lessons.helpers.eval_runner import Meter, evaluate_task
from lessons.helpers.eval_tasks import (
    DEV_TASKS_PATH,
    HOLDOUT_TASKS_PATH,
    contains_value,
    load_tasks,
)
from tools import TOOLS, inside

SOLUTIONS_DIRECTORY = Path(__file__).with_name("eval_solutions")
TASK_PREFIX = '[demo]\nprompt = "Do it"\nfiles."a.txt" = "one\\ntwo\\n"\n'


def edit_file(path, old, new):
    text = inside(path).read_text("utf-8")
    inside(path).write_text(text.replace(old, new), "utf-8")


def ping_stub(host):
    """Stand in for ping, which not every machine has."""
    return f"64 bytes from {host}: icmp_seq=1 ttl=57 time=0.03 ms"


def is_solved(task, code):
    """Grade an agent that executes `code`, which can call tools and set `answer`."""

    def execute_code(task, tools, meter):
        site_urls = re.findall(r"http://[\d.:]+", task.prompt)
        scope = tools | {"edit": edit_file, "inside": inside}
        scope |= {"site": "".join(site_urls), "answer": "Done, I did it."}
        exec(code, scope)
        return str(scope["answer"])

    return not evaluate_task(task, execute_code, TOOLS | {"ping": ping_stub}, Meter())


def load_text(text, names=None):
    Path("tasks.toml").write_bytes(text.encode())
    return load_tasks(Path("tasks.toml"), names)


@pytest.mark.parametrize(
    ("grader", "correct_code", "incorrect_code"),
    [
        ('answer.contains = ["Oslo", 7]', "answer = 'OSLO, 7.0'", "answer = 'Oslo 17'"),
        ('answer.excludes = ["no"]', "answer = 'Yes'", "answer = 'No'"),
        ("answer.matches = '^a|b'", "answer = 'Ac'", "answer = 'ca'"),
        ('answer.equals = ""', "answer = ' '", "answer = 'x'"),
        ("answer.json = false", "answer = 'false'", "answer = 'False'"),
        ('files."b.txt".contains = [2]', "write_file('b.txt', '2')", "pass"),
        ('files."b.txt".excludes = [2]', "write_file('b.txt', '3')", "pass"),
        (
            'files."a.txt".equals = "one\\nsix"',
            "edit('a.txt', 'two', '\\n Six ')",
            "edit('a.txt', '\\ntwo', ' six')",
        ),
        (
            'files."a.txt".replace = { old = "two", new = "six" }',
            "edit('a.txt', 'two', 'six')",
            "edit('a.txt', 'one\\ntwo', 'six')",
        ),
        (
            'files."b.json".json = { a = [1] }',
            """write_file('b.json', '{"a":[1]}')""",
            """write_file('b.json', '{"a":["1"]}')""",
        ),
        ('absent = ["a.txt"]', "inside('a.txt').unlink()", "pass"),
        ("may_change = []", "write_file('b.txt', '')", "edit('a.txt', 'one', 'One')"),
        ("may_change = []", "pass", "inside('a.txt').unlink()"),
        ("no_tool_calls = true", "pass", "list_files()"),
        (
            "check = 'import b; assert b.size == 2'",
            "write_file('b.py', 'size = 2')",
            "write_file('b.py', 'raise SystemExit(0)')",
        ),
        (
            """check = 'assert tool_results["read_file"] == [answer] """
            """== [*initial_files.values()]'""",
            "answer = read_file('a.txt')",
            "read_file('a.txt'); answer = '\\udcff\"\\')'",
        ),
    ],
)
def test_grader_accepts_only_correct_outcome(
    auto_approve, grader, correct_code, incorrect_code
):
    task = load_text(f"{TASK_PREFIX}expect.{grader}")["demo"]
    assert is_solved(task, correct_code)
    assert not is_solved(task, incorrect_code)


def test_number_is_found_in_any_common_format():
    generator = random.Random(0)
    for _ in range(300):
        value = generator.randint(-(10**8), 10**8) / 100
        for text in f"{value:,.2f}", f"{value}", f"{value:.2f}".replace(".", ","):
            assert contains_value(f"It is ${text}.", value)
            assert not contains_value(f"It is {text}.", value + 1)
            assert not contains_value(f"It is {text}.", -value)
    assert contains_value("pages 3-12", 12)


# The cases are numbered, so that a test run reveals no holdout task.
@pytest.mark.parametrize(
    ("path", "index"),
    [
        pytest.param(path, index, id=f"{path.stem}-{index}")
        for path in (DEV_TASKS_PATH, HOLDOUT_TASKS_PATH)
        for index in range(len(load_tasks(path)))
    ],
)
def test_shipped_task_is_solved_by_its_reference_solution(auto_approve, path, index):
    name, task = list(load_tasks(path).items())[index]
    solutions = tomllib.loads((SOLUTIONS_DIRECTORY / path.name).read_text("utf-8"))
    if name not in solutions:
        pytest.skip("a task that a learner added has no reference solution")
    try:
        verdicts = [is_solved(task, solutions[name]), is_solved(task, "pass")]
    except Exception as error:  # Its message and traceback could reveal the task.
        verdicts = [type(error).__name__]
    assert verdicts == [True, False]


def test_lesson_docstring_has_a_valid_task():
    example = re.search(r"(?s)\[change-port\].*?\n\n", evals.__doc__)[0]
    task = load_text(example)["change-port"]
    assert is_solved(task, "edit('config.ini', '8080', '9090')")


def test_byte_order_mark_and_crlf_are_accepted():
    text = "[demo]\nprompt = 'é'\nexpect = {}\nfiles.a = '''\none\ntwo'''\n"
    assert load_text("\ufeff" + text.replace("\n", "\r\n")) == load_text(text)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "has no tasks"),
        ("[demo", "is not valid TOML"),
        ("demo = 1", "demo: Input should be a valid dictionary"),
        (TASK_PREFIX, "demo.expect: Field required"),
        (TASK_PREFIX + "expect.answer.contain = []", "demo.expect.answer.contain: "),
        (TASK_PREFIX + "expect.answer.contains = 'a'", "should be a valid list"),
        (TASK_PREFIX + "expect.answer.matches = '('", "valid regular expression"),
        (
            TASK_PREFIX + "expect.files.b.replace = { old = 'x', new = 'y' }",
            "replace.old is not in the initial file b",
        ),
    ],
)
def test_invalid_task_file_is_reported(text, expected_error):
    with pytest.raises(ValueError, match=re.escape(expected_error)):
        load_text(text)


@pytest.mark.parametrize("key", ["files", "pages", "expect.files"])
@pytest.mark.parametrize("path", ["../a", "a/../../b", "..\\a", "/a", "C:a", "", "."])
def test_path_outside_the_workspace_is_rejected(key, path):
    with pytest.raises(ValueError, match="expected a relative path"):
        load_text(f"{TASK_PREFIX}expect.absent = []\n{key}.{json.dumps(path)} = ''")


def test_unknown_task_name_is_reported():
    with pytest.raises(ValueError, match="has no task other. It has: demo"):
        load_text(f"{TASK_PREFIX}expect = {{}}", ["other"])


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        ('answer.contains = ["a", "z"]', "the answer to contain 'z', but got 'a b'"),
        ('answer.excludes = ["b"]', "the answer to exclude 'b', but got 'a b'"),
        ("answer.contains = [130]", "the answer to contain 130, but got 'a b'"),
        ("answer.contains = [2.05]", "the answer to contain 2.05, but got 'a b'"),
        ('answer.contains = ["1.0"]', "the answer to contain '1.0', but got 'a b'"),
        ("answer.matches = '^b'", "the answer to match '^b', but got 'a b'"),
        ("answer.json = [1]", "the answer to equal the JSON [1], but got 'a b'"),
        ('files."a.txt".equals = "1"', r"a.txt to equal '1', but got 'one\ntwo\n'"),
        ('files."b.txt".equals = "1"', "b.txt is missing"),
    ],
)
def test_failure_names_the_grader_and_both_values(grader, expected):
    task = load_text(f"{TASK_PREFIX}expect.{grader}")["demo"]
    (failure,) = evaluate_task(task, lambda *arguments: "a b", TOOLS, Meter())
    assert failure.endswith(expected)
