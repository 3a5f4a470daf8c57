"""An MCP client: a synchronous connection, and portable schemas and results."""

import logging
import os
import re
import shlex
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

from lessons.helpers.startup import require_lessons_extra
from simple_agent import (
    DOTENV_VARIABLES,
    Json,
    decode_if_json,
    serialize_result,
    truncate_text,
)
from tools import TIMEOUT_SECONDS

with require_lessons_extra():
    import mcp
    from anyio.from_thread import start_blocking_portal
    from mcp.client.sse import sse_client

MAX_STDERR_CHARS = 1_000
NETWORK_SETTING = r"(?i).*_(PROXY|CA_BUNDLE|CA_CERTS)|SSL_CERT_.*|UV_NATIVE_TLS"
JSON_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
CONSTRAINT_KEYWORD = re.compile(r"default|format|pattern|(min|max)(imum|Items)")
BASE64_STRING = re.compile(r'"[A-Za-z0-9+/]{1000,}=*"')
MAX_DEPTH = 12

logging.getLogger("mcp").addHandler(logging.NullHandler())  # It logs what it raises.


class Connection:
    """It connects over stdio, HTTP or SSE on a request, if it is not connected."""

    def __init__(self, address: str, variable_names: list[str]) -> None:
        self.address = address
        self.variable_names = variable_names
        self._stack: ExitStack | None = None

    def send_request[T](self, request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        """Await request(client). It is never retried, as it may have taken effect."""
        if self._stack is None:
            self._connect_server()
        future = self._portal.start_task_soon(request, self.client)
        try:
            return future.result()
        except mcp.ConnectionClosedError, mcp.SessionNotFoundError:
            self.close()
            raise
        finally:
            future.cancel()  # After Ctrl-C, this cancels the request on the server.

    def close(self) -> None:
        stack, self._stack = self._stack, None
        if stack:
            with suppress(Exception):  # A broken transport raises its error again.
                stack.close()

    def _connect_server(self) -> None:
        is_url = self.address.startswith(("http://", "https://"))
        with tempfile.TemporaryFile("w+", errors="replace") as stderr_file:
            try:
                if is_url:
                    self._open_client(self.address, keep_open_on_network_error=True)
                else:
                    self._open_client(self._create_stdio_transport(stderr_file))
            except Exception as error:
                if is_url:
                    with suppress(Exception):  # The server may predate streamable HTTP.
                        return self._open_client(sse_client(self.address))
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                stderr_file.seek(0)
                stderr = truncate_text(stderr_file.read(), MAX_STDERR_CHARS)
                message = f"No MCP server at {self.address}: {error!r}\n{stderr}"
                raise ValueError(message.strip()) from None

    def _open_client(self, transport: Any, **options: Any) -> None:
        options["read_timeout_seconds"] = TIMEOUT_SECONDS
        self.client = mcp.Client(transport, **options)
        with ExitStack() as stack:  # The portal runs the SDK's event loop in a thread.
            self._portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(self._portal.wrap_async_context_manager(self.client))
            self._stack = stack.pop_all()

    def _create_stdio_transport(self, stderr_file: Any) -> Any:
        # A launcher such as uvx needs the network settings, but .env is not trusted.
        names = [name for name in os.environ if re.fullmatch(NETWORK_SETTING, name)]
        names = [name for name in names if name.upper() not in DOTENV_VARIABLES]
        env = {name: os.getenv(name, "") for name in names + self.variable_names}
        # To shlex, a backslash in a Windows path would be an escape character.
        command, *args = shlex.split(self.address.replace(os.sep, "/")) or [""]
        parameters = mcp.StdioServerParameters(command=command, args=args, env=env)
        return mcp.stdio_client(parameters, stderr_file)


# ---- Schemas and results, in formats that every provider accepts ---------------------


def build_portable_schema(schema: Json) -> Json:
    """Relax `schema` to one object type. The server still validates the arguments."""
    root = simplify_schema(schema, parents=[])
    properties, required = root.get("properties", {}), root.get("required", [])
    for variant in root.get("anyOf", []):
        properties = variant.get("properties", {}) | properties
    return {"type": "object", "properties": properties, "required": required}


def simplify_schema(schema: Any, parents: list[Json]) -> Json:
    """Keep the basic keywords, and inline each $ref unless it is recursive."""
    if not isinstance(schema, dict) or schema in parents or len(parents) > MAX_DEPTH:
        return {}
    path = [*parents, schema]
    result = simplify_schema(resolve_reference(schema.get("$ref"), path[0]), path)
    if types := [name for name in to_list(schema.get("type")) if name in JSON_TYPES]:
        result["type"] = types[0] if len(types) == 1 else types
    if values := to_list(schema.get("enum", schema.get("const"))):
        result["enum"] = values
    if description := format_description(schema):
        result["description"] = description
    if "array" in types:
        result["items"] = simplify_schema(schema.get("items"), path)
    if isinstance(schema.get("properties"), dict):
        properties = result.setdefault("properties", {})
        for name, child in schema["properties"].items():
            properties[name] = simplify_schema(child, path)
        required = to_list(schema.get("required"))
        result["required"] = [name for name in properties if name in required]
    for keyword in "anyOf", "oneOf", "allOf":
        for variant in to_list(schema.get(keyword)):
            result.setdefault("anyOf", []).append(simplify_schema(variant, path))
    return result


def resolve_reference(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def format_description(schema: Json) -> str:
    """Move the constraints into the description, where no provider rejects them."""
    keywords = filter(CONSTRAINT_KEYWORD.fullmatch, schema)
    hints = [f"({key}: {serialize_result(schema[key])})" for key in keywords]
    return " ".join([str(schema.get("description") or ""), *hints]).strip()


def to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def format_result(result: Any) -> str:
    """Convert the content to text. Add the structured content if it has more data."""
    texts = [format_content_block(block) for block in result.content]
    content_data = [block.model_dump(mode="json") for block in result.content]
    content_data += map(decode_if_json, texts)
    if collect_scalars(result.structured_content) - collect_scalars(content_data):
        structured_text = serialize_result(result.structured_content)
        texts.append(BASE64_STRING.sub('"[not text]"', structured_text))
    return "\n".join(texts)


def format_content_block(block: Any) -> str:
    if block.type == "text":
        return str(block.text)
    if block.type == "resource_link":
        fields = filter(None, [block.name, block.uri, block.description])
        return f"[link: {', '.join(fields)}]"
    if block.type == "resource":
        text = getattr(block.resource, "text", "(not text)")
        return f"[{block.resource.uri}]\n{text}"
    return f"[{block.type} ({block.mime_type}), which is not text]"


def collect_scalars(data: Any) -> set[str]:
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return {scalar for item in data for scalar in collect_scalars(item)}
    return set() if data is None else {str(data)}
