import json
import struct

import pydantic
import pytest

from lessons.constrained_decoding import (
    ANSWER,
    connect_constrained,
    constrain_replies,
    run_lesson,
)
from simple_agent import connect, describe
from tests import tiny_model
from tests.conftest import list_names
from tests.fake_provider import (
    HttpResponse,
    Reply,
    build_call_reply,
    build_error_response,
)
from tools import TOOLS

MESSAGES = [{"role": "user", "content": "go"}]


class Point(pydantic.BaseModel):
    label: str


def plot_point(point: Point) -> str:
    return point.label


def encode_call(name, /, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def encode_answer(text):
    return encode_call(ANSWER, text=text)


def get_allowed_calls(request):
    """Return the arguments' schema for each call that the response schema admits."""
    choices = request.body["response_format"]["json_schema"]["schema"]["anyOf"]
    calls = [choice["properties"] for choice in choices]
    return {call["name"]["const"]: call["arguments"] for call in calls}


@pytest.fixture
def run_constrained(run_agent):
    def run_constrained(*argv, **options):
        return run_agent("--model=chat:m", *argv, main=run_lesson, **options)

    return run_constrained


def test_reply_is_constrained_to_one_call_or_one_answer(server, run_constrained):
    server.script += [encode_call("ascii", text="hi"), encode_answer("There")]
    result = run_constrained("Draw hi", "--verbose")
    assert result.out == "There\n" and "| |__ (_)" in result.err
    assert result.err.count("'prompt_tokens': 10") == 2

    first, second = server.requests
    assert get_allowed_calls(first).keys() == {ANSWER, *TOOLS}
    assert get_allowed_calls(first)["ascii"]["required"] == ["text"] and not first.tools
    assert second.history[: len(first.history)] == first.history  # The cache can hit.
    assert second.history[-2]["content"] == encode_call("ascii", text="hi")


def test_earlier_answer_is_resent_in_the_constrained_format(server, run_constrained):
    server.script += [encode_answer("a"), encode_answer("b")]
    assert run_constrained(typed="one\ntwo\n").out == "a\nb\n"
    assert server.requests[1].history[-2]["content"] == encode_answer("a")


@pytest.mark.parametrize(
    "task",
    ["What is the total for February in sales.csv?", "Save the total to total.txt"],
)
def test_task_wording_never_overrides_a_reply(server, run_constrained, workspace, task):
    (workspace / "car.txt").write_text("The tyres are new.\n")
    (workspace / "sales.csv").write_text("month,total\nJanuary,17\nFebruary,25\n")
    server.script += [encode_call("read_file", path="car.txt"), encode_answer("43")]
    assert run_constrained(task).out == "43\n"
    assert len(server.requests) == 2 and "tyres" in server.requests[1].text
    assert list_names(workspace) == ["car.txt", "sales.csv"]


def test_call_inside_an_answer_is_not_executed(server, run_constrained, workspace):
    text = encode_call("write_file", path="a.txt", content="x")
    server.script.append(encode_answer(text))
    assert run_constrained("go").out == f"{text}\n"
    assert not list_names(workspace)


@pytest.mark.parametrize(
    ("content", "expected"), [("", "reasoning"), (encode_answer("content"), "content")]
)
def test_reasoning_content_is_read_only_if_content_is_empty(
    server, run_constrained, content, expected
):
    def respond(request):
        body = server.serialize_reply(Reply(content), request).body
        body["choices"][0]["message"]["reasoning_content"] = encode_answer("reasoning")
        return HttpResponse(200, body)

    server.script.append(respond)
    assert run_constrained("go").out == f"{expected}\n"


@pytest.mark.parametrize(
    "first_reply",
    [
        build_error_response(400, "no response_format"),
        "Just prose",
        "",
        "[]",
        encode_call("no_such_tool"),
        encode_answer("\ud800"),
    ],
)
def test_unsupported_schema_falls_back_to_native_calls(
    server, run_constrained, first_reply
):
    server.script += [first_reply, build_call_reply("ascii", text="hi"), "There"]
    result = run_constrained("go")
    assert result.out == "There\n" and result.err.count("Using native tool calls") == 1
    assert [bool(request.tools) for request in server.requests] == [False, True, True]


@pytest.mark.parametrize("provider", ["openai", "gemini"])
def test_hosted_provider_gets_native_calls(server, run_constrained, provider):
    server.script += [build_call_reply("ascii", text="hi"), "There"]
    result = run_constrained("go", f"--model={provider}:m")
    assert result.out == "There\n" and result.err.count("Using native tool calls") == 1


@pytest.mark.parametrize(("status", "request_count"), [(400, 2), (401, 1)])
def test_unrelated_error_is_not_attributed_to_the_schema(
    server, run_constrained, status, request_count
):
    server.script += [build_error_response(status, "no such model")] * 2
    result = run_constrained("go")
    assert result.status == 1 and "no such model" in result.err
    assert "schema" not in result.err and len(server.requests) == request_count


def test_request_with_no_tools_is_sent_unchanged(server):
    server.script.append("A summary")
    assert connect_constrained("chat:m")(MESSAGES, [])["content"] == "A summary"
    assert server.requests[0].history == MESSAGES
    assert "response_format" not in server.requests[0].body


def test_human_can_type_the_json(spawn_terminal):
    child = spawn_terminal("-m", "lessons.constrained_decoding", "--model=human", "go")
    child.expect("Each reply is one call.*model>")
    child.sendline(encode_call("ascii", text="hi"))
    child.expect(r"<tool_response>.*\| \|__ \(_\).*model>")
    child.sendline(encode_answer("Done"))
    output = child.read()
    assert output.endswith(b"Done\r\n") and b"native" not in output
    assert child.wait() == 0


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [('{"name": "ascii"', "not valid JSON"), (encode_call("acsii"), "one of: final")],
)
def test_human_retypes_an_invalid_line(run_agent, line, expected_error):
    typed = f"{line}\n{line}\n{encode_answer('Done')}\n"
    result = run_agent("go", "--model=human", typed=typed, main=run_lesson)
    assert result.out == "Done\n" and "native" not in result.err
    assert result.err.count(expected_error) == 2


@pytest.fixture
def no_space_prefix(monkeypatch):
    """llama.cpp feeds its prompt to the grammar, which rejects a tokenizer's prefix."""
    encode_value = tiny_model.encode_value
    encoded_false = struct.pack("<I?", 7, False)  # 7 is GGUF's Boolean type.
    monkeypatch.setitem(tiny_model.METADATA, "tokenizer.ggml.add_space_prefix", False)
    monkeypatch.setattr(
        tiny_model,
        "encode_value",
        lambda value: encoded_false if value is False else encode_value(value),
    )


@pytest.mark.usefixtures("no_space_prefix")
@pytest.mark.parametrize(
    ("model_text", "expected_content", "expected_calls"),
    [('fx"', "fx", []), ('ok"', "", [("ok", {"point": {"label": "ok"}})])],
)
def test_real_runtime_enforces_the_schema(model_text, expected_content, expected_calls):
    """Unconstrained, the model repeats `model_text`. Its first letter picks a name."""
    pytest.importorskip("xllamacpp")
    tiny_model.write_tiny_model("tiny.gguf", model_text, is_endless=True)
    model = constrain_replies(connect("local:tiny.gguf"))
    tools = TOOLS | {"ok": plot_point}
    reply = model(MESSAGES, [describe(name, tool) for name, tool in tools.items()])
    calls = [(call["name"], call["arguments"]) for call in reply["calls"]]
    assert (reply["content"], calls) == (expected_content, expected_calls)
