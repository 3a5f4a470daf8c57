"""Wrappers for the `read` and `show` parameters of main()."""

import argparse
from collections.abc import Callable, Mapping

from lessons.helpers.messages import Tools
from simple_agent import Message, is_answer, is_verbose, note
from tools import CONTEXT

Read = Callable[[str], str]  # from a prompt to the line that the user typed
Show = Callable[[Message], None]
Run = Callable[..., str]  # a function with the parameters of run()


def add_commands(read: Read, commands: Mapping[str, Callable[[str], str]]) -> Read:
    """Add slash commands. A handler takes the rest of the line and returns a note."""

    def read_with_commands(prompt: str) -> str:
        line = read(prompt)
        name, _, argument = line.strip().partition(" ")
        if name == "/help":
            for command, handler in commands.items():
                note("help", f"{command:<8} {handler.__doc__}")
        if name not in commands:
            return line

        try:
            note(name, commands[name](argument.strip()))
        except (ValueError, OSError, RuntimeError) as error:
            note("error", str(error))
        return ""

    return read_with_commands


def track_private_sources(read: Read, messages: list[Message]) -> Read:
    """Record each message's "private_source" in the context, before every turn.

    /reset clears the context but keeps system messages, which may hold private data.
    """

    def record_sources() -> None:
        for message in messages:
            if "private_source" in message:
                CONTEXT.get().private_sources.add(message["private_source"])

    def read_and_record(prompt: str) -> str:
        line = read(prompt)
        record_sources()
        return line

    record_sources()  # A task on the command line runs with no call of read().
    return read_and_record


def hide_answers(show: Show) -> Show:
    """Show calls and results only. The caller shows an answer once it is validated."""

    def show_step(message: Message) -> None:
        if not is_answer(message):
            show(message)

    return show_step


def hide_steps_for_human(show: Show, args: argparse.Namespace) -> Show:
    """Show only answers while the model is `human`, as ask_human() prints the steps."""

    def show_once(message: Message) -> None:
        if is_answer(message) or args.model != "human":
            show(message)

    return show_once


def show_as_note(message: Message) -> None:
    note(message["role"], message["content"])


def hide_self_displayed(
    show: Show, tools: Tools, show_text: Show = show_as_note
) -> Show:
    """Omit the calls and results of a tool that prints them itself, as shell does.

    A reply with no calls left would pass for an answer, so it goes to `show_text`.
    """

    def is_self_displaying(tool_name: str) -> bool:
        return getattr(tools.get(tool_name), "is_self_displaying", False)

    def show_remainder(message: Message) -> None:
        calls = message.get("calls", [])
        other_calls = [call for call in calls if not is_self_displaying(call["name"])]
        if is_verbose() or message.get("is_error"):
            show(message)
        elif message["role"] == "tool":
            if not is_self_displaying(message["name"]):
                show(message)
        elif other_calls or not calls:
            show(message | {"calls": other_calls})
        elif message["content"]:
            show_text(message)

    return show_remainder
