import os
import random

import pytest

from lessons.helpers.messages import build_reply
from lessons.helpers.streams import StreamPrinter
from simple_agent import ModelError, sanitize_output
from tests.fake_provider import CHUNK_OBJECT_TYPE, build_stream_response
from tests.lessons.test_streaming import (
    build_call_delta,
    build_chat_stream,
    run_conversation,
)

API_KEY = "sk-dummy-0123456789"


def print_deltas(deltas, error=None):
    os.environ["TEST_API_KEY"] = API_KEY
    printer = StreamPrinter()

    def ask(messages, schemas):
        for delta in deltas:
            printer.write(delta)
        if error:
            raise error
        return build_reply("".join(deltas))

    printer.wrap_model(ask)([], [])
    return printer


def test_output_does_not_depend_on_delta_boundaries(capsys):
    fragments = [API_KEY, "sk-", "s", "\r\n", "\r", "\x1b[2J", " ", "é漢", "9"]
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(fragments, k=8))
        indexes = sorted(rng.choices(range(len(text)), k=rng.randrange(20)))
        bounds = zip([0, *indexes], [*indexes, None], strict=True)
        print_deltas([text[start:end] for start, end in bounds])
        assert capsys.readouterr().err == sanitize_output(text) + "\n"


def test_interrupt_inside_a_key_does_not_print_its_prefix(capsys):
    with pytest.raises(KeyboardInterrupt):
        print_deltas(["It is ", API_KEY[:-1]], KeyboardInterrupt())
    assert capsys.readouterr().err == "It is [redacted API key]\n"


def test_replaced_answer_does_not_count_as_printed():
    printer = print_deltas(["<think>41?</think>", "42\n"])
    assert printer.has_printed(build_reply("42"))
    assert not printer.has_printed(build_reply("41"))


def test_reasoning_details_are_resent_as_in_a_non_streamed_reply(server):
    labels = {"format": "v1", "index": 0}
    text = {"type": "reasoning.text", **labels}
    encrypted = {"type": "reasoning.encrypted", "data": "x", **labels}
    details = [text | {"text": "H"}, text | {"text": "m", "signature": "s"}, encrypted]
    deltas = [{"reasoning_details": [detail]} for detail in details]
    deltas.append(build_call_delta("a", index=0))
    server.script += [build_chat_stream(deltas), "done"]
    run_conversation("chat:m", len)
    resent_details = server.requests[1].history[1]["reasoning_details"]
    assert resent_details == [text | {"text": "Hm", "signature": "s"}, encrypted]


def test_chunks_without_a_delta_lose_neither_usage_nor_finish_reason(server):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    text_chunk = {
        "object": CHUNK_OBJECT_TYPE,
        "choices": [{"index": 0, "delta": {"content": "a"}}],
    }

    def build_stream(finish_reason):
        last_choice = {"index": 0, "finish_reason": finish_reason}
        filter_chunk = {"object": "", "choices": []}  # as Azure sends
        last_chunk = {
            "object": CHUNK_OBJECT_TYPE,
            "choices": [last_choice],
            "usage": usage,
        }
        return build_stream_response(
            [filter_chunk, text_chunk, last_chunk, filter_chunk]
        )

    server.script += [build_stream("stop"), build_stream("length")]
    assert run_conversation("chat:m", len)[-1]["usage"] == usage
    with pytest.raises(ModelError, match="did not finish"):
        run_conversation("chat:m", len)


@pytest.mark.parametrize(
    "chunk",
    [
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"candidates": [{"finishReason": "SAFETY"}]},
    ],
)
def test_blocked_gemini_stream_reports_the_reason(server, chunk):
    server.script.append(build_stream_response([chunk]))
    with pytest.raises(ModelError, match="SAFETY"):
        run_conversation("gemini:m", len)
