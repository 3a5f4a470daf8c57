"""An MCP server is a list of tools in another process. Each becomes a function here.

    python -m lessons.mcp_tools --mcp "uvx mcp-server-time" "What time is it in Tokyo?"
    python -m lessons.mcp_tools --mcp http://127.0.0.1:8000/mcp

    at start-up    list_tools()                ->  tools["mcp_NAME"] = a function
    in the loop    tools["mcp_NAME"](**args)   ->  call_tool("NAME", args)

The loop still sees a dict of functions. A server runs with your permissions, outside
the sandbox, so every call needs approval.
"""

import argparse
import re
import sys
from collections.abc import Container
from contextlib import ExitStack, closing
from typing import Any

lazy import mcp  # If it is missing, mcp_client says how to install it.

from lessons.helpers.mcp_client import Connection, build_portable_schema, format_result
from lessons.helpers.messages import Tools, build_conversation
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import Tool, configure_process, main, truncate_text
from tools import CONTEXT, TOOLS, approve

MAX_PAGE_COUNT = 100
MAX_NAME_CHARS = 59  # OpenAI's limit is 64, and a suffix such as _2 may be added.
MAX_DESCRIPTION_CHARS = 1_000
MAX_INSTRUCTIONS_CHARS = 4_000


async def list_tools(client: mcp.Client) -> list[mcp.Tool]:
    """Get each tool's name, description and JSON Schema, following the pagination."""
    pages = [await client.list_tools()]
    while pages[-1].next_cursor and len(pages) < MAX_PAGE_COUNT:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [mcp_tool for page in pages for mcp_tool in page.tools]


def convert_tool(mcp_tool: mcp.Tool, connection: Connection, server_name: str) -> Tool:
    """Return a function that forwards its arguments to the server."""

    def call_tool(**arguments: Any) -> str:
        approve(f"Call {mcp_tool.name}({arguments}) on {connection.address}?")
        # The server may return the user's data, in a result or in an error.
        CONTEXT.get().private_sources.add(f"a result from {server_name}")
        result = connection.send_request(
            lambda client: client.call_tool(mcp_tool.name, arguments)
        )
        if result.is_error:
            raise RuntimeError(format_result(result))
        return format_result(result)

    # describe() reads these two attributes, since there are no type hints.
    description = truncate_text(mcp_tool.description or "", MAX_DESCRIPTION_CHARS)
    call_tool.__doc__ = f"[{server_name}] {description}"
    call_tool.parameters = build_portable_schema(mcp_tool.input_schema)  # type: ignore[attr-defined]
    return call_tool


def connect_servers(args: argparse.Namespace, stack: ExitStack) -> tuple[Tools, str]:
    """Return every server's tools, and their instructions for the system prompt."""
    tools: Tools = {}
    server_names: list[str] = []
    prompt = ""
    for address in args.mcp:
        connection = stack.enter_context(closing(Connection(address, args.mcp_env)))
        try:
            mcp_tools = connection.send_request(list_tools)
        except mcp.MCPError as error:
            raise ValueError(f"Cannot list the tools of {address}: {error}") from None
        reported_name = getattr(connection.client.server_info, "name", "") or "server"
        server_name = make_unique_name(reported_name, server_names)
        server_names.append(server_name)

        for mcp_tool in mcp_tools:
            name = make_unique_name(f"mcp_{mcp_tool.name}", tools)
            tools[name] = convert_tool(mcp_tool, connection, server_name)
        if instructions := connection.client.instructions:
            instructions = truncate_text(instructions, MAX_INSTRUCTIONS_CHARS)
            prompt += f"About the [{server_name}] tools: {instructions}\n"
    return tools, prompt.strip()


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Convert `name` to one that every provider accepts, and that is not in use."""
    name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME_CHARS]
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{stem}_{suffix}"
    return name


PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--mcp",
    action="append",
    default=[],
    metavar="SERVER",
    help="use the tools of this MCP server, a command or a URL (repeatable)",
)
PARSER.add_argument(
    "--mcp-env",
    action="append",
    default=[],
    metavar="NAME",
    help="pass this environment variable to MCP servers (repeatable)",
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    if not args.mcp:
        raise ValueError('Name a server, such as: --mcp "uvx mcp-server-time"')
    with ExitStack() as stack:
        tools, instructions = connect_servers(args, stack)
        return main(build_conversation(instructions), TOOLS | tools, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
