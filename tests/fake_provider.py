"""A scripted loopback server for the Responses, Chat Completions and Gemini APIs.

It is a test fixture, not a language model. It returns scripted replies, streamed or
not, and rejects with HTTP 400 any request that a real server is known to reject.
"""

import base64
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROVIDERS = ["openai", "chat", "gemini"]
CHUNK_OBJECT_TYPE = "chat.completion.chunk"
PLACEHOLDER_SIGNATURE = b"skip_thought_signature_validator"
HISTORY_FIELD_BY_PROVIDER = {
    "openai": "input",
    "chat": "messages",
    "gemini": "contents",
}
DELTA_CHARS = 5


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as a dict or as text)
    is_truncated: bool = False  # whether the output token limit truncated the reply
    id: str | None = None  # If set, every call gets this id instead of a unique one.


@dataclass
class HttpResponse:
    """A raw HTTP response. A body that is not bytes is encoded as JSON."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    provider: str
    model: str
    path: str
    headers: dict
    body: dict
    size: int
    is_strictest: bool = True

    @property
    def history(self):
        return self.body[HISTORY_FIELD_BY_PROVIDER[self.provider]]

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def tools(self):
        tools = self.body.get("tools", [])
        if self.provider == "gemini":
            tools = [tool for group in tools for tool in group["functionDeclarations"]]
        return [tool.get("function", tool)["name"] for tool in tools]


def build_call_reply(name, /, **arguments):
    return Reply(calls=[(name, arguments)])


def build_error_response(status, message):
    return HttpResponse(
        status, {"error": {"code": status, "message": message}}, {"retry-after-ms": "1"}
    )


class InvalidRequestError(Exception):
    """A real server would reject the request."""


def require_condition(condition, message):
    if not condition:
        raise InvalidRequestError(message)


def validate_call(name, arguments):
    require_condition(
        re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"invalid function name {name!r}"
    )
    require_condition(isinstance(arguments, dict), "arguments must be an object")


def parse_strict_json(text):
    return json.loads(
        text,
        parse_constant=lambda name: require_condition(False, f"{name} is not JSON"),
    )


def check_schema(schema, is_root=True):
    if is_root:
        require_condition(schema.get("type") == "object", "a schema must be an object")
        require_condition(
            not {"anyOf", "oneOf", "allOf"} & schema.keys(), "a union at the root"
        )
    require_condition(
        schema.get("type") != "array" or "items" in schema, "an array with no items"
    )
    for subschema in [*schema.get("properties", {}).values(), *schema.get("anyOf", [])]:
        check_schema(subschema, is_root=False)


def validate_call_pairing(events):
    """Require each call to have an id, and one result before the next message."""
    pending_ids = []
    for kind, call_id in events:
        if kind == "call":
            require_condition(call_id, "a call has no id")
            pending_ids.append(call_id)
        elif kind == "result":
            require_condition(call_id in pending_ids, f"result {call_id!r} has no call")
            pending_ids.remove(call_id)
        else:
            require_condition(not pending_ids, f"call {pending_ids} has no result")
    require_condition(not pending_ids, f"call {pending_ids} has no result")


def validate_openai_request(request):
    require_condition(
        request.body.get("store") is False, "the conversation would be stored"
    )
    for tool in request.body.get("tools", []):
        check_schema(tool["parameters"])
        require_condition(tool["strict"] is False, "strict is on")
    events, reasoning_id = [], None
    for item, next_item in itertools.pairwise([*request.history, {}]):
        kind = item.get("type", "message")
        require_condition(item.get("status", "") is not None, "status must not be null")
        if kind == "reasoning":
            require_condition(
                item.get("encrypted_content") == build_signature(request.model),
                "reasoning from another model",
            )
            require_condition(
                next_item.get("id"), "reasoning without its following item"
            )
            reasoning_id = item["id"].removeprefix("rs_")
        elif "id" in item:
            require_condition(
                item["id"].split("_")[1] == reasoning_id,
                "item without its reasoning item",
            )
        if kind == "function_call":
            validate_call(item["name"], parse_strict_json(item["arguments"]))
            events.append(("call", item["call_id"]))
        elif kind == "function_call_output":
            events.append(("result", item["call_id"]))
        elif kind == "message":
            require_condition(item["content"], "empty message")
            events.append(("text", None))
    validate_call_pairing(events)


CHAT_MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
CHAT_MESSAGE_FIELDS |= {
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "extra_content",
}


def validate_role_alternation(history):
    """Mistral's rule: user and assistant alternate, ignoring calls and results."""
    if history[0]["role"] == "system":
        history = history[1:]
    roles = [
        message["role"]
        for message in history
        if message["role"] != "tool" and not message.get("tool_calls")
    ]
    for index, role in enumerate(roles):
        require_condition(
            role == ("user", "assistant")[index % 2], "roles must alternate"
        )


