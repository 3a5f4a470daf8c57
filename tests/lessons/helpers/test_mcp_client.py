import json
import os
import random
import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from simple_agent import load_env
from tests.conftest import ROOT
from tests.fake_provider import check_schema

mcp = pytest.importorskip("mcp")
mcp_types = pytest.importorskip("mcp.types")
from lessons.helpers.mcp_client import (  # noqa: E402
    Connection,
    build_portable_schema,
    format_result,
)

SERVER_COMMAND = shlex.join([sys.executable, str(ROOT / "tests/lessons/mcp_server.py")])
TEXT = {"type": "text", "text": 'A "b"\n'}
IMAGE = {"type": "image", "data": "QUJD" * 999, "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}
BLOB = {"type": "resource", "resource": {"uri": "file:///a", "blob": "QUJD"}}
SCALARS = [None, True, 3, "array", "object", "#", "#/properties/a", "#/missing/a"]
KEYWORDS = "type properties items anyOf oneOf required enum $ref default a".split()  # noqa: SIM905


def call_tool(connection, tool_name, **arguments):
    return connection.send_request(
        lambda client: client.call_tool(tool_name, arguments)
    )


def test_startup_error_includes_the_servers_stderr():
    Path("broken.py").write_text("raise SystemExit('missing setting')")
    connection = Connection(shlex.join([sys.executable, "broken.py"]), [])
    with pytest.raises(ValueError, match="(?s)No MCP server.*missing setting"):
        call_tool(connection, "link")


def test_error_response_does_not_restart_the_server():
    error_messages = set()
    with closing(Connection(SERVER_COMMAND, [])) as connection:
        for _ in range(2):
            with pytest.raises(mcp.MCPError, match="says process") as error:
                call_tool(connection, "raise_error")
            error_messages.add(str(error.value))
    assert len(error_messages) == 1


def test_network_settings_are_passed_unless_dotenv_set_them():
    os.environ["NO_PROXY"] = "127.0.0.1"
    Path(".env").write_text("NODE_EXTRA_CA_CERTS=untrusted.pem")
    load_env()
    assert os.environ["NODE_EXTRA_CA_CERTS"] == "untrusted.pem"
    with closing(Connection(SERVER_COMMAND, [])) as connection:
        result = call_tool(connection, "text_repeat", name="NO_PROXY")
        assert result.content[0].text == "<127.0.0.1>"
        assert call_tool(connection, "text_repeat", name="NODE_EXTRA_CA_CERTS").is_error


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"a": {"type": "array"}}},
        {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"required": ["b"]}]},
        {"properties": {"a": {"$ref": "#"}}},
        {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": True}}}},
    ],
)
def test_portable_schema_is_valid_and_keeps_the_properties(schema):
    portable_schema = build_portable_schema(schema)
    check_schema(portable_schema)
    assert "a" in portable_schema["properties"]


def test_reference_is_inlined_and_constraints_move_to_the_description():
    schema = {
        "properties": {"ages": {"$ref": "#/$defs/Ages", "description": "In years"}},
        "required": ["ages", "undefined"],
        "$defs": {
            "Ages": {"type": "array", "items": {"type": "integer", "minimum": 0}}
        },
    }
    items = {"type": "integer", "description": "(minimum: 0)"}
    ages = {"type": "array", "items": items, "description": "In years"}
    expected = {"type": "object", "properties": {"ages": ages}, "required": ["ages"]}
    assert build_portable_schema(schema) == expected


def generate_json(generator, depth):
    if depth == 0 or generator.random() < 0.3:
        return generator.choice(SCALARS)
    if generator.random() < 0.2:
        return [generate_json(generator, depth - 1) for _ in range(2)]
    keys = generator.sample(KEYWORDS, k=4)
    return {key: generate_json(generator, depth - 1) for key in keys}


def test_random_schemas_become_valid():
    generator = random.Random(0)
    for _ in range(500):
        schema = {
            key: generate_json(generator, 3) for key in generator.sample(KEYWORDS, 5)
        }
        original_text = json.dumps(schema)
        check_schema(build_portable_schema(schema))
        assert json.dumps(schema) == original_text


@pytest.mark.parametrize(
    ("block", "structured_content", "expected"),
    [
        (TEXT, {"content": TEXT["text"]}, TEXT["text"]),
        (TEXT | {"text": '{"a": [1, true]}'}, {"a": [1, True]}, '{"a": [1, true]}'),
        (TEXT | {"text": "Found"}, {"count": 7}, 'Found\n{"count": 7}'),
        (IMAGE, {"content": [IMAGE]}, "[image (image/png), which is not text]"),
        (TEXT | {"text": "A"}, {"b": IMAGE["data"]}, 'A\n{"b": "[not text]"}'),
        (RESOURCE, None, "[file:///a]\nA"),
        (BLOB, None, "[file:///a]\n(not text)"),
    ],
)
def test_result_has_no_duplicate_data_or_base64(block, structured_content, expected):
    result = {"content": [block], "structuredContent": structured_content}
    assert format_result(mcp_types.CallToolResult.model_validate(result)) == expected
