import copy
import json
import random
from pathlib import Path

import pytest

from lessons.helpers.conversation_store import (
    parse_conversation,
    read_conversation,
    write_conversation,
)
from lessons.helpers.messages import enforce_role_alternation
from simple_agent import connect

# Format 1, as released. Every later release must load it.
FORMAT_1_MESSAGES = [
    {"simple_agent_format": 1, "role": "system", "content": "Be brief."},
    {"role": "user", "content": "I am Zoë"},
    {
        "role": "assistant",
        "content": "",
        "calls": [{"id": "1", "name": "ping", "arguments": {}}],
    },
    {"role": "tool", "content": "pong", "id": "1", "name": "ping"},
    {"role": "assistant", "content": "Hello", "calls": []},
]


def test_format_1_is_read_and_written_whole():
    messages = parse_conversation(json.dumps(FORMAT_1_MESSAGES))
    write_conversation(Path("a.json"), messages)
    assert json.loads(Path("a.json").read_text("utf-8")) == FORMAT_1_MESSAGES
    assert read_conversation(Path("a.json")) == messages


def test_failure_is_not_inferred_from_a_results_text():
    messages = copy.deepcopy(FORMAT_1_MESSAGES)
    messages[3]["content"] = "Error: the first line of a log"
    assert "is_error" not in parse_conversation(json.dumps(messages))[3]


@pytest.mark.parametrize(
    "arguments", ["{not JSON", [1], None, {"a": {"b": [1.5, "c"]}}]
)
def test_any_json_arguments_are_kept(arguments):
    messages = copy.deepcopy(FORMAT_1_MESSAGES)
    messages[2]["calls"][0]["arguments"] = arguments
    assert parse_conversation(json.dumps(messages))[2] == messages[2]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("id", " "),
        ("name", "a b"),
        ("name", "a\n"),
        ("arguments", {"a": [float("nan")]}),
    ],
)
def test_invalid_call_is_rejected(field, value):
    messages = copy.deepcopy(FORMAT_1_MESSAGES)
    messages[2]["calls"][0][field] = value
    with pytest.raises(ValueError, match=f"message 3: calls: 0: {field}"):
        parse_conversation(json.dumps(messages))


def test_every_accepted_file_can_be_sent(server, spec):
    rng, model = random.Random(0), enforce_role_alternation(connect(spec))
    for _ in range(150):
        mutated_messages = copy.deepcopy(FORMAT_1_MESSAGES)
        target = rng.choice([*mutated_messages, mutated_messages[2]["calls"][0]])
        invalid_values = [
            None,
            "",
            " ",
            1,
            [],
            {},
            [1],
            "user",
            "system",
            "assistant",
            "a b",
            "\ud800",
        ]
        target[rng.choice([*target, "raw", "calls"])] = rng.choice(invalid_values)
        if rng.random() < 0.3:
            mutated_messages.insert(
                rng.randrange(5), mutated_messages.pop(rng.randrange(5))
            )
        try:
            messages = parse_conversation(json.dumps(mutated_messages))
        except ValueError:
            continue
        server.script.append("ok")
        assert model([*messages, FORMAT_1_MESSAGES[1]], [])["content"] == "ok"
    assert server.requests