def validate_chat_request(request):
    events = []
    for message in request.history:
        if request.is_strictest:
            require_condition(
                message.keys() <= CHAT_MESSAGE_FIELDS, f"unsupported key in {message}"
            )
            require_condition(
                message.get("content") is not None, "content must not be null"
            )
            require_condition(
                message.get("tool_calls", True), "tool_calls must not be empty"
            )
        require_condition(
            message.get("content") or message.get("tool_calls"), "empty message"
        )
        signature = build_signature(request.model)
        reasoning = message.get("reasoning_content", signature)
        require_condition(reasoning == signature, "reasoning from another model")
        is_result = message["role"] == "tool"
        events.append(
            ("result", message["tool_call_id"]) if is_result else ("text", None)
        )
        for item in message.get("tool_calls", []):
            validate_call(
                item["function"]["name"],
                parse_strict_json(item["function"]["arguments"]),
            )
            events.append(("call", item["id"]))
    validate_call_pairing(events)
    if request.is_strictest:
        validate_role_alternation(request.history)


def validate_gemini_request(request):
    require_condition(request.path.startswith("/v1beta/"), "unknown API version")
    require_condition(
        request.history[0]["role"] == "user", "the first turn must be the user's"
    )
    expected_results = []
    for turn in request.history:
        require_condition(
            turn["role"] in ("user", "model") and turn["parts"],
            "invalid role, or no parts",
        )
        results = [
            part["functionResponse"]
            for part in turn["parts"]
            if "functionResponse" in part
        ]
        require_condition(
            [(result["id"], result["name"]) for result in results] == expected_results,
            "results must match calls",
        )
        parts = [part for part in turn["parts"] if "functionCall" in part]
        expected_results = [
            (part["functionCall"]["id"], part["functionCall"]["name"]) for part in parts
        ]
        for part in parts:
            validate_call(
                part["functionCall"]["name"], part["functionCall"].get("args", {})
            )
        if parts:
            signature = base64.urlsafe_b64decode(parts[0].get("thoughtSignature", ""))
            require_condition(
                signature
                in (PLACEHOLDER_SIGNATURE, build_gemini_signature(request.model)),
                "signature is missing, or from another model",
            )
    require_condition(not expected_results, "a call has no result")


def build_signature(model):
    """Return a stand-in for encrypted reasoning, which only `model` accepts."""
    return f"signature:{model}"


def build_gemini_signature(model):
    """The prefix makes the standard and URL-safe base64 encodings differ."""
    return b"\xfb\xff\xfe" + build_signature(model).encode()


def serialize_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def split_into_deltas(text):
    return [
        "".join(batch) for batch in itertools.batched(text, DELTA_CHARS, strict=False)
    ]


