"""Permissions are a wrapper around each tool, and a pause is one around the model.

    python -m lessons.permissions --deny curl --pause 3 "Write a poem to poem.txt"

    a call -> denied? -> allowed, or approved by the user? -> the tool

A prompt can only ask the model to behave. A wrapper intercepts every call, whether the
model makes it or code that the model wrote, so it holds even after a prompt injection.
"""

import argparse
import functools
import os
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

lazy from prompt_toolkit.application import get_app_session
lazy from prompt_toolkit.input.typeahead import clear_typeahead

import simple_agent
import tools
from lessons.helpers.messages import READ_ONLY_TOOL_NAMES, enforce_role_alternation
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import Json, Message, Model, Tool, format_call, main, note
from tools import CONTEXT, TOOLS, approve, is_auto_approved, quote_unprintable_lines

FILE_READING_TOOL_NAMES = {"read_file", "read_lines", "search"}
PROGRAM_TOOL_NAMES = {"run_python", "run_code", "shell"}  # A program can print a file.


@dataclass
class Policy:
    """`deny` overrides `ask`, which overrides `allow`. Any other tool asks."""

    allow: set[str]
    ask: set[str]
    deny: set[str]
    # Tools such as shell, which call approve() for every call. `allow` answers only
    # their questions, so an allowed curl still asks before it could leak private data.
    self_approving_names: Collection[str]

    def wrap_tool(self, name: str, tool: Tool) -> Tool:
        is_allowed = name in self.allow and name not in self.ask

        @functools.wraps(tool)  # It keeps the hints and docstring, and so the schema.
        def call_with_policy(**arguments: Any) -> Any:
            if name in self.deny:
                raise PermissionError(f"the user has denied {name}")
            if is_allowed and name in self.self_approving_names:
                context = replace(CONTEXT.get(), approval_handler=grant_request)
                with CONTEXT.set(context):
                    return tool(**arguments)
            if not is_allowed and name not in self.self_approving_names:
                approve(f"Allow {format_call({'name': name, 'arguments': arguments})}?")
            return tool(**arguments)

        return call_with_policy


def use_extended_approval() -> AbstractContextManager[object]:
    """In this block, the user can also answer "always", or give a reason to refuse."""
    previous_handler = CONTEXT.get().approval_handler
    always_approved_questions = set[str]()

    def ask_user(question: str) -> None:
        if not is_interactive():
            return previous_handler(question)
        if question in always_approved_questions:
            return grant_request(question)

        note("question", quote_unprintable_lines(question))
        answer = read_answer("yes, no, always, or a reason to refuse> ")
        if answer.lower() in ("a", "always"):
            always_approved_questions.add(question)
        elif answer.lower() not in ("y", "yes"):
            raise PermissionError(f"the user refused, and said: {answer or 'no'}")

    return CONTEXT.set(replace(CONTEXT.get(), approval_handler=ask_user))


def wrap_with_pauses(model: Model, interval_steps: int) -> Model:
    """Wrap `model`, so that the user can add guidance every `interval_steps` steps."""
    step_count = 0

    def ask_after_pause(messages: list[Message], schemas: list[Json]) -> Message:
        nonlocal step_count
        step_count = step_count + 1 if messages[-1]["role"] == "tool" else 0
        if 0 < interval_steps <= step_count and not is_auto_approved():
            if not sys.stdin.isatty():
                raise RuntimeError(
                    f"Paused after {step_count} steps, with no terminal."
                )
            if guidance := read_answer("Paused. Press Enter, or type guidance> "):
                messages.append({"role": "user", "content": guidance})
            step_count = 0
        return model(messages, schemas)

    return ask_after_pause


def is_interactive() -> bool:
    return sys.stdin.isatty() and not is_auto_approved()


def grant_request(question: str) -> None:
    """Approve without a prompt, but show what the prompt would have shown."""
    if is_interactive():
        note("allowed", quote_unprintable_lines(question))


def read_answer(prompt: str) -> str:
    """Discard what was typed before `prompt` appeared, and then read a line."""
    simple_agent.clear_status_line()
    tools.discard_pending_input()
    clear_typeahead(get_app_session().input)  # keys that the last prompt read ahead
    return simple_agent.read_line(prompt)


def build_policy(
    args: argparse.Namespace,
    tool_names: Collection[str],
    default_allowed: set[str],
    self_approving_names: Collection[str] = (),
) -> Policy:
    """--allow adds to `default_allowed`, and ALLOW_TOOLS replaces it."""

    def parse_names(*values: str) -> set[str]:
        names = set(" ".join(values).replace(",", " ").split())
        if unknown_names := names.difference(tool_names):  # such as a misspelt --deny
            name = min(unknown_names)
            raise ValueError(f"No tool is called {name}. Try: {', '.join(tool_names)}")
        return names

    allowed = parse_names(os.getenv("ALLOW_TOOLS", "")) or default_allowed
    # Only a flag may allow a self-approving tool. A downloaded .env must not.
    allowed = allowed.difference(self_approving_names) | parse_names(*args.allow)
    ask = extend_reading_rule("--ask", parse_names(*args.ask), tool_names)
    deny = extend_reading_rule("--deny", parse_names(*args.deny), tool_names)
    return Policy(allowed, ask, deny, self_approving_names)


def extend_reading_rule(
    flag: str, names: set[str], tool_names: Collection[str]
) -> set[str]:
    """A rule on one reading tool covers each tool that can return a file's text."""
    if names.isdisjoint(FILE_READING_TOOL_NAMES):
        return names
    readers = (FILE_READING_TOOL_NAMES | PROGRAM_TOOL_NAMES).intersection(tool_names)
    if added_names := sorted(readers - names):
        note("policy", f"{flag} also covers {', '.join(added_names)}")
    return names | readers


def parse_step_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 0 or more steps, but got {text!r}")
    return int(text)


PARSER = create_parser(__doc__)
LIST_OPTIONS: Json = {"action": "append", "default": [], "metavar": "TOOL,TOOL"}
PARSER.add_argument("--allow", help="run these tools without asking", **LIST_OPTIONS)
PARSER.add_argument("--ask", help="ask before each call of these tools", **LIST_OPTIONS)
PARSER.add_argument("--deny", help="refuse every call of these tools", **LIST_OPTIONS)
PARSER.add_argument(
    "--pause",
    type=parse_step_count,
    default=0,
    metavar="N",
    help="ask for guidance every N steps (default: 0, which is never)",
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = simple_agent.configure_process(argv, PARSER)
    policy = build_policy(args, TOOLS, default_allowed=READ_ONLY_TOOL_NAMES)
    wrapped_tools = {name: policy.wrap_tool(name, tool) for name, tool in TOOLS.items()}

    def connect_with_pauses(spec: str) -> Model:
        model = enforce_role_alternation(simple_agent.connect(spec))
        return wrap_with_pauses(model, args.pause)

    with use_extended_approval():
        return main(tools=wrapped_tools, connect=connect_with_pauses, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
