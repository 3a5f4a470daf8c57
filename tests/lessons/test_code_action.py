import random

import pytest

from lessons import code_action
from lessons.helpers.messages import build_reply
from simple_agent import build_tool_call, connect, describe, run, tool_result
from tests.conftest import list_names
from tools import TOOLS


@pytest.fixture
def run_lesson(run_agent):
    def run_lesson(*argv, **options):
        return run_agent(*argv, main=code_action.run_lesson, **options)

    return run_lesson


def test_code_runs_and_its_output_is_sent_as_text(server, spec, run_lesson):
    server.script += ["Let me see.\n<execute>\nprint(6 * 7)\n</execute>", "It is 42."]
    assert run_lesson("go", "--model", spec).out == "It is 42.\n"
    first, second = server.requests
    assert not first.tools and not second.tools
    assert "read_file(path: str, offset: int = ...)" in first.text
    assert second.history[: len(first.history)] == first.history  # The cache can hit.
    assert "Output:\\n42" in second.text


@pytest.mark.parametrize(
    "answer",
    [
        '```python\nopen("a", "w")\n```',
        '```\n<execute>open("a", "w")</execute>\n```',
        '~~~\n<execute>open("a", "w")</execute>\n~~~',
        'Write `<execute>open("a", "w")</execute>` to run it.',
    ],
)
def test_code_that_is_only_shown_is_not_run(server, run_lesson, workspace, answer):
    server.script.append(answer)
    assert run_lesson("Show me", "--model=chat:m").out == f"{answer}\n"
    assert not list_names(workspace)


def test_text_after_the_first_block_is_discarded(server, run_lesson, workspace):
    blocks = '<execute>print(1)</execute>Output: 2<execute>open("a", "w")</execute>'
    server.script += [blocks, "Done"]
    run_lesson("go", "--model=chat:m")
    assert "Output: 2" not in server.requests[1].text and not list_names(workspace)


def test_closing_tag_may_be_omitted(server, run_lesson):
    server.script += ["<execute>print(6 * 7)", "Done"]
    assert run_lesson("go", "--model=chat:m").out == "Done\n"
    assert "Output:\\n42" in server.requests[1].text


def test_person_can_play_the_model(spawn_terminal):
    terminal = spawn_terminal("-m", "lessons.code_action", "--model=human", "Draw hi")
    terminal.expect_exact("model>")
    terminal.sendline('<execute>print(ascii("hi"))</execute>')
    terminal.expect_exact("| |__ (_)")
    terminal.expect_exact("model>")
    terminal.sendline("There")
    terminal.read()
    assert terminal.wait() == 0


def test_learner_tool_is_described_and_called_from_a_library(server):
    def roll(sides: int) -> dict:
        """Roll a die."""
        return {"value": sides}

    server.script += ['<execute>roll(6)["value"] + 1</execute>', "7"]
    messages = [{"role": "user", "content": "Roll"}]
    model = code_action.use_code_actions(connect("chat:m"))
    assert run(messages, model, code_action.add_code_tool({"roll": roll})) == "7"
    assert "roll(sides: int)  # Roll a die." in server.requests[0].text
    assert messages[2]["content"] == "7"


def test_native_calls_in_a_resumed_conversation_become_code(server):
    calls = [build_tool_call(None, "ascii", {"text": text}) for text in "ab"]
    messages = [{"role": "user", "content": "go"}, build_reply(calls=calls)]
    messages += [tool_result(call, "banner") for call in calls]
    server.script.append("Done")
    schemas = [describe(*item) for item in code_action.add_code_tool(TOOLS).items()]
    code_action.use_code_actions(connect("chat:m"))(messages, schemas)
    _, _, reply, results = server.requests[0].history
    assert "<execute>\nascii(text='b')\n</execute>" in reply["content"]
    assert results["content"].count("banner") == 2


def test_code_survives_a_round_trip_through_text():
    generator = random.Random(0)
    pieces = ["`", "```", "~~~", "\n", "x", " ", "<execute>", "\\", '"', "é"]
    for _ in range(500):
        code = f"a{''.join(generator.choices(pieces, k=12))}b"
        call = build_tool_call(None, "run_code", {"code": code})
        text = code_action.convert_to_text(build_reply(calls=[call]))["content"]
        (parsed_call,) = code_action.parse_reply(build_reply(text))["calls"]
        assert parsed_call["arguments"]["code"].split() == code.split()
