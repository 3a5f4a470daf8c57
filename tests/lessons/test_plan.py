import random

import pytest

import tools
from lessons.plan import (
    MAX_STEPS,
    build_planner_prompt,
    create_plan_tool,
    resolve_references,
    run_lesson,
)
from simple_agent import MAX_RESULT_CHARS, ErrorText, dispatch
from tests.fake_provider import Handler, Server, build_call_reply
from tools import TOOLS, ResultText


def build_step(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def execute_plan(*steps, tools=TOOLS):
    plan_call = {"name": "plan", "arguments": {"steps": list(steps)}}
    return dispatch(plan_call, {"plan": create_plan_tool(tools)})


@pytest.fixture
def save_value(workspace, auto_approve):
    """Execute a step and save its value. Return the file's text, or None."""

    def save_value(step, reference="{{ step 1 }}", tools=TOOLS):
        write_step = build_step("write_file", path="out", content=reference)
        report = execute_plan(step, write_step, tools=tools)
        file = workspace / "out"
        assert report.startswith("Every step ran") == file.exists()
        return file.read_text("utf-8") if file.exists() else None

    return save_value


def test_three_steps_take_two_requests(server, run_agent, spec, workspace):
    steps = [
        build_step("ascii", text="hi"),
        build_step("write_file", path="a", content="{{step 1}}"),
        build_step("list_files"),
    ]
    server.script += [build_call_reply("plan", steps=steps), "done"]
    result = run_agent("go", "--model", spec, main=run_lesson)
    assert "| |__ (_)" in (workspace / "a").read_text()
    assert "step 2 | write_file(" in result.err
    assert "Requests: 2. With no plan: 4" in result.err
    assert len(server.requests) == 2


def test_replanning_is_limited(server, run_agent, spec, workspace):
    steps = [
        build_step("read_file", path="missing"),
        build_step("write_file", path="a", content=""),
    ]
    server.script += [build_call_reply("plan", steps=steps)] * 9
    assert run_agent("go", "--model", spec, main=run_lesson).status == 1
    assert not (workspace / "a").exists()
    assert [request.tools for request in server.requests] == [["plan"]] * 3 + [[]]
    assert "Step 1 failed" in server.requests[1].text


def test_human_can_type_the_docstring_example(run_agent):
    steps = '[{"tool": "ascii", "arguments": {"text": "hi"}}, {"tool": "list_files"}]'
    typed = f"plan({steps})\ndone\n"
    result = run_agent("go", "--model=human", typed=typed, main=run_lesson)
    assert result.out == "done\n" and "Every step ran" in result.err


@pytest.mark.parametrize(
    "other_steps",
    [[{"tool": "list_files", "args": {}}], [build_step("list_files")] * MAX_STEPS],
)
def test_invalid_plan_executes_no_step(workspace, other_steps):
    write_step = build_step("write_file", path="a", content="")
    assert isinstance(execute_plan(write_step, *other_steps), ErrorText)
    assert not (workspace / "a").exists()


def test_each_result_has_its_own_size_limit():
    steps = [build_step("repeat")] * MAX_STEPS
    report = execute_plan(*steps, tools={"repeat": lambda: "x" * 50_000})
    assert report.count("cut from") == MAX_STEPS
    assert len(report) <= (MAX_STEPS + 1) * MAX_RESULT_CHARS


@pytest.mark.parametrize(
    "text",
    ["", "Error: disk full {{1}} {{step 1}}", "x" * 50_000],
    ids=["empty", "error prefix", "several pages"],
)
def test_value_is_the_whole_text(workspace, auto_approve, text):
    (workspace / "a").write_text(text)
    (workspace / "s.py").write_text("print(open('a').read() * 2, end='')")
    execute_plan(
        build_step("read_file", path="a"),
        build_step("run_python", path="s.py"),
        build_step("write_file", path="b", content="{{step 1}}{{step 2}}"),
    )
    assert (workspace / "b").read_text() == text * 3


@pytest.mark.parametrize("reference", ["{{step 0}}", "{{step 2}}", "{{step 1.output}}"])
def test_invalid_reference_fails_the_step(save_value, reference):
    assert save_value(build_step("list_files"), reference) is None


def test_file_value_has_no_encoding_footer(save_value, workspace):
    (workspace / "a").write_text("Le café est fermé", "cp1252")
    assert save_value(build_step("read_file", path="a")) == "Le café est fermé"


def test_script_value_excludes_stderr(save_value, workspace):
    (workspace / "s.py").write_text("import warnings; warnings.warn('Hm'); print(42)")
    assert save_value(build_step("run_python", path="s.py")) == "42\n"


def test_truncated_script_output_is_not_substituted(save_value, workspace, monkeypatch):
    monkeypatch.setattr(tools, "MAX_BYTES", 100)
    monkeypatch.setattr(tools, "POLL_INTERVAL_SECONDS", 1)  # It exits between polls.
    (workspace / "s.py").write_text("print('x' * 200)")
    assert save_value(build_step("run_python", path="s.py")) is None


def test_failed_script_stops_the_plan_with_its_stderr(workspace, auto_approve):
    (workspace / "s.py").write_text("print('Exit status 0')\n1 / 0")
    steps = [build_step("run_python", path="s.py"), build_step("list_files")]
    report = execute_plan(*steps)
    assert report.startswith("Step 1 failed") and "ZeroDivisionError" in report


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, b"a\n\nb" * 9000, "a\n\nb" * 9000),
        (200, b"\0\1", None),
        (404, b"No", None),
    ],
    ids=["text", "binary", "not found"],
)
def test_page_value_is_the_whole_body(save_value, status, body, expected):
    class PageHandler(Handler):
        def do_GET(self):
            self.write_response(status, body)

    with Server(PageHandler) as site:
        assert save_value(build_step("curl", url=site.url)) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"count": 2}, '{"count": 2}'),
        ("Error: only a log line", "Error: only a log line"),
        (ResultText("Found: 7", value="7"), "7"),
        (ResultText("Not found"), None),
        (ErrorText("Not found"), None),
    ],
)
def test_custom_tool_supplies_a_value(save_value, output, expected):
    async def query_database():
        return output

    custom_tools = TOOLS | {"query": query_database}
    assert save_value(build_step("query"), tools=custom_tools) == expected
    assert '"name": "query"' in build_planner_prompt(custom_tools)


def test_tool_outside_the_dict_is_not_called():
    report = execute_plan(build_step("list_files"), tools={"ascii": TOOLS["ascii"]})
    assert report.startswith("Step 1 failed") and "no tool list_files" in report


def test_api_key_is_redacted_before_truncation(monkeypatch):
    monkeypatch.setenv("DUMMY_API_KEY", "dummy-QQQQQQQQ")
    key_tools = {"repeat": lambda: "dummy-QQQQQQQQ" * 5000}
    assert "Q" not in execute_plan(build_step("repeat"), tools=key_tools)


def test_value_is_substituted_verbatim_at_any_depth():
    generator = random.Random(0)
    fragments = ["{{step 1}}", "{{step 9}}", "\\1", "\\g<0>", "{", "}", "\n", "é"]
    for _ in range(200):
        value = "".join(generator.choices(fragments, k=5))
        arguments = {"a": [{"b": "<{{step 1}}>"}, 3, None]}
        expected = {"a": [{"b": f"<{value}>"}, 3, None]}
        assert resolve_references(arguments, {1: value}) == expected
