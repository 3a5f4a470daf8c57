"""Code as action (CodeAct): the model calls its tools by writing Python.

    python -m lessons.code_action "How many lines are in each .py file?"

    model:  <execute>print(len(read_file("notes.txt").split()))</execute>
    user:   Output: 42
    model:  It has 42 words.

A tool call in JSON is one action, and all of its result passes through the model. Code
can loop, do exact arithmetic and pass one tool's result to another, all in one step.
The model needs no training for tool calls, since the request is only text.

The loop does not change. There is one more tool, run_code, and a wrapper around the
model that converts between its text and calls of that tool. Only code in <execute> tags
runs, so the model can still show code in Markdown. With --model human, try typing:

    <execute>print(ascii("hi"))</execute>
"""

import re
import sys
import textwrap
from collections.abc import Callable

from lessons.helpers.code_runner import execute_code, format_signature
from lessons.helpers.messages import (
    Tools,
    build_conversation,
    build_reply,
    enforce_role_alternation,
    get_dialogue,
    join_system_messages,
)
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import (
    ErrorText,
    Json,
    Message,
    Model,
    build_tool_call,
    configure_process,
    connect,
    format_call,
    get_arguments,
    main,
)
from tools import TOOLS, ProcessResult

PROMPT = """To act, reply with Python code between <execute> and </execute>.
It runs in the directory that has the user's files, and you get what it prints.
Variables do not last from one reply to the next.
Only the functions below can use the network.
When the task is done, or needs no action, answer in plain words.
To show code without running it, use a Markdown code block.
Your code can use the standard library and these functions:"""

# The first three alternatives consume Markdown code, so a tag in it is not matched.
CODE_PATTERN = re.compile(
    r"```.*?```|~~~.*?~~~|`[^`\n]*`|<execute>(?P<code>.*?)(</execute>|\z)", re.DOTALL
)


def add_code_tool(
    tools: Tools, execute: Callable[[str, Tools], ProcessResult] = execute_code
) -> Tools:
    """Return `tools` plus run_code, whose code can call each of the others."""

    def run_code(code: str) -> str:
        """Run Python code in the sandbox. If it fails, no file is changed."""
        functions = {name: tool for name, tool in tools.items() if name != "run_code"}
        return format_result(execute(code, functions))

    return tools | {"run_code": run_code}


def use_code_actions(model: Model) -> Model:
    """Wrap `model`, so that it gets only text, and its code becomes a run_code call."""
    model = enforce_role_alternation(model)

    def ask_for_code(messages: list[Message], schemas: list[Json]) -> Message:
        if not offers_code_tool(schemas):  # such as a request for a summary
            return model(messages, schemas)
        request = [build_system_message(messages, schemas)]
        request += map(convert_to_text, get_dialogue(messages))
        return parse_reply(model(request, []))

    return ask_for_code


def offers_code_tool(schemas: list[Json]) -> bool:
    return any(schema["name"] == "run_code" for schema in schemas)


def build_system_message(messages: list[Message], schemas: list[Json]) -> Message:
    lines = [join_system_messages(messages), PROMPT]
    for schema in schemas:
        if schema["name"] != "run_code":
            lines.append(format_signature(schema))
    return {"role": "system", "content": "\n".join(lines).strip()}


def convert_to_text(message: Message) -> Message:
    """Rewrite a call or a result in the format that the prompt describes."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"Output:\n{message['content']}"}
    parts = [message["content"]]
    for call in message.get("calls", []):
        is_code = call["name"] == "run_code"
        code = get_arguments(call).get("code") if is_code else format_call(call)
        parts.append(f"<execute>\n{code}\n</execute>")
    return {"role": message["role"], "content": "\n".join(parts).strip()}


def parse_reply(reply: Message) -> Message:
    """Convert the first <execute> block to a call. The text after it is discarded,
    because the model wrote it without having seen the output."""
    for match in CODE_PATTERN.finditer(reply["content"]):
        if match["code"] is not None:
            code = textwrap.dedent(match["code"]).strip()
            call = build_tool_call(None, "run_code", {"code": code})
            text = reply["content"][: match.start()].strip()
            return build_reply(text, [call]) | {"usage": reply.get("usage", {})}
    return reply


def format_result(result: ProcessResult) -> str:
    lines = [result.output.rstrip(), result.limit_error]
    lines += [f"[{note}]" for note in result.notes]
    text = "\n".join(filter(None, lines)) or "Nothing was printed, and no file changed."
    return text if result.is_success else ErrorText(text)


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    return main(
        build_conversation(),
        tools=add_code_tool(TOOLS),
        connect=lambda spec: use_code_actions(connect(spec)),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
