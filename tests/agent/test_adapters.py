"""The three adapters, through the real SDKs, against the strict fake provider."""

import base64
import contextlib
import functools
import itertools
import json
import operator
import os
import random

import openai
import pytest
from google import genai

import simple_agent
from simple_agent import ModelError, connect, run
from tests.agent.helpers import (
    ASCII_BANNER_ROW,
    ASCII_CALL,
    build_message_item,
    build_openai_response,
    build_refusal_response,
    get_contents,
    get_results,
    raise_keyboard_interrupt,
    run_conversation,
    start_conversation,
)
from tests.conftest import BUILTIN_TOOL_NAMES
from tests.fake_provider import (
    CHUNK_OBJECT_TYPE,
    PROVIDERS,
    HttpResponse,
    Reply,
    build_call_reply,
    build_error_response,
    build_gemini_signature,
    build_signature,
    build_stream_response,
)
from tools import TOOLS

TWO_CALLS = Reply(calls=[ASCII_CALL, ASCII_CALL])


def build_chat_responder(message, finish_reason="stop"):
    """Return a script entry that sends `message` verbatim, streamed if requested."""

    def build_response(request):
        is_streamed = request.body.get("stream")
        choice = {"finish_reason": finish_reason, "index": 0}
        if is_streamed:
            return build_stream_response(
                [
                    {
                        "object": CHUNK_OBJECT_TYPE,
                        "choices": [choice | {"delta": message}],
                    }
                ]
            )
        return HttpResponse(200, {"choices": [choice | {"message": message}]})

    return build_response


# ---- Requests


def test_text_calls_and_reasoning_signature_survive_a_round_trip(server, spec):
    server.script += [Reply("Drawing.", [ASCII_CALL, ("list_files", {})]), "Done 🙂"]
    messages = run_conversation(spec)
    assert get_contents(messages[2::3]) == ["Drawing.", "Done 🙂"]
    assert ASCII_BANNER_ROW in messages[3]["content"]
    assert messages[4]["content"] == "(empty)"
    assert json.loads(json.dumps(messages)) == messages

    request = server.requests[-1]
    signature = build_signature("test")
    if request.provider == "gemini":
        signature = base64.urlsafe_b64encode(build_gemini_signature("test")).decode()
    assert signature in request.text
    assert "Be brief." in request.text
    assert request.tools == list(TOOLS)


def test_each_request_extends_the_previous_one_for_prompt_caching(server, spec):
    server.script += [TWO_CALLS] * 3 + ["done"]
    run_conversation(spec, {name: TOOLS[name] for name in BUILTIN_TOOL_NAMES})
    for previous_request, current_request in itertools.pairwise(server.requests):
        prefix = current_request.history[: len(previous_request.history)]
        assert json.dumps(prefix) == json.dumps(previous_request.history)
        previous_schemas = json.dumps(previous_request.body["tools"])
        assert json.dumps(current_request.body["tools"]) == previous_schemas
    assert server.requests[0].size <= 3500


def test_tools_and_system_message_are_optional(server, spec):
    server.script.append("hello")
    assert run(start_conversation(), connect(spec), {}) == "hello"


def test_request_has_no_message_that_the_user_did_not_type(
    server, run_in_each_mode, workspace
):
    (workspace / "notes.txt").touch()
    server.script.append("done")
    run_in_each_mode("go", "--model=chat:m")
    system_message, *other_messages = server.requests[0].history
    assert "notes.txt" in system_message["content"]
    assert other_messages == [{"role": "user", "content": "go"}]


def test_is_error_is_not_sent_to_the_provider(server, spec):
    server.script += [build_call_reply("missing"), "done"]
    assert get_results(run_conversation(spec))[0]["is_error"]
    assert "is_error" not in server.requests[1].text


@pytest.mark.parametrize("provider", PROVIDERS)
def test_adapter_works_with_the_sdks_own_client(server, provider):
    if provider == "gemini":
        client = genai.Client(http_options={"api_version": "v1beta"})
    else:
        client = openai.OpenAI()
    model = functools.partial(getattr(simple_agent, f"ask_{provider}"), client, "test")
    server.script += [Reply(calls=[("double", {"number": 21})] * 2), "done"]
    tools = {"double": lambda number: number * 2}
    assert run(start_conversation(), model, tools) == "done"
    assert server.requests[1].text.count('"42"') == 2

    connected_model = connect(f"{provider}:test")
    assert connected_model.func is model.func
    assert type(connected_model.args[0]) is type(client)


@pytest.mark.parametrize(
    ("provider", "method_path"),
    [
        ("openai", "responses.create"),
        ("chat", "chat.completions.create"),
        ("gemini", "models.generate_content"),
    ],
)
def test_send_replaces_the_sdk_method(server, provider, method_path):
    client = connect(f"{provider}:test").args[0]
    sent_models = []

    def send_request(**request):
        sent_models.append(request["model"])
        return operator.attrgetter(method_path)(client)(**request)

    adapter = getattr(simple_agent, f"ask_{provider}")
    # With `send`, the adapter needs no client.
    model = functools.partial(adapter, None, "test", send=send_request)
    server.script += [TWO_CALLS, "done"]
    assert run(start_conversation(), model, TOOLS) == "done"
    assert sent_models == ["test", "test"]