def serialize_openai_reply(reply, calls, model, reply_number):
    """Return the response body and its stream events, as the next two functions do."""
    output = [
        dict(
            type="reasoning",
            id=f"rs_{reply_number}",
            summary=[],
            encrypted_content=build_signature(model),
        )
    ]
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        item = dict(
            type="message", id=f"msg_{reply_number}", role="assistant", content=content
        )
        output.append(item | {"status": "completed"})
    for index, (call_id, name, arguments) in enumerate(calls):
        item = dict(
            type="function_call",
            id=f"fc_{reply_number}_{index}",
            call_id=call_id,
            name=name,
        )
        output.append(
            item | {"arguments": serialize_arguments(arguments), "status": "completed"}
        )
    usage = dict(input_tokens=10, output_tokens=5, total_tokens=15)
    usage |= dict(input_tokens_details={"cached_tokens": 0, "cache_write_tokens": 0})
    usage |= dict(output_tokens_details={"reasoning_tokens": 0})
    body = dict(
        id=f"resp_{reply_number}",
        object="response",
        created_at=1,
        model=model,
        output=output,
    )
    body |= dict(
        status="incomplete" if reply.is_truncated else "completed",
        usage=usage,
        error=None,
    )
    body["incomplete_details"] = (
        {"reason": "max_output_tokens"} if reply.is_truncated else None
    )
    events = [{"type": "response.created", "response": body | {"output": []}}]
    for index, item in enumerate(output):
        position = dict(output_index=index, item_id=item["id"], content_index=0)
        empty_item = item | {"content": []} if "content" in item else item
        events.append(
            dict(type="response.output_item.added", item=empty_item, **position)
        )
        if "content" in item:
            part = item["content"][0] | {"text": ""}
            events.append(
                dict(type="response.content_part.added", part=part, **position)
            )
            for fragment in split_into_deltas(reply.text):
                delta = dict(delta=fragment, logprobs=[], sequence_number=len(events))
                events.append(
                    dict(type="response.output_text.delta", **delta, **position)
                )
        events.append(dict(type="response.output_item.done", item=item, **position))
    return body, [*events, {"type": f"response.{body['status']}", "response": body}]


def serialize_chat_reply(reply, calls, model, reply_number):
    items = [
        dict(
            id=call_id,
            type="function",
            function=dict(name=name, arguments=serialize_arguments(arguments)),
        )
        for call_id, name, arguments in calls
    ]
    message = dict(
        role="assistant", content=reply.text or None, tool_calls=items, refusal=None
    )
    message["reasoning_content"] = build_signature(model)
    # Some servers send "stop" for a reply with calls too.
    choice = dict(index=0, finish_reason="length" if reply.is_truncated else "stop")
    usage = dict(prompt_tokens=10, completion_tokens=5, total_tokens=15)
    body = dict(
        id=f"chat_{reply_number}",
        object="chat.completion",
        created=1,
        model=model,
        usage=usage,
    )
    message["channel"] = "final"  # Groq sends this field, but rejects it in a request.
    deltas = [
        {"role": "assistant", "reasoning_content": fragment}
        for fragment in split_into_deltas(build_signature(model))
    ]
    deltas.append({"channel": "final"})
    deltas += [{"content": fragment} for fragment in split_into_deltas(reply.text)]
    for index, item in enumerate(items):
        function = item["function"]
        deltas.append(
            {
                "tool_calls": [
                    item | {"index": index, "function": {"name": function["name"]}}
                ]
            }
        )
        for fragment in split_into_deltas(function["arguments"]):
            deltas.append(
                {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}
            )
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [choice | {"delta": {}}]}, {"choices": [], "usage": usage}]
    events = [
        body | {"object": CHUNK_OBJECT_TYPE, "usage": None} | event for event in events
    ]
    return body | {"choices": [choice | {"message": message}]}, events


