"""Constrained decoding: a JSON Schema limits each reply to one call or one answer.

    python -m lessons.constrained_decoding --model local "What is in AGENTS.md?"

    tool schemas -> one JSON Schema -> a grammar -> {"name": ..., "arguments": ...}

At each token, the server masks every choice that would violate the schema. So even a
small model cannot write a malformed call, though it can still choose the wrong one.
--wire shows the schema. With --model human, type the JSON yourself:

    {"name": "ascii", "arguments": {"text": "hi"}}
    {"name": "final answer", "arguments": {"text": "Done"}}
"""

import functools
import json
import sys
from collections.abc import Callable
from contextlib import suppress

import pydantic_core

import simple_agent as agent
from lessons.helpers.messages import (
    build_reply,
    enforce_role_alternation,
    get_http_status,
)
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import Json, Message, Model

ChatModel = Callable[..., Message]  # a model that also accepts response_format=
PROMPT = 'Each reply is one call, {"name": ..., "arguments": {...}}. The tools are:'
REJECTION_STATUSES = (400, 422, 500, 501)
ANSWER = "final answer"  # An answer is a call too. No real tool's name has a space.


class SchemaError(Exception):
    """The server rejected the schema, or the reply violates it."""


def give_answer(text: str) -> None:  # It is never called. Only its schema is used.
    """Reply to the user. Use it when the task is done, or needs no tool."""


def build_response_format(schemas: list[Json]) -> Json:
    """Return a response_format that admits one call to any one of `schemas`."""
    union: Json = {"anyOf": [], "$defs": {}}
    for schema in schemas:
        fields = {"name": {"const": schema["name"]}, "arguments": schema["parameters"]}
        rules = {"required": list(fields), "additionalProperties": False}
        union["anyOf"].append({"type": "object", "properties": fields, **rules})
        union["$defs"] |= schema["parameters"].get("$defs", {})  # for each $ref
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": union}}


def ask_constrained(
    model: ChatModel, messages: list[Message], schemas: list[Json]
) -> Message:
    """Return the model's reply. Raise SchemaError if the schema is not enforced."""
    tool_names = [schema["name"] for schema in schemas]
    schemas = [agent.describe(ANSWER, give_answer), *schemas]
    # response_format only masks tokens. The model reads about the tools in the prompt.
    prompt = {"role": "system", "content": f"{PROMPT} {json.dumps(schemas)}"}
    request = [*map(convert_to_text, messages), prompt]
    model = functools.partial(model, response_format=build_response_format(schemas))
    try:
        reply = enforce_role_alternation(model)(request, [])
    except Exception as error:
        if get_http_status(error) in REJECTION_STATUSES:
            raise SchemaError(str(error)) from error
        raise

    # LM Studio returns a reasoning model's constrained output in reasoning_content.
    text = reply["content"].strip() or reply.get("raw", {}).get("reasoning_content")
    return parse_reply(text or "", tool_names) | {"usage": reply.get("usage", {})}


def parse_reply(text: str, tool_names: list[str]) -> Message:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"The reply is not valid JSON: {error}") from None
    match value:
        case {"name": name, "arguments": {"text": str(answer)}} if name == ANSWER:
            return build_reply(answer)
        case {"name": name, "arguments": dict(arguments)} if name in tool_names:
            return build_reply(calls=[agent.build_tool_call(None, name, arguments)])
    names = ", ".join([ANSWER, *tool_names])
    raise SchemaError(f'Expected the "name" and "arguments" of one of: {names}')


def convert_to_text(message: Message) -> Message:
    """Rewrite an earlier reply or result in the format that the model now uses."""
    if message["role"] == "tool":
        text = f"<tool_response>\n{message['content']}\n</tool_response>"
        return {"role": "user", "content": text}
    if message["role"] != "assistant":
        return message
    answer = {"name": ANSWER, "arguments": {"text": message["content"]}}
    lines = []
    for call in message.get("calls") or [answer]:
        fields = {"name": call["name"], "arguments": call["arguments"]}
        lines.append(json.dumps(fields, ensure_ascii=False))
    return build_reply("\n".join(lines))


def constrain_replies(model: ChatModel) -> Model:
    """Wrap `model`. If its server does not enforce the schema, use native calls."""
    is_schema_supported = True

    def ask_with_fallback(messages: list[Message], schemas: list[Json]) -> Message:
        nonlocal is_schema_supported
        if not is_schema_supported or not schemas:
            return model(messages, schemas)
        with suppress(SchemaError):
            return ask_constrained(model, messages, schemas)
        reply = model(messages, schemas)  # If this raises, the schema was not at fault.
        agent.note("schema", "It was rejected or ignored. Using native tool calls.")
        is_schema_supported = False
        return reply

    return ask_with_fallback


def ask_human_until_valid(messages: list[Message], schemas: list[Json]) -> Message:
    """Nothing masks a person's tokens, so an invalid line is typed again."""

    def ask_human(messages: list[Message], schemas: list[Json], **_: Json) -> Message:
        return agent.ask_human(messages, schemas)  # It takes no response_format.

    while True:
        try:
            return ask_constrained(ask_human, messages, schemas)
        except SchemaError as error:
            agent.note("refused", str(error))


def connect_constrained(spec: str) -> Model:
    model = agent.connect(spec)
    if spec.partition(":")[0] in agent.HOSTED_PROVIDERS:
        agent.note("schema", "It is not sent to hosted APIs. Using native tool calls.")
        return model
    return ask_human_until_valid if spec == "human" else constrain_replies(model)


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = agent.configure_process(argv, PARSER)
    return agent.main(connect=connect_constrained, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
