import threading
from pathlib import Path

import pytest

from lessons.streaming import enable_streaming, run_lesson
from simple_agent import ModelError, connect, run
from tests.fake_provider import (
    CHUNK_OBJECT_TYPE,
    HttpResponse,
    ProviderHandler,
    Reply,
    build_error_response,
    build_stream_response,
)
from tests.tiny_model import write_tiny_model
from tools import TOOLS

CALLS = [("ascii", {"text": "hi"}), ("ascii", {"text": "ho"})]
WRITE_CALL = ("write_file", {"path": "a", "content": "x"})
THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}


def run_conversation(spec, on_text=None):
    messages = [{"role": "user", "content": "hi"}]
    model = enable_streaming(connect(spec), on_text) if on_text else connect(spec)
    run(messages, model, TOOLS)
    return messages


def build_chat_stream(deltas, finish_reason="stop"):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
    return build_stream_response(
        [{"object": CHUNK_OBJECT_TYPE, "choices": [choice]} for choice in choices]
    )


def build_call_delta(call_id, **fields):
    function = {"name": "ascii", "arguments": '{"text": "no"}'}
    call = {"id": call_id, "type": "function", "function": function}
    return {"tool_calls": [call | fields]}


def build_truncated_stream(server, last_events=()):
    """Return a script entry that streams a call, but not the event that finishes it."""

    def respond(request):
        response = server.serialize_reply(Reply(calls=[WRITE_CALL]), request)
        events = response.body.split(b"data:")
        body = b"data:".join(events[: -2 if request.provider == "chat" else -1])
        return HttpResponse(
            200, body + build_stream_response(last_events).body, response.headers
        )

    return respond


def test_streamed_conversation_equals_non_streamed_conversation(server, spec):
    deltas, conversations = [], []
    for on_text in None, deltas.append:
        server.reply_numbers = iter([1, 2])
        server.script += [Reply("Drawing them now.", CALLS), "Both are drawn\u2028🙂"]
        conversations.append(run_conversation(spec, on_text))
    assert conversations[0] == conversations[1]
    assert "".join(deltas) == "Drawing them now.Both are drawn\u2028🙂"
    assert len(deltas) > 5


def test_text_is_shown_before_the_last_event(server, spec):
    text_shown, wait_results = threading.Event(), []

    class BlockingHandler(ProviderHandler):
        def write_response(self, status, body, headers):
            index = body.rindex(b"data:")
            headers = headers | {"content-length": len(body)}
            super().write_response(status, body[:index], headers)
            wait_results.append(text_shown.wait(10))
            self.wfile.write(body[index:])

    server.RequestHandlerClass = BlockingHandler
    server.script.append("A reply")
    run_conversation(spec, lambda text: text and text_shown.set())
    assert wait_results == [True]


def test_local_model_streams():
    pytest.importorskip("xllamacpp")
    write_tiny_model(Path("tiny.gguf"))
    deltas = []
    assert run_conversation("local:tiny.gguf", deltas.append)[-1]["content"] == "ok"
    assert list(filter(None, deltas)) == ["o", "k"]


def test_call_in_a_truncated_stream_is_not_executed(server, spec, workspace):
    server.script += [
        build_truncated_stream(server),
        build_error_response(400, "Second failure"),
    ]
    with pytest.raises(ModelError, match="Second failure"):
        run_conversation(spec, len)
    assert not (workspace / "a").exists()


def test_call_at_the_token_limit_is_not_executed(server, spec, workspace):
    server.script.append(Reply(calls=[WRITE_CALL], is_truncated=True))
    with pytest.raises(ModelError, match="did not finish"):
        run_conversation(spec, len)
    assert not (workspace / "a").exists()


ERROR = {"code": 500, "message": "Overloaded"}


@pytest.mark.parametrize(
    ("provider", "event"),
    [
        ("openai", {"error": ERROR}),
        ("openai", {"type": "error", **ERROR}),
        ("openai", {"type": "response.failed", "response": {"error": ERROR}}),
        ("chat", {"error": ERROR}),
        ("chat", {"error": "Overloaded"}),
        ("gemini", {"error": ERROR}),
        ("gemini", {"error": ERROR | {"code": 400}}),
    ],
)
def test_error_event_shows_the_server_message(
    server, run_agent, workspace, provider, event
):
    server.script.append(build_truncated_stream(server, [event]))
    result = run_agent("go", f"--model={provider}:m", main=run_lesson)
    assert result.status == 1 and "Overloaded" in result.err
    assert "Traceback" not in result.err and not (workspace / "a").exists()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "response",
    [
        build_chat_stream([build_call_delta("a"), build_call_delta("b")]),
        build_chat_stream([build_call_delta(name, index=0) for name in "ab"]),
        build_chat_stream([{"content": "No finish reason"}], finish_reason=None),
        build_error_response(400, "stream_options is not allowed"),
    ],
)
def test_unusable_stream_turns_streaming_off(server, response):
    server.script += [response, Reply(calls=CALLS), "done"]
    messages = run_conversation("chat:m", len)
    assert [call["arguments"]["text"] for call in messages[1]["calls"]] == ["hi", "ho"]
    is_streamed = ["stream" in request.body for request in server.requests]
    assert is_streamed == [True, False, False]


def test_dropped_connection_falls_back(server, spec):
    def drop_connection(request):
        response = build_truncated_stream(server)(request)
        response.headers |= {"content-length": 100_000, "connection": "close"}
        return response

    server.script += [drop_connection, "done"]
    assert run_conversation(spec, len)[-1]["content"] == "done"


def test_server_that_ignores_the_stream_flag_falls_back(server, spec):
    def respond_without_streaming(request):
        request.body.pop("stream", None)
        request.path = request.path.replace("stream", "")
        return "done"

    server.script += [respond_without_streaming] * 2
    assert run_conversation(spec, len)[-1]["content"] == "done"


def test_original_model_does_not_stream(server, spec):
    model, deltas = connect(spec), []
    enable_streaming(model, deltas.append)
    server.script.append("complete")
    assert run([{"role": "user", "content": "hi"}], model, {}) == "complete"
    assert deltas == []


@pytest.mark.parametrize(
    "contents",
    [
        [[THINKING_PART, {"type": "text", "text": "Hello"}]],
        [[THINKING_PART], [THINKING_PART], "Hel", "lo"],
        ["", [THINKING_PART, {"type": "text", "text": "Hel"}], "lo"],
    ],
)
def test_only_the_text_parts_of_a_delta_are_shown(server, contents):
    server.script.append(build_chat_stream([{"content": item} for item in contents]))
    deltas = []
    assert run_conversation("chat:m", deltas.append)[-1]["content"] == "Hello"
    assert "".join(deltas) == "Hello"


def test_step_is_shown_once_for_the_human_model(run_agent):
    typed = 'go\nascii("hi")\nDrawn\n'
    result = run_agent("--model=human", typed=typed, main=run_lesson)
    assert result.out == "Drawn\n" and result.err.count("tool | ") == 1


def test_pipe_gets_the_answer_once(server, run_agent):
    server.script += [Reply("Drawing.", CALLS), "Drawn"]
    result = run_agent("go", main=run_lesson)
    assert result.out == "Drawn\n" and result.err.count("Drawing.") == 1


def test_streamed_text_replaces_the_status_line(server, spawn_terminal):
    server.script.append("Hi")
    child = spawn_terminal("-m", "lessons.streaming", "go")
    child.expect_exact("waiting...\r" + " " * 10 + "\b" * 10 + "Hi")
    assert b"Hi" not in child.read() and child.wait() == 0
