"""Build and inspect messages and calls. simple_agent.py's docstring has the shapes."""

import itertools
from typing import Any, NamedTuple

from simple_agent import (
    ErrorText,
    Json,
    Message,
    Model,
    Tool,
    call_function,
    convert_to_json_value,
    serialize_result,
    system_message,
    validate_arguments,
)
from tools import TOOLS, ResultText

Tools = dict[str, Tool]

# fmt: off
READ_ONLY_TOOL_NAMES = {
    "read_file", "list_files", "curl", "ping", "ascii",
    "search", "read_lines", "web_search", "read_page", "load_skill",
}
# fmt: on

# Each API has its own names for the fields of a reply's "usage".
INPUT_TOKEN_FIELDS = ("input_tokens", "prompt_tokens", "prompt_token_count")
OUTPUT_TOKEN_FIELDS = (
    "output_tokens",
    "completion_tokens",
    "candidates_token_count",
    "thoughts_token_count",
)


class TokenCount(NamedTuple):
    input: int
    output: int


class ToolOutput(NamedTuple):
    text: str  # for a model to read
    value: Any  # for a program to use: JSON data, with no footer or page limit


def call_tool(tool: Tool, arguments: Json) -> ToolOutput:
    """Unlike dispatch(), keep the whole value, and raise if the call fails."""
    output = call_function(tool, validate_arguments(tool, arguments))
    if isinstance(output, ErrorText):
        raise ValueError(output)
    if isinstance(output, ResultText):
        if output.value is None:
            raise ValueError(output)
        return ToolOutput(output, output.value)
    value = convert_to_json_value(output)
    return ToolOutput(serialize_result(value), value)


def build_conversation(instructions: str = "") -> list[Message]:
    """Return a new list, whose system prompt is the default one plus `instructions`.

    The prompt names the workspace's files, so call configure_process() first.
    """
    default_prompt = system_message(TOOLS)["content"]
    return [{"role": "system", "content": f"{default_prompt}\n{instructions}".strip()}]


def build_reply(text: str = "", calls: list[Json] | None = None) -> Message:
    return {"role": "assistant", "content": text, "calls": calls or []}


def build_feedback_message(text: str) -> Message:
    """Build a user message that a program sends, to make the model continue a task."""
    return {"role": "user", "content": text, "is_feedback": True}


def is_user_input(message: Message) -> bool:
    return message["role"] == "user" and not message.get("is_feedback")


def get_current_turn(messages: list[Message]) -> list[Message]:
    """Return the messages after the last one that the user typed."""
    for index, message in reversed(list(enumerate(messages))):
        if is_user_input(message):
            return messages[index + 1 :]
    return messages


def find_task_indexes(messages: list[Message]) -> list[int]:
    """Find what the user has typed since their last answer. It stays word for word."""
    indexes: list[int] = []
    for index, (previous, message) in enumerate(itertools.pairwise([{}, *messages])):
        if is_user_input(message):
            if previous.get("calls") == []:
                indexes = []
            indexes.append(index)
    return indexes


def count_tokens(reply: Message) -> TokenCount:
    usage = reply.get("usage") or {}
    return TokenCount(
        input=sum(usage.get(field) or 0 for field in INPUT_TOKEN_FIELDS),
        output=sum(usage.get(field) or 0 for field in OUTPUT_TOKEN_FIELDS),
    )


def sum_usage(*replies: Message) -> Json:
    """Return one "usage" value that covers all of `replies`."""
    counts = [count_tokens(reply) for reply in replies]
    return {
        "input_tokens": sum(count.input for count in counts),
        "output_tokens": sum(count.output for count in counts),
    }


def get_dialogue(messages: list[Message]) -> list[Message]:
    """Return every message but the system messages."""
    return [message for message in messages if message["role"] != "system"]


def join_system_messages(messages: list[Message]) -> str:
    texts = [message["content"] for message in messages if message["role"] == "system"]
    return "\n\n".join(texts)


def enforce_role_alternation(model: Model) -> Model:
    """Wrap `model`, so that it gets one system message and then alternating roles.

    Some servers require that order, and a lesson that adds messages can break it.
    """

    def ask_with_alternation(messages: list[Message], schemas: list[Json]) -> Message:
        system_prompt = join_system_messages(messages)
        request = (
            [{"role": "system", "content": system_prompt}] if system_prompt else []
        )
        for message in get_dialogue(messages):
            roles = (request[-1]["role"] if request else None, message["role"])
            if roles == ("user", "user"):
                merged_text = f"{request.pop()['content']}\n\n{message['content']}"
                message = {"role": "user", "content": merged_text}
            elif roles == ("tool", "user"):
                request.append(build_reply("(I was interrupted.)"))
            elif roles == ("assistant", "assistant"):
                request.append({"role": "user", "content": "Go on."})
            request.append(message)
        return model(request, schemas)

    return ask_with_alternation


def get_http_status(error: BaseException | None) -> int | None:
    """Return the status with which a server rejected a request, if it did."""
    return getattr(getattr(error, "response", None), "status_code", None)
