import random

import pytest

from tests import fake_provider
from workshop.validation import InvalidRequestError, validate_tool_results

USER = {"role": "user", "content": "Go"}


def build_reply(*call_ids):
    calls = [{"id": call_id, "name": "roll", "arguments": {}} for call_id in call_ids]
    return {"role": "assistant", "content": "", "calls": calls}


def build_result(call_id):
    return {"role": "tool", "content": "1", "id": call_id, "name": "roll"}


def is_accepted(validate, argument):
    try:
        validate(argument)
    except InvalidRequestError, fake_provider.InvalidRequestError:
        return False
    return True


def test_error_names_the_field_and_both_ids():
    with pytest.raises(InvalidRequestError, match=r"call_id='x'.*have: 'a', 'b'"):
        validate_tool_results([build_reply("a", "b"), build_result("x")], "call_id")


def test_result_for_an_earlier_reply_is_rejected():
    messages = [build_reply("a"), build_result("a"), USER, build_result("a")]
    with pytest.raises(InvalidRequestError, match="no call directly before"):
        validate_tool_results(messages)


def test_random_histories_get_the_same_verdict_as_from_the_fake_provider():
    choices = [USER, *map(build_result, ["a", "b", None])]
    choices += [build_reply(*ids) for ids in ("", "a", "ab", "aa", [None])]
    generator = random.Random(0)
    verdicts = set()
    for _ in range(5000):
        messages = generator.choices(choices, k=generator.randrange(1, 6))
        events = []
        for message in messages:
            is_result = message["role"] == "tool"
            events.append(("result", message["id"]) if is_result else ("text", None))
            events += [("call", call["id"]) for call in message.get("calls", [])]
        expected = is_accepted(fake_provider.validate_call_pairing, events)
        assert is_accepted(validate_tool_results, messages) == expected, messages
        verdicts.add(expected)
    assert verdicts == {True, False}
