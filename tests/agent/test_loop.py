"""The guarantees of run() and dispatch(), with scripted models."""

import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from simple_agent import (
    MAX_RESULT_CHARS,
    ErrorText,
    ModelError,
    StepLimitError,
    dispatch,
    run,
)
from tests.agent.helpers import (
    ScriptedModel,
    dispatch_to,
    get_contents,
    get_results,
    raise_keyboard_interrupt,
    start_conversation,
)
from tests.conftest import BUILTIN_TOOL_NAMES, run_interpreter
from tools import TOOLS

ADD_CALL = ("add", {"a": 1})
INTERRUPTED_ERROR = "Error: interrupted"
API_KEY = "dummy-0123456789-key"


def add_numbers(a: int, b: int = 1) -> int:
    return a + b


def test_run_extends_the_callers_list_and_prints_nothing(capsys):
    messages, displayed_messages = start_conversation(), []
    model = ScriptedModel([ADD_CALL, ("add", {"a": 2, "b": 2})], "done")
    answer = run(
        messages,
        model,
        {"add": add_numbers},
        lambda message: displayed_messages.append(dict(message)),
    )
    assert answer == "done"
    assert get_contents(messages) == ["hi", "", "2", "4", "done"]
    assert displayed_messages == messages[1:]
    assert model.sent_messages == [messages[:1], messages[:4]]
    assert capsys.readouterr() == ("", "")


def test_displayed_message_is_always_last_in_the_list():
    messages, is_last_flags = start_conversation(), []
    model = ScriptedModel([ADD_CALL, ADD_CALL], "done")
    run(
        messages,
        model,
        {"add": add_numbers},
        lambda message: is_last_flags.append(message is messages[-1]),
    )
    assert is_last_flags == [True] * 4


def test_run_is_reentrant():
    def delegate(task: str) -> str:
        return run(start_conversation(task), ScriptedModel("inner answer"), {})

    messages = start_conversation()
    model = ScriptedModel([("delegate", {"task": "x"})], "done")
    run(messages, model, {"delegate": delegate})
    assert messages[2]["content"] == "inner answer"


def test_tool_can_add_tools():
    tools = {"learn": lambda: tools.update(add=add_numbers)}
    model = ScriptedModel([("learn", {})], "done")
    run(start_conversation(), model, tools)
    names = [[schema["name"] for schema in schemas] for schemas in model.sent_schemas]
    assert names == [["learn"], ["learn", "add"]]


def test_every_call_has_a_result_after_ctrl_c():
    messages = start_conversation()
    model = ScriptedModel([ADD_CALL, ("stop", {}), ADD_CALL])
    with pytest.raises(KeyboardInterrupt):
        run(messages, model, {"add": add_numbers, "stop": raise_keyboard_interrupt})
    results = messages[2:]
    assert get_contents(results) == ["2", INTERRUPTED_ERROR, INTERRUPTED_ERROR]
    assert [result.get("is_error") for result in results] == [None, True, True]
    assert [result["id"] for result in results] == ["1-0", "1-1", "1-2"]


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("assistant", [INTERRUPTED_ERROR, INTERRUPTED_ERROR]),
        ("tool", ["2", INTERRUPTED_ERROR]),
    ],
)
def test_every_call_has_a_result_after_show_raises(role, expected):
    def raise_for_role(message):
        if message["role"] == role:
            raise OSError

    messages = start_conversation()
    with pytest.raises(OSError):
        run(
            messages,
            ScriptedModel([ADD_CALL, ADD_CALL]),
            {"add": add_numbers},
            raise_for_role,
        )
    assert get_contents(messages[2:]) == expected


def test_step_limit_counts_requests():
    messages, model = start_conversation(), ScriptedModel(*[[ADD_CALL]] * 9)
    with pytest.raises(StepLimitError, match=r"limit \(3\).*continue"):
        run(messages, model, {"add": add_numbers}, max_steps=3)
    assert len(model.sent_messages) == 3
    assert get_contents(get_results(messages)) == ["2"] * 3


def test_answer_at_the_last_step_is_returned():
    model = ScriptedModel([ADD_CALL], "done")
    assert run(start_conversation(), model, {"add": add_numbers}, max_steps=2) == "done"


@pytest.mark.parametrize(
    ("model", "cause_type"),
    [
        (ScriptedModel(" \n"), ModelError),
        (lambda messages, schemas: 1 / 0, ZeroDivisionError),
        (lambda messages, schemas: None, TypeError),
    ],
)
def test_model_failure_raises_model_error_and_appends_nothing(model, cause_type):
    messages = start_conversation()
    with pytest.raises(ModelError) as exc_info:
        run(messages, model, {})
    assert isinstance(exc_info.value.__cause__, cause_type)
    assert messages == start_conversation()