@pytest.mark.parametrize(
    ("provider", "corrupt_history", "expected"),
    [
        *[(name, lambda messages: messages.pop(3), "result") for name in PROVIDERS],
        ("openai", lambda messages: messages[2]["raw"].pop(0), "without its reasoning"),
        (
            "gemini",
            lambda messages: messages[2]["raw"][0].pop("thought_signature"),
            "signature",
        ),
        (
            "gemini",
            lambda messages: messages.insert(4, messages[1]),
            "results must match",
        ),
    ],
)
def test_fake_provider_rejects_a_corrupt_history(
    server, provider, corrupt_history, expected
):
    server.script += [TWO_CALLS, "done"]
    messages = run_conversation(f"{provider}:test")
    corrupt_history(messages)
    with pytest.raises(Exception, match=expected):
        connect(f"{provider}:test")(messages, [])
    server.rejections.clear()


# ---- Reply text


@pytest.mark.parametrize(
    ("phase_by_text", "expected"),
    [
        ({"Checking. ": "commentary", "42": "final_answer"}, "42"),
        ({"42": "final_answer", " Anything else?": "commentary"}, "42"),
        ({"Hm. ": "commentary", "4": "final_answer", "2": "final_answer"}, "42"),
        ({"Checking.": "commentary"}, "Checking."),
        ({"4": None, "2": None}, "42"),
    ],
)
def test_final_answer_replaces_commentary_and_all_items_are_resent(
    server, run_agent, phase_by_text, expected
):
    items = [build_message_item(text, phase) for text, phase in phase_by_text.items()]
    server.script += [build_openai_response(*items), "bye"]
    result = run_agent("--model=openai", typed="one\ntwo\n")
    assert result.out == f"{expected}\nbye\n"
    assert server.requests[1].history[2:-1] == items


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}],
        [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hello"}],
    ],
)
def test_chat_content_may_be_a_list_of_parts(server, run_in_each_mode, content):
    server.script += [build_chat_responder({"content": content})] * 3
    assert run_in_each_mode("--model=chat:m", typed="hi\nhi\n").out == "Hello\nHello\n"


def test_leading_think_block_is_removed_from_the_answer(server, run_agent, spec):
    server.script += [
        "<think>\nHm\n</think>\n\nYes <think>",
        "<think>Hm</think>",
        "<think>Hm",
    ]
    result = run_agent("--model", spec, typed="a\nb\nc\n")
    assert result.out == "Yes <think>\n"
    assert result.err.count("The reply was empty") == 2


CALL_JSON = '{"name": "ascii", "arguments": {"text": "hi"}}'


@pytest.mark.parametrize(
    "text",
    [
        CALL_JSON,
        f"The log says:\n{CALL_JSON}",
        f"<tool_call>\n{CALL_JSON}\n</tool_call>",
        '{"name": "ascii", "parameters": {"type": "object"}}',
    ],
)
def test_text_is_never_executed_as_a_call(server, run_in_each_mode, spec, text):
    server.script.append(text)
    assert run_in_each_mode("go", "--model", spec).out == f"{text}\n"
    assert len(server.requests) == 1


# ---- Empty, refused, blocked and truncated replies


def test_empty_reply_is_reported_and_not_stored(server, run_agent, spec):
    server.script += [Reply(), "done"]
    messages = []
    result = run_agent("--model", spec, typed="one\ntwo\n", messages=messages)
    assert "reply was empty" in result.err or "no reply" in result.err
    assert get_contents(messages) == ["one", "(I was stopped.)", "two", "done"]


@pytest.mark.parametrize(
    ("provider", "body", "expected"),
    [
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, "SAFETY"),
        ("gemini", {"candidates": [{"finishReason": "RECITATION"}]}, "RECITATION"),
        ("gemini", {"candidates": [{"content": {}, "finishReason": "STOP"}]}, "STOP"),
        (
            "gemini",
            {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]},
            "MALFORMED_FUNCTION_CALL",
        ),
        (
            "gemini",
            {
                "candidates": [
                    {"content": {"parts": [{"text": "So"}]}, "finishReason": "SAFETY"}
                ]
            },
            "SAFETY",
        ),
        ("gemini", {"candidates": [{}]}, "no reply"),
        ("gemini", {}, "no reply"),
        (
            "openai",
            {"status": "failed", "output": [], "error": {"message": "Broke"}},
            "Broke",
        ),
        ("openai", {"status": "completed", "output": None}, "no reply"),
        ("chat", {"choices": [{"finish_reason": "content_filter"}]}, "content_filter"),
        ("chat", {"choices": []}, "no reply"),
    ],
)
def test_blocked_reply_gives_the_reason_and_no_headers(
    server, provider, body, expected
):
    server.script += [HttpResponse(200, body, {"x-request-id": "header-value"})] * 3
    with pytest.raises(ModelError, match=expected) as exc_info:
        run_conversation(f"{provider}:test")
    assert "header" not in str(exc_info.value)
    assert isinstance(exc_info.value.__cause__, ModelError)  # It is not a bug.


