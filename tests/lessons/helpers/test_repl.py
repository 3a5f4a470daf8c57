import argparse

import pytest

from lessons.helpers.messages import build_reply
from lessons.helpers.repl import (
    add_commands,
    hide_answers,
    hide_self_displayed,
    hide_steps_for_human,
    track_private_sources,
)
from tools import CONTEXT

CALL_REPLY = build_reply(calls=[{"id": "1", "name": "list_files", "arguments": {}}])
TOOL_RESULT = {"role": "tool", "content": "(empty)", "id": "1", "name": "list_files"}
ANSWER = build_reply("done")


def echo_argument(argument):
    """Print the argument."""
    return f"<{argument}>"


def read_with_command(line, handler=echo_argument):
    """Return what the REPL receives if the user enters `line`."""
    return add_commands(lambda prompt: line, {"/echo": handler})("you> ")


def test_command_gets_its_argument_and_is_not_forwarded(capsys):
    assert read_with_command(" /echo  two words ") == ""
    assert capsys.readouterr().err == "     /echo | <two words>\n"


@pytest.mark.parametrize("line", ["", "hi /echo", "/echoes", "/reset"])
def test_other_input_is_forwarded_unchanged(line, capsys):
    assert read_with_command(line) == line
    assert capsys.readouterr().err == ""


def test_help_lists_the_commands_and_is_forwarded(capsys):
    assert read_with_command("/help") == "/help"
    assert "/echo    Print the argument." in capsys.readouterr().err


@pytest.mark.parametrize("error_type", [ValueError, OSError, RuntimeError])
def test_handler_error_is_reported(error_type, capsys):
    def raise_error(argument):
        raise error_type("invalid argument")

    assert read_with_command("/echo", raise_error) == ""
    assert capsys.readouterr().err == "     error | invalid argument\n"


def test_private_sources_are_recorded_at_startup_and_after_a_reset():
    messages = [{"role": "system", "content": "", "private_source": "memory"}, ANSWER]
    context = CONTEXT.get()
    read = track_private_sources(lambda prompt: "hi", messages)
    assert context.private_sources == {"memory"}
    context.reset()
    assert read("you> ") == "hi"
    assert context.private_sources == {"memory"}


def test_hide_answers_displays_only_calls_and_results():
    displayed_messages = []
    show = hide_answers(displayed_messages.append)
    for message in CALL_REPLY, TOOL_RESULT, ANSWER:
        show(message)
    assert displayed_messages == [CALL_REPLY, TOOL_RESULT]


def test_steps_are_hidden_only_while_the_model_is_human():
    displayed_messages, args = [], argparse.Namespace(model="human")
    show = hide_steps_for_human(displayed_messages.append, args)
    for message in CALL_REPLY, TOOL_RESULT, ANSWER:
        show(message)
    args.model = "openai"  # The /model command does this.
    show(TOOL_RESULT)
    assert displayed_messages == [ANSWER, TOOL_RESULT]


def test_self_displaying_tool_is_hidden_unless_it_fails(capsys):
    def list_files():
        pass

    list_files.is_self_displaying = True
    error_result = TOOL_RESULT | {"is_error": True}
    displayed_messages = []
    show = hide_self_displayed(displayed_messages.append, {"list_files": list_files})
    for message in CALL_REPLY | {"content": "Hm"}, TOOL_RESULT, error_result, ANSWER:
        show(message)
    assert displayed_messages == [error_result, ANSWER]
    assert capsys.readouterr() == ("", " assistant | Hm\n")
