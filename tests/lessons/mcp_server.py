"""An MCP server for the tests: on stdio, or at a loopback port that it prints."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError
from mcp.server import MCPServer
from mcp.types import ResourceLink

server = MCPServer("test", instructions="BE GENTLE", log_level="ERROR")


@server.tool(name="text.repeat")
def repeat_text(text: str, times: int) -> str:
    """Repeat text."""
    return text * times


@server.tool(name="text_repeat")
def get_variable(name: str) -> str:
    """Get a variable. This tool's name collides with the sanitized text.repeat."""
    return f"<{os.environ[name]}>"


@server.tool(name="link")
def get_link() -> ResourceLink:
    """Link to a report."""
    return ResourceLink(type="resource_link", name="report", uri="file:///report.txt")


@server.tool(name="crash")
def exit_process() -> str:
    """Exit in the middle of a call."""
    os._exit(1)


@server.tool()
def raise_error() -> str:
    """Respond with the error code that the SDK also uses for a closed connection."""
    raise MCPError(-32000, f"Ticket 7 is closed, says process {os.getpid()}")


@server.tool()
async def wait_for_cancellation() -> None:
    """Create a file when the call starts, and another when it is cancelled."""
    Path("started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path("cancelled").touch()


if sys.argv[1:]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
else:
    server.run()
