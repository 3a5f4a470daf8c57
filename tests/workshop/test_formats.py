"""Each API's requests, as a learner's agent might build them."""

import pytest

from workshop.formats import find_api
from workshop.validation import InvalidRequestError, validate_tool_results

PATH_BY_API = {
    "chat": "/v1/chat/completions",
    "openai": "/v1/responses",
    "gemini": "/v1beta/models/test:generateContent",
}
FUNCTION = {"name": "roll", "arguments": "{}"}
USER = {"role": "user", "content": "Go"}
GEMINI_USER = {"role": "user", "parts": [{"text": "Go"}]}


def build_chat_body(call_ids, result_ids, output="1"):
    calls = [{"id": call_id, "function": FUNCTION} for call_id in call_ids]
    replies = [{"role": "assistant", "content": None, "tool_calls": calls}]
    results = [
        {"role": "tool", "tool_call_id": result_id, "content": output}
        for result_id in result_ids
    ]
    return {"messages": [USER, *(replies if calls else []), *results]}


def build_openai_body(call_ids, result_ids, output="1"):
    calls = [
        {"type": "function_call", "call_id": call_id, **FUNCTION}
        for call_id in call_ids
    ]
    results = [
        {"type": "function_call_output", "call_id": result_id, "output": output}
        for result_id in result_ids
    ]
    return {"input": [USER, *calls, *results]}


def build_gemini_body(call_ids, result_ids, name="roll", role="user"):
    calls = [{"functionCall": {"id": call_id, "name": "roll"}} for call_id in call_ids]
    results = [
        {"functionResponse": {"id": result_id, "name": name, "response": {"n": 1}}}
        for result_id in result_ids
    ]
    turns = [{"role": "model", "parts": calls}, {"role": role, "parts": results}]
    return {"contents": [GEMINI_USER, *(turn for turn in turns if turn["parts"])]}


BUILDER_BY_API = {
    "chat": build_chat_body,
    "openai": build_openai_body,
    "gemini": build_gemini_body,
}


def parse_and_validate(api_name, body):
    api = find_api(PATH_BY_API[api_name])
    messages, _ = api.parse_request(body)
    validate_tool_results(messages, api.id_field)
    return messages


@pytest.mark.parametrize("api_name", PATH_BY_API)
def test_results_in_any_order_are_accepted(api_name):
    messages = parse_and_validate(api_name, BUILDER_BY_API[api_name]("ab", "ba"))
    results = [(message["id"], message["name"]) for message in messages[2:]]
    assert results == [("b", "roll"), ("a", "roll")]


@pytest.mark.parametrize("api_name", PATH_BY_API)
@pytest.mark.parametrize(
    ("call_ids", "result_ids", "expected_error"),
    [
        ("", "a", "{field}='a' has no call directly before it"),
        ("a", "", "id 'a' has no result"),
        ("ab", "a", "id 'b' has no result"),
        ("a", "x", "{field}='x' matches no call.*'a'"),
        ("a", [None], "has no {field}.*'a'"),
        ("a", [""], "has no {field}.*'a'"),
        ("ab", "aa", "{field}='a' is the second"),
    ],
)
def test_unpaired_call_or_result_is_rejected(
    api_name, call_ids, result_ids, expected_error
):
    field = {"chat": "tool_call_id", "openai": "call_id", "gemini": "id"}[api_name]
    with pytest.raises(InvalidRequestError, match=expected_error.format(field=field)):
        parse_and_validate(api_name, BUILDER_BY_API[api_name](call_ids, result_ids))


@pytest.mark.parametrize("api_name", ["chat", "openai"])
def test_call_with_no_id_is_rejected(api_name):
    with pytest.raises(InvalidRequestError, match=r"roll\(\) has no id"):
        parse_and_validate(api_name, BUILDER_BY_API[api_name]([None], [None]))


@pytest.mark.parametrize("api_name", ["chat", "openai"])
@pytest.mark.parametrize("output", [4, None, {"n": 4}, [4]])
def test_result_that_is_not_a_string_is_rejected(api_name, output):
    with pytest.raises(InvalidRequestError, match="must be a string"):
        parse_and_validate(api_name, BUILDER_BY_API[api_name]("a", "a", output))


def test_responses_reply_may_have_text_after_its_call():
    body = build_openai_body("a", "a")
    body["input"].insert(2, {"role": "assistant", "content": [{"text": "Rolling."}]})
    assert parse_and_validate("openai", body)[1]["content"] == "Rolling."


def test_responses_request_cannot_refer_to_a_stored_response():
    with pytest.raises(InvalidRequestError, match="stores nothing"):
        parse_and_validate("openai", {"input": "Go", "previous_response_id": "a"})


def test_gemini_pairs_calls_that_have_no_id_by_position():
    body = build_gemini_body([None, None], [None, None])
    _, reply, *results = parse_and_validate("gemini", body)
    assert [call["id"] for call in reply["calls"]] == [
        result["id"] for result in results
    ]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [({"name": "fly"}, "Copy the name"), ({"role": "tool"}, "have the role 'user'")],
)
def test_gemini_rejects_a_wrong_name_or_role(options, expected_error):
    with pytest.raises(InvalidRequestError, match=expected_error):
        parse_and_validate("gemini", build_gemini_body("a", "a", **options))


def test_gemini_rejects_results_in_separate_turns():
    body = build_gemini_body("ab", "a")
    body["contents"].append(build_gemini_body("", "b")["contents"][-1])
    with pytest.raises(InvalidRequestError, match="one turn"):
        parse_and_validate("gemini", body)
