"""For server.py: parse each API's request, and build its response.

These are the inverse of the adapters in simple_agent.py. A parser repairs no id, so
that validation.py sees what the agent sent.
"""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lessons.helpers.messages import build_reply
from simple_agent import (
    Json,
    Message,
    build_tool_call,
    get_arguments,
    serialize_tool_call,
    tool_result,
)
from workshop.validation import InvalidRequestError

Request = tuple[list[Message], list[Json]]  # the messages, and the tools' schemas


class Api(NamedTuple):
    parse_request: Callable[[Json], Request]
    build_response: Callable[[Message, str], Json]  # (reply, model name) -> body
    id_field: str  # the field of a tool result that holds its call's id


def find_api(path: str) -> Api:
    if path.endswith("/chat/completions"):
        return Api(parse_chat_request, build_chat_response, "tool_call_id")
    if path.endswith("/responses"):
        return Api(parse_openai_request, build_openai_response, "call_id")
    if path.endswith(":generateContent"):
        return Api(parse_gemini_request, build_gemini_response, "id")
    raise InvalidRequestError(f"There is no API at {path}.")


def extract_text(content: Any) -> str:
    """Return the text of `content`, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(part.get("text") or "" for part in content)
    raise InvalidRequestError(
        f"Content must be a string, not {type(content).__name__}. Convert a tool's "
        "return value with str() or json.dumps()."
    )


def parse_schema(tool: Json) -> Json:
    keys = "parameters", "parametersJsonSchema", "parameters_json_schema"
    no_parameters = {"type": "object", "properties": {}}
    parameters = next((tool[key] for key in keys if tool.get(key)), no_parameters)
    description = tool.get("description") or ""
    return {"name": tool["name"], "description": description, "parameters": parameters}


def parse_call(call_id: str | None, function: Json) -> Json:
    call = build_tool_call(call_id, function["name"], function["arguments"])
    return call | {"id": call_id}  # build_tool_call() generates an id if there is none.


def append_text(messages: list[Message], role: str, content: Any) -> None:
    role = "system" if role == "developer" else role  # OpenAI's newer name for it
    if role not in ("system", "user", "assistant"):
        raise InvalidRequestError(f"This API has no role {role!r}.")
    messages.append({"role": role, "content": extract_text(content)})


def get_open_reply(messages: list[Message]) -> Message:
    """Return the last message, after appending an empty reply if it is not a reply."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(build_reply())
    return messages[-1]


def append_result(messages: list[Message], call_id: str | None, content: Any) -> None:
    """Append a tool result. OpenAI's two APIs omit its name, so use the call's."""
    calls = [call for message in messages for call in message.get("calls", [])]
    name_by_id = {call["id"]: call["name"] for call in calls}
    call = {"id": call_id, "name": name_by_id.get(call_id)}
    messages.append(tool_result(call, extract_text(content)))


def parse_chat_request(body: Json) -> Request:
    messages: list[Message] = []
    for item in body["messages"]:
        if item["role"] == "tool":
            append_result(messages, item.get("tool_call_id"), item.get("content"))
            continue
        append_text(messages, item["role"], item.get("content") or "")
        if calls := item.get("tool_calls"):
            messages[-1]["calls"] = [
                parse_call(call.get("id"), call["function"]) for call in calls
            ]
    tools = body.get("tools") or []
    return messages, [parse_schema(tool["function"]) for tool in tools]


def build_chat_response(reply: Message, model_name: str) -> Json:
    message: Json = {"role": "assistant", "content": reply["content"] or None}
    for call in reply["calls"]:
        function = serialize_tool_call(call)
        item = {"id": call["id"], "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(item)
    finish_reason = "tool_calls" if reply["calls"] else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    metadata = {"id": "workshop", "model": model_name, "created": int(time.time())}
    return {"object": "chat.completion", **metadata, "choices": [choice]}


def parse_openai_request(body: Json) -> Request:
    if body.get("previous_response_id"):
        raise InvalidRequestError(
            "This server stores nothing, so it cannot use previous_response_id. "
            "Send the whole conversation as input."
        )
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if body.get("instructions"):
        items = [{"role": "system", "content": body["instructions"]}, *items]

    messages: list[Message] = []
    for (
        item
    ) in items:  # A reply is several items: its text and its calls, in any order.
        if item.get("type") == "function_call":
            call = parse_call(item.get("call_id"), item)
            get_open_reply(messages)["calls"].append(call)
        elif item.get("type") == "function_call_output":
            append_result(messages, item.get("call_id"), item.get("output"))
        elif item.get("role") == "assistant":
            get_open_reply(messages)["content"] += extract_text(item["content"])
        elif "role" in item:
            append_text(messages, item["role"], item["content"])
    return messages, [parse_schema(tool) for tool in body.get("tools") or []]


def build_openai_response(reply: Message, model_name: str) -> Json:
    output: list[Json] = []
    if reply["content"]:
        part = {"type": "output_text", "text": reply["content"], "annotations": []}
        output.append({"type": "message", "role": "assistant", "content": [part]})
    for call in reply["calls"]:
        function = serialize_tool_call(call)
        output.append({"type": "function_call", "call_id": call["id"], **function})
    metadata = {"id": "workshop", "model": model_name, "created_at": int(time.time())}
    return {"object": "response", **metadata, "status": "completed", "output": output}


def parse_gemini_request(body: Json) -> Request:
    messages: list[Message] = []
    if system := body.get("systemInstruction"):
        append_text(messages, "system", system["parts"])
    for turn in body["contents"]:
        role = turn.get("role") or "user"
        if role == "model":
            messages.append(parse_gemini_reply(turn["parts"]))
        elif role == "user":
            append_gemini_user_turn(messages, turn["parts"])
        else:
            raise InvalidRequestError(
                f"This API has no role {role!r}. Tool results have the role 'user'."
            )
    groups = [group.get("functionDeclarations", []) for group in body.get("tools", [])]
    return messages, [parse_schema(tool) for group in groups for tool in group]


def parse_gemini_reply(parts: list[Json]) -> Message:
    """Gemini allows a call with no id. That gets an id here, and "is_id_generated"."""
    reply = build_reply(extract_text(parts))
    for part in parts:
        if item := part.get("functionCall"):
            call = build_tool_call(item.get("id"), item["name"], item.get("args"))
            reply["calls"].append(call | {"is_id_generated": not item.get("id")})
    return reply


def append_gemini_user_turn(messages: list[Message], parts: list[Json]) -> None:
    results = [part["functionResponse"] for part in parts if "functionResponse" in part]
    previous_message = messages[-1] if messages else {}
    if results and previous_message.get("role") == "tool":
        raise InvalidRequestError(
            "Two consecutive turns have tool results. Append the model's reply, and "
            "then one turn whose parts are all of that reply's results."
        )
    if extract_text(parts) or not results:
        append_text(messages, "user", parts)

    calls = previous_message.get("calls", [])
    generated_ids = (call["id"] for call in calls if call["is_id_generated"])
    for result in results:
        call_id = result.get("id") or next(generated_ids, None)
        text = json.dumps(result["response"], ensure_ascii=False)
        messages.append(tool_result({"id": call_id, "name": result.get("name")}, text))


def build_gemini_response(reply: Message, model_name: str) -> Json:
    parts: list[Json] = [{"text": reply["content"]}] if reply["content"] else []
    for call in reply["calls"]:
        item = {"id": call["id"], "name": call["name"], "args": get_arguments(call)}
        parts.append({"functionCall": item})
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    return {"modelVersion": model_name, "candidates": [candidate]}
