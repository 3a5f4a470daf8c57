import copy
import itertools
import random

import pytest

from lessons.helpers.messages import (
    build_conversation,
    build_feedback_message,
    build_reply,
    call_tool,
    count_tokens,
    enforce_role_alternation,
    find_task_indexes,
    get_current_turn,
    get_dialogue,
    get_http_status,
    join_system_messages,
    sum_usage,
)
from simple_agent import SYSTEM_PROMPT, ErrorText, ModelError, ask, connect
from tests.agent.helpers import ScriptedModel, get_contents, start_conversation
from tests.fake_provider import build_error_response
from tools import ResultText


def build_messages(*roles):
    """Build one message for each role. Its content is its index, such as <0>."""
    return [{"role": role, "content": f"<{index}>"} for index, role in enumerate(roles)]


def send_with_alternation(messages):
    """Return the messages that the wrapped model receives."""
    model = ScriptedModel("done")
    assert enforce_role_alternation(model)(messages, [])["content"] == "done"
    return model.sent_messages[0]


def test_instructions_follow_the_default_system_prompt(workspace):
    (workspace / "notes.txt").touch()
    (message,) = build_conversation("Be brief.")
    assert message["role"] == "system"
    assert message["content"].startswith(SYSTEM_PROMPT)
    assert message["content"].endswith("['notes.txt']\nBe brief.")


def test_replies_do_not_share_a_list_of_calls():
    build_reply()["calls"].append({})
    assert build_reply("hi") == {"role": "assistant", "content": "hi", "calls": []}


def test_feedback_message_has_the_stored_format():
    expected = {"role": "user", "content": "Retry.", "is_feedback": True}
    assert build_feedback_message("Retry.") == expected


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}, (7, 3)),
        ({"prompt_tokens": 7, "completion_tokens": 3}, (7, 3)),
        ({"prompt_token_count": 7, "candidates_token_count": 3}, (7, 3)),
        ({"candidates_token_count": 3, "thoughts_token_count": 2}, (0, 5)),
        ({"input_tokens": None}, (0, 0)),
        (None, (0, 0)),
    ],
)
def test_tokens_are_counted_in_each_usage_format(usage, expected):
    assert count_tokens({"usage": usage}) == expected


def test_usage_is_summed_across_formats():
    chat_reply = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    gemini_reply = {"usage": {"prompt_token_count": 1, "thoughts_token_count": 2}}
    usage = sum_usage(chat_reply, gemini_reply, build_reply())
    assert usage == {"input_tokens": 8, "output_tokens": 5}


def test_system_messages_are_separated_from_the_dialogue():
    messages = build_messages("system", "user", "system", "assistant")
    assert get_contents(get_dialogue(messages)) == ["<1>", "<3>"]
    assert join_system_messages(messages) == "<0>\n\n<2>"


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        (["system", "user", "system"], ["<0>\n\n<2>", "<1>"]),
        (["user", "user", "user"], ["<0>\n\n<1>\n\n<2>"]),
        (["tool", "user"], ["<0>", "(I was interrupted.)", "<1>"]),
        (["assistant", "assistant"], ["<0>", "Go on.", "<1>"]),
        (["assistant", "tool", "tool"], ["<0>", "<1>", "<2>"]),
    ],
)
def test_alternation_merges_or_inserts_messages(roles, expected):
    assert get_contents(send_with_alternation(build_messages(*roles))) == expected


def test_random_history_alternates_and_is_not_mutated():
    rng = random.Random(0)
    invalid_pairs = {("user", "user"), ("tool", "user"), ("assistant", "assistant")}
    for _ in range(100):
        roles = rng.choices(["system", "user", "assistant", "tool"], k=8)
        messages = build_messages(*roles)
        original_messages = copy.deepcopy(messages)
        request = send_with_alternation(messages)

        sent_roles = [message["role"] for message in request]
        assert "system" not in sent_roles[1:]
        assert invalid_pairs.isdisjoint(itertools.pairwise(sent_roles))
        assert all(str(request).count(text) == 1 for text in get_contents(messages))
        assert messages == original_messages


def test_http_status_is_read_from_an_sdk_error(server, spec):
    server.script.append(build_error_response(403, "Forbidden"))
    with pytest.raises(ModelError) as exc_info:
        ask(connect(spec), start_conversation(), [])
    assert get_http_status(exc_info.value.__cause__) == 403


@pytest.mark.parametrize("error", [None, ValueError()])
def test_error_without_a_response_has_no_http_status(error):
    assert get_http_status(error) is None


def test_feedback_starts_neither_a_turn_nor_a_task():
    task = {"role": "user", "content": "go"}
    turn = [build_reply("wrong"), build_feedback_message("Retry.")]
    messages = [task, build_reply("done"), task, *turn]
    assert get_current_turn(messages) == turn
    assert find_task_indexes(messages) == [2]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (ResultText("page", value="whole text"), ("page", "whole text")),
        ({"a": (1, 2)}, ('{"a": [1, 2]}', {"a": [1, 2]})),
        (None, ("null", None)),
    ],
)
def test_call_tool_returns_the_text_and_the_value(output, expected):
    assert call_tool(lambda: output, {}) == expected


@pytest.mark.parametrize("output", [ErrorText("failed"), ResultText("failed")])
def test_call_tool_raises_after_a_failure(output):
    with pytest.raises(ValueError, match="^failed$"):
        call_tool(lambda: output, {})
