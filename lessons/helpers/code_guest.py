"""The part of code_runner.py that runs inside the sandbox, as `python -c SOURCE`.

It executes the model's code, with a stub function for each tool. It is not a security
boundary: the agent validates each request, as it does any tool call.
"""

import ast
import json
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

CHANNEL_DIRECTORY = Path(os.environ["HOME"])
CHANNEL_LOCK = threading.Lock()  # The channel carries one call at a time.
CODE_FILE_NAME = "<code>"


class ToolError(Exception):
    """A tool failed, or the user refused it."""


def create_stub(name: str, parameter_names: list[str]) -> Callable[..., Any]:
    def call_tool(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(parameter_names):
            raise TypeError(f"{name}() takes only: {', '.join(parameter_names)}")
        arguments = dict(**dict(zip(parameter_names, args, strict=False)), **kwargs)
        response = send_request({"name": name, "arguments": arguments})
        if "error" in response:
            raise ToolError(response["error"])
        return response["value"]

    return call_tool


def send_request(call: dict[str, Any]) -> Any:
    """Write request.json, and wait for the agent to write response.json."""
    temporary_file = CHANNEL_DIRECTORY / "request.tmp"
    response_file = CHANNEL_DIRECTORY / "response.json"
    with CHANNEL_LOCK:
        temporary_file.write_text(json.dumps(call, default=os.fspath))
        temporary_file.rename(CHANNEL_DIRECTORY / "request.json")
        while not response_file.exists():
            time.sleep(0.001)
        response = json.loads(response_file.read_bytes())
        response_file.unlink()
    return response


def execute_cell(code: str, namespace: dict[str, Any]) -> None:
    """Execute `code`. As in a notebook, the value of a last expression is printed."""
    lines = code.splitlines(keepends=True)
    linecache.cache[CODE_FILE_NAME] = (len(code), None, lines, CODE_FILE_NAME)
    module = ast.parse(code, CODE_FILE_NAME)
    last_expression = ast.Expression(ast.Constant(None, lineno=1, col_offset=0))
    if module.body and isinstance(module.body[-1], ast.Expr):
        last_expression.body = module.body[-1].value
        module.body.pop()
    exec(compile(module, CODE_FILE_NAME, "exec"), namespace)
    value = eval(compile(last_expression, CODE_FILE_NAME, "eval"), namespace)
    if value is not None:
        print(value)


def explain_missing_network(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. The sandbox's own error looks as if the server were down."""
    if event == "socket.getaddrinfo":
        raise ToolError("Only a function from the prompt, such as curl, has a network.")


def print_error(error: Exception) -> None:
    """Print a short traceback, with only the code's and the workspace's frames."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith((CODE_FILE_NAME, os.getcwd())):
            print(f"{frame.filename}, line {frame.lineno}: {frame.line}")
    print(*traceback.format_exception_only(error), sep="", end="")


if __name__ == "__main__":
    job = json.loads((CHANNEL_DIRECTORY / "job.json").read_bytes())
    namespace: dict[str, Any] = {"__name__": "__main__", "ToolError": ToolError}
    for name, parameter_names in job["parameters_by_function"].items():
        namespace[name] = create_stub(name, parameter_names)
    if job["is_sandboxed"]:
        sys.addaudithook(explain_missing_network)

    # Only now may a workspace file be imported, so none can shadow the imports above.
    os.environ.pop("PYTHONSAFEPATH", None)
    sys.path.insert(0, os.getcwd())
    try:
        execute_cell(job["code"], namespace)
    except Exception as error:
        print_error(error)
        sys.exit(1)