@pytest.mark.parametrize("provider", ["openai", "chat"])
def test_refusal_is_shown_and_fails_the_task(server, run_agent, provider):
    server.script.append(build_refusal_response("I decline"))
    result = run_agent("go", f"--model={provider}:test")
    assert (result.status, result.out) == (1, "")
    assert result.err.endswith("stopped | The model refused: I decline\n")


def test_truncated_answer_is_shown_and_fails_the_task(server, run_agent, spec):
    server.script.append(Reply("Half of", is_truncated=True))
    result = run_agent("go", "--model", spec)
    assert (result.status, result.out) == (1, "")
    assert "So far: Half of" in result.err


def test_truncated_answer_is_not_stored(server, run_agent, spec):
    server.script += [Reply("word " * 999, is_truncated=True), "the end"]
    result = run_agent("--model", spec, typed="go\ncontinue\n")
    assert result.err.count("word") == 999
    assert "did not finish" in result.err
    assert "word " not in server.requests[1].text
    assert result.out == "the end\n"


def test_call_in_a_truncated_reply_is_not_executed(server, spec, workspace):
    write_call = ("write_file", {"path": "a", "content": "ha"})
    server.script.append(Reply("So far", [write_call], is_truncated=True))
    with pytest.raises(ModelError, match="did not finish"):
        run_conversation(spec)
    assert list(workspace.iterdir()) == []


def test_unknown_finish_reason_fails_the_task(server, run_in_each_mode):
    server.script.append(build_chat_responder({"content": "So"}, "something_new"))
    assert run_in_each_mode("go", "--model=chat:m").status == 1


# ---- Malformed calls. The server fixture fails a test that sends an invalid request.


@pytest.mark.parametrize("provider", ["openai", "chat"])
@pytest.mark.parametrize("arguments", ["{", "[1]", '"x"', "7", '{"path": NaN}'])
def test_malformed_arguments_fail_the_call_and_are_resent_as_valid_json(
    server, provider, arguments
):
    server.script += [Reply(calls=[("list_files", arguments)]), "done"]
    messages = run_conversation(f"{provider}:test")
    assert "should be a valid dictionary" in messages[3]["content"]


@pytest.mark.parametrize("arguments", ["", "null"])
def test_blank_arguments_mean_no_arguments(server, spec, arguments):
    server.script += [Reply(calls=[("list_files", arguments)]), "done"]
    assert get_contents(get_results(run_conversation(spec))) == ["(empty)"]


def test_call_without_an_id_gets_a_unique_one(server, spec):
    server.script += [Reply(calls=[ASCII_CALL, ASCII_CALL], id="")] * 2 + ["done"]
    messages = run_conversation(spec)
    call_ids = [
        tool_call["id"]
        for message in messages
        for tool_call in message.get("calls", [])
    ]
    assert len(set(call_ids)) == 4
    assert call_ids == [result["id"] for result in get_results(messages)]


def test_lone_surrogates_never_invalidate_a_request(server, run_agent, spec, workspace):
    with contextlib.suppress(OSError, UnicodeError):  # Only Linux allows this name.
        (workspace / os.fsdecode(b"\xff.txt")).touch()
    calls = [("list_files", {}), ("a.b", {"x": "\ud800"})]
    server.script += [Reply("\ud800", calls), "done"]
    assert run_agent("--model", spec, typed="hi \udcff\n").out == "done\n"


@pytest.mark.parametrize("seed", range(8))
def test_every_request_is_valid_after_any_sequence_of_events(server, run_agent, seed):
    rng = random.Random(seed)
    names = ["list_files", "list_files", "interrupt", "", "no.such tool", "é" * 99]
    arguments = [{}, {}, {"path": "\udc80"}, {"x": None}, "{", "", "[]", '{"a": NaN}']

    def interrupt_randomly(message):
        if rng.random() < 0.05:
            raise KeyboardInterrupt

    def build_random_reply(request):
        call_count = rng.randrange(4)
        calls = [(rng.choice(names), rng.choice(arguments)) for _ in range(call_count)]
        text = rng.choice(["", " ", "text", "\x1b\ud83d"])
        call_id = rng.choice([None, None, "", "0"])
        reply = Reply(text, calls, is_truncated=rng.random() < 0.1, id=call_id)
        return rng.choice(
            [reply] * 8
            + [build_error_response(400, "no"), build_error_response(500, "no")]
        )

    server.script += [build_random_reply] * 500
    weight_by_line = {"go": 12, "\udcff": 2, "/reset": 1, "/context": 1}
    for provider, name in itertools.product(PROVIDERS, "ab"):
        weight_by_line[f"/model {provider}:{name}"] = 1
    lines = rng.choices(list(weight_by_line), list(weight_by_line.values()), k=40)
    result = run_agent(
        "--model=chat:a",
        "--max-steps=3",
        typed="\n".join(lines),
        tools=TOOLS | {"interrupt": raise_keyboard_interrupt},
        show=interrupt_randomly,
    )
    assert (result.status, server.rejections) == (0, [])
    assert len(server.requests) >= lines.count("go") + lines.count("\udcff")