def serialize_gemini_reply(reply, calls, model, reply_number):
    parts = [
        {
            "functionCall": dict(
                id=call_id, name=name, args=args if isinstance(args, dict) else None
            )
        }
        for call_id, name, args in calls
    ]
    if parts:
        parts[0]["thoughtSignature"] = base64.b64encode(
            build_gemini_signature(model)
        ).decode()
    usage = dict(promptTokenCount=10, candidatesTokenCount=3, thoughtsTokenCount=2)

    def build_chunk(parts, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {
            "candidates": [candidate],
            "usageMetadata": usage | {"totalTokenCount": 15},
        }

    reason = "MAX_TOKENS" if reply.is_truncated else "STOP"
    events = [
        build_chunk([part])
        for part in [
            *({"text": fragment} for fragment in split_into_deltas(reply.text)),
            *parts,
        ]
    ]
    text = [{"text": reply.text}] if reply.text else []
    return build_chunk(text + parts, finishReason=reason), [
        *events,
        build_chunk([{"text": ""}], finishReason=reason),
    ]


VALIDATOR_BY_PROVIDER = {
    "openai": validate_openai_request,
    "chat": validate_chat_request,
    "gemini": validate_gemini_request,
}
SERIALIZER_BY_PROVIDER = {
    "openai": serialize_openai_reply,
    "chat": serialize_chat_reply,
    "gemini": serialize_gemini_reply,
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def write_response(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {
            "content-type": "application/json",
            "content-length": len(data),
            **dict(headers),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    """A context manager that serves on a free loopback port."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Tests disconnect on purpose. A handler's bug drops the connection.


class ProviderHandler(Handler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(data.decode())
        if match := re.search(r"/models/(.*):\w+", self.path):
            provider, model = "gemini", match[1]
        elif "/responses" in self.path:
            provider, model = "openai", body["model"]
        else:
            provider, model = "chat", body["model"]
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.serve_request(
            Request(provider, model, self.path, headers, body, len(data))
        )
        self.write_response(response.status, response.body, response.headers)


def build_stream_response(events):
    data = "".join(
        f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events
    ).encode()
    return HttpResponse(200, data, {"content-type": "text/event-stream"})


class FakeProvider(Server):
    """`script` holds text, a Reply, an HttpResponse, or a function that returns one."""

    def __init__(self):
        super().__init__(ProviderHandler)
        self.script, self.requests, self.rejections = [], [], []
        self.reply_numbers = itertools.count(1)
        # If False, rules that only third-party servers enforce are not checked.
        self.is_strictest = True
        self.env = {
            "OPENAI_API_KEY": "dummy-openai-key",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GEMINI_API_KEY": "dummy-gemini-key",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "CHAT_API_KEY": "dummy-chat-key",
            "CHAT_BASE_URL": f"{self.url}/v1",
        }

    def serve_request(self, request):
        """Validate `request`, and return the next scripted response."""
        self.requests.append(request)
        request.is_strictest = self.is_strictest
        try:
            has_tools = request.body.get("tools", True) or request.provider == "openai"
            require_condition(has_tools, "tools must not be empty")
            require_condition(request.history, "the history is empty")
            VALIDATOR_BY_PROVIDER[request.provider](request)
            require_condition(self.script, "the script has no more replies")
        except (InvalidRequestError, KeyError, TypeError, ValueError) as error:
            self.rejections.append(repr(error))
            return build_error_response(400, repr(error))
        reply = self.script.pop(0)
        return self.serialize_reply(
            reply(request) if callable(reply) else reply, request
        )

    def serialize_reply(self, reply, request):
        """Serialize `reply` as an HttpResponse, in the format of `request`."""
        if isinstance(reply, HttpResponse):
            return reply
        reply = Reply(reply) if isinstance(reply, str) else reply
        reply_number = next(self.reply_numbers)
        calls = [
            (
                f"call_{reply_number}_{index}" if reply.id is None else reply.id,
                name,
                arguments,
            )
            for index, (name, arguments) in enumerate(reply.calls)
        ]
        serialize = SERIALIZER_BY_PROVIDER[request.provider]
        body, events = serialize(reply, calls, request.model, reply_number)
        if request.provider == "openai" and self.is_strictest:
            if not request.body.get("include"):  # Azure sends this only on request.
                del body["output"][0]["encrypted_content"]
        if request.body.get("stream") or "stream" in request.path:
            return build_stream_response(events)
        return HttpResponse(200, body)
