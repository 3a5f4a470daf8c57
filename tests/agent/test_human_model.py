"""The human model: what it shows of a request, and how it parses an input line."""

from pathlib import Path

import pytest

from simple_agent import describe
from tests.agent.helpers import get_contents
from tests.conftest import BUILTIN_TOOL_NAMES, parse_wire_log, read_committed_file
from tools import TOOLS


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ('ascii("hi")', {"text": "hi"}),
        ("read_file('a', offset=3)", {"path": "a", "offset": 3}),
        ('run_python("a.py", ("x",))', {"path": "a.py", "args": ["x"]}),
        ("unknown()", {}),
    ],
)
def test_input_line_is_parsed_as_a_call(run_agent, line, arguments):
    messages, stdin_text = [], f"{line}\nf(x) is (maybe) text\n"
    result = run_agent("go", "--model=human", typed=stdin_text, messages=messages)
    assert result.status == 0
    assert messages[1]["calls"][0]["arguments"] == arguments
    assert messages[-1]["content"] == "f(x) is (maybe) text"


def test_reply_may_have_several_calls(run_agent):
    messages, stdin_text = [], "ascii('a;b'); list_files()\nok\n"
    run_agent("go", "--model=human", typed=stdin_text, messages=messages)
    assert [call["arguments"] for call in messages[1]["calls"]] == [{"text": "a;b"}, {}]
    assert [message["role"] for message in messages[2:]] == [
        "tool",
        "tool",
        "assistant",
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "cannot be blank"),
        ("/help", "Only /quit works at model>"),
        ("ascii(hi)", "must be a literal"),
        ("ascii(open('x', 'w'))", "must be a literal"),
        ("ascii(b'x')", "must be a literal"),
        ('ascii("a"', "never closed"),
        ("read_file notes.txt", "not valid Python"),
        pytest.param(
            "ascii(" + "-" * 9999 + "1)", "not valid Python", id="deep nesting"
        ),
        ("list_files", "name(arguments)"),
        ("ascii(1) + 2", "name(arguments)"),
        ("ascii('a'); nonsense", "name(arguments)"),
        ("ascii(1).x", "name(arguments)"),
        ("ascii(1)(2)", "name(arguments)"),
        ('ascii("a", "b")', "Too many arguments for ascii(text)"),
        ('acsii("hi")', "no tool acsii"),
    ],
)
def test_invalid_line_is_rejected_with_a_reason_and_never_evaluated(
    run_agent, line, reason
):
    messages = []
    result = run_agent(
        "go", "--model=human", typed=f"{line}\ndone\n", messages=messages
    )
    assert get_contents(messages) == ["go", "done"]
    assert reason in result.err.partition("refused | ")[2]
    assert result.err.count("Type an answer") == 2
    assert not Path("x").exists()


def test_quit_works_at_both_prompts(run_agent):
    result = run_agent(typed="hi\n/context\n/quit\nnever read\n")
    assert (result.status, result.out) == (0, "")
    assert "can call | " in result.err
    assert "can call" not in run_agent(typed="quit\n").err


def test_quit_during_a_task_exits_with_status_1(run_agent):
    assert run_agent("go", "--model=human", typed="/quit\n").status == 1


def test_wire_shows_the_messages_and_schemas(run_agent):
    result = run_agent("go", "--model=human", "--wire", typed="done\n")
    (request,) = parse_wire_log(result.err)
    assert request["messages"][-1] == {"role": "user", "content": "go"}
    assert describe("ping", TOOLS["ping"]) in request["tools"]


def test_earlier_messages_are_abbreviated(run_agent):
    long_text = "x" * 100
    stderr = run_agent(typed=f"{long_text}\none\nagain\ntwo\n").err
    assert stderr.count(f"user | {long_text}\n") == 1
    assert stderr.count(f"user | {long_text[:60]}...\n") == 1


@pytest.mark.parametrize(
    ("task_arguments", "tool_name", "is_hint_expected"),
    [([], "ascii", True), ([], "ping", False), (["go"], "ascii", False)],
)
def test_startup_hint_needs_the_repl_and_the_ascii_tool(
    run_agent, task_arguments, tool_name, is_hint_expected
):
    tools = {tool_name: TOOLS[tool_name]}
    result = run_agent(*task_arguments, "--model=human", typed="/quit\n", tools=tools)
    assert "you play the model" in result.err
    assert ("try typing: draw hi" in result.err) == is_hint_expected


def test_reply_hint_names_the_first_tool_and_its_parameters(run_agent):
    tools = {"add": lambda a, b: a + b, "ping": TOOLS["ping"]}
    result = run_agent("go", "--model=human", typed="done\n", tools=tools)
    assert "calls such as add(a=..., b=...)\n" in result.err


def test_first_request_fits_an_80_by_24_screen(run_agent, workspace):
    (workspace / "calculator").mkdir()
    for name in "AGENTS.md", "meeting.txt", ".agents":
        (workspace / name).touch()
    builtin_tools = {name: TOOLS[name] for name in BUILTIN_TOOL_NAMES}
    stderr = run_agent(typed="draw hi\n/quit\n", tools=builtin_tools).err
    stderr = stderr.replace(str(workspace), "/home/a/workspace")
    lines = [*stderr.splitlines(), "you> draw hi", "model> "]
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_calculator_exercise_can_be_solved(run_agent, workspace):
    for name in "calculator.py", "test_calculator.py":
        source = read_committed_file(f"workspace/calculator/{name}")
        (workspace / name).write_text(source)
    fixed_source = (workspace / "calculator.py").read_text().replace('"+": 3', '"+": 1')
    lines = [
        'run_python("test_calculator.py")',
        'read_file("calculator.py")',
        f'write_file("calculator.py", {fixed_source!r})',
        'run_python("test_calculator.py")',
        "ok",
    ]
    messages = []
    run_agent(
        "fix", "--model=human", "--yes", typed="\n".join(lines), messages=messages
    )
    first_result, last_result = messages[2]["content"], messages[-2]["content"]
    assert first_result.startswith("Exit status 1")
    assert "1 failed" in first_result
    assert last_result.startswith("Exit status 0")