def test_both_errors_are_runtime_errors_and_neither_subclasses_the_other():
    assert StepLimitError.__bases__ == ModelError.__bases__ == (RuntimeError,)


def test_map_calls_can_run_calls_concurrently_and_preserves_their_order():
    barrier = threading.Barrier(3, timeout=10)

    def wait_at_barrier(number: int) -> int:
        barrier.wait()
        return number

    messages = start_conversation()
    model = ScriptedModel([("wait", {"number": number}) for number in range(3)], "done")
    with ThreadPoolExecutor(3) as executor:
        run(messages, model, {"wait": wait_at_barrier}, map_calls=executor.map)
    assert get_contents(get_results(messages)) == ["0", "1", "2"]


def test_every_call_has_a_result_after_map_calls_is_interrupted():
    def map_first_call(execute_call, calls):
        yield execute_call(calls[0])
        raise KeyboardInterrupt

    messages, model = start_conversation(), ScriptedModel([ADD_CALL] * 3)
    with pytest.raises(KeyboardInterrupt):
        run(messages, model, {"add": add_numbers}, map_calls=map_first_call)
    assert get_contents(messages[2:]) == ["2", INTERRUPTED_ERROR, INTERRUPTED_ERROR]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("plus", {}, "no tool plus. The tools are: add, quit"),
        ("add", {}, "\na\n  Field required"),
        ("add", {"a": 1, "c": 1}, "\nc\n  Extra inputs are not permitted"),
        ("add", {"a": "three"}, "\na\n  Input should be a valid integer"),
        ("add", "{", "should be a valid dictionary"),
        ("quit", {}, "Error: 3"),
    ],
)
def test_invalid_call_returns_an_actionable_error(name, arguments, expected):
    tools = {"add": add_numbers, "quit": lambda: sys.exit(3)}
    result = dispatch({"name": name, "arguments": arguments}, tools)
    assert isinstance(result, ErrorText)
    assert expected in result


def test_is_error_marks_failures_regardless_of_their_text():
    tools = {"fail": lambda: 1 / 0, "read_log": lambda: "Error: disk full"}
    messages = start_conversation()
    calls = [("fail", {}), ("missing", {}), ("read_log", {})]
    run(messages, ScriptedModel(calls, "done"), tools)
    exception_result, unknown_tool_result, log_result = get_results(messages)
    assert exception_result["is_error"] is unknown_tool_result["is_error"] is True
    assert type(exception_result["content"]) is str
    assert "is_error" not in log_result


def test_long_result_is_truncated_in_the_middle():
    result = dispatch_to(lambda: "A" + "x" * 10**6 + "Z")
    assert len(result) <= MAX_RESULT_CHARS
    assert "cut from 1000002 characters" in result
    assert (result[0], result[-1]) == ("A", "Z")


def raise_value_error(text):
    raise ValueError(text)


@pytest.mark.parametrize(
    "variable", ["OPENAI_API_KEY", "CHAT_API_KEY", "GOOGLE_API_KEY"]
)
@pytest.mark.parametrize(
    "tool",
    [
        lambda: f"key={API_KEY}, again {API_KEY}",
        lambda: {"headers": [API_KEY]},
        functools.partial(raise_value_error, text=API_KEY),
    ],
    ids=["text", "json", "exception"],
)
def test_api_key_is_redacted_from_a_result(variable, tool):
    os.environ[variable] = f" {API_KEY}\n"
    result = dispatch_to(tool)
    assert API_KEY not in result
    assert "[redacted API key]" in result


def test_truncation_leaves_no_part_of_an_api_key():
    os.environ["OPENAI_API_KEY"] = API_KEY
    result = dispatch_to(lambda: API_KEY * 2000)
    assert "dummy" not in result
    assert "-key" not in result


def test_placeholder_api_key_is_not_redacted():
    os.environ["CHAT_API_KEY"] = "none"
    assert dispatch_to(lambda: "none left") == "none left"


def test_import_has_no_side_effect_and_loads_no_sdk():
    Path("empty").mkdir()
    Path("empty/.env").write_text("A=1")
    source = """import os, sys
environment = dict(os.environ)
import simple_agent
loaded = {"openai", "google.genai", "readline"} & set(sys.modules)
print(environment == os.environ, os.listdir(), loaded)"""
    assert run_interpreter("-c", source, cwd="empty").stdout == "True ['.env'] set()\n"


def test_import_does_not_load_a_users_own_tools_module():
    Path("tools.py").write_text("raise SystemExit('imported')")
    Path("user_agent.py").write_text(
        "from simple_agent import run; print(run.__name__)"
    )
    assert run_interpreter("user_agent.py").stdout == "run\n"


def test_builtin_tools_are_registered():
    assert set(TOOLS) >= set(BUILTIN_TOOL_NAMES)
