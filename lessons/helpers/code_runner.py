"""Run a model's code in the sandbox, and execute the tool calls that it makes.

    sandbox: stub -> request.json -> agent: the real tool -> response.json -> stub

The code waits during each call, so a tool runs exactly once, with its usual approvals.
Both the code and the tools work in one copy of the workspace, and the changes to it are
saved only if the code succeeds. An effect outside the workspace cannot be undone.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import sandbox
import tools
from lessons.helpers.messages import Tools, call_tool
from simple_agent import (
    LOGGER,
    ExitRequest,
    Json,
    describe,
    format_call,
    get_parameter_names,
    redact_api_keys,
)
from tools import CONTEXT, MAX_BYTES, ProcessResult

GUEST_SOURCE = Path(__file__).with_name("code_guest.py").read_text("utf-8")
MAX_TOOL_CALLS = 1_000  # Time in a tool does not count towards the code's timeout.
PYTHON_TYPE_BY_JSON_TYPE = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}


def execute_code(code: str, tool_by_name: Tools) -> ProcessResult:
    """Run `code` as one transaction. With no sandbox, it needs approval."""
    is_sandboxed = sandbox.is_available()
    if not is_sandboxed:
        tools.approve(f"{code}\nThere is no sandbox. Run this with your permissions?")
    # The code can read any file, and then pass its text to a tool such as curl.
    CONTEXT.get().private_sources.add("the workspace")

    workspace = tools.get_workspace()
    with sandbox.begin_transaction(workspace, tools.is_protected_path) as transaction:
        server = ToolServer(tool_by_name, transaction)
        server.write_job(code, is_sandboxed)
        python = sandbox.build_python_command(transaction, is_sandboxed)
        variables = {"HOME": str(transaction.home_directory), "PYTHONSAFEPATH": "1"}
        result = tools.run_subprocess(
            [*python, "-c", GUEST_SOURCE],
            on_poll=lambda output: server.serve_request(),
            cwd=transaction.directory,
            env=tools.build_child_environment() | variables,
        )
        result = tools.finish_transaction(
            transaction, result, lambda file: not approve_commit(transaction, file)
        )

    if result.returncode:  # The last note is advice for scripts, which misleads here.
        return replace(result, notes=[*result.notes[:-1], "Nothing was saved"])
    if result.is_success:
        seen_in_copy = server.context.seen_prefix_by_file
        seen_in_workspace = rebase_paths(seen_in_copy, transaction.directory, workspace)
        CONTEXT.get().seen_prefix_by_file.update(seen_in_workspace)
    return result


def rebase_paths(
    text_by_file: dict[Path, str], old_root: Path, new_root: Path
) -> dict[Path, str]:
    return {
        new_root / file.relative_to(old_root): text
        for file, text in text_by_file.items()
        if file.is_relative_to(old_root)
    }


def approve_commit(transaction: sandbox.Transaction, file: Path) -> bool:
    """Ask before a file that can change the agent is committed. A refusal raises."""
    if tools.is_agent_file(file):
        new_file = transaction.directory / file.relative_to(transaction.workspace)
        data = new_file.read_bytes() if new_file.is_file() else b"(It is deleted.)"
        tools.approve_agent_file(file, tools.decode_text(data)[0])
    return True


class ToolServer:
    """The agent's end of the channel, which is the sandbox's home directory."""

    def __init__(self, tool_by_name: Tools, transaction: sandbox.Transaction) -> None:
        self.tool_by_function_name = {
            get_function_name(name): tool for name, tool in tool_by_name.items()
        }
        self.directory = transaction.home_directory
        self.call_count = 0
        self.context = replace(
            CONTEXT.get(),
            workspace_copy=transaction.directory,
            page_size_chars=MAX_BYTES,
            seen_prefix_by_file=rebase_paths(
                CONTEXT.get().seen_prefix_by_file,
                transaction.workspace,
                transaction.directory,
            ),
        )

    def write_job(self, code: str, is_sandboxed: bool) -> None:
        parameters_by_function = {
            name: get_parameter_names(describe(name, tool))
            for name, tool in self.tool_by_function_name.items()
        }
        job = {
            "code": code,
            "is_sandboxed": is_sandboxed,
            "parameters_by_function": parameters_by_function,
        }
        (self.directory / "job.json").write_text(json.dumps(job))

    def serve_request(self) -> None:
        """Answer the pending request, if there is one."""
        request_file = self.directory / "request.json"
        if not request_file.is_file():
            return
        self.call_count += 1
        if self.call_count > MAX_TOOL_CALLS:
            raise ValueError(f"the code exceeded {MAX_TOOL_CALLS} tool calls")
        request = request_file.read_bytes()
        request_file.unlink()
        try:
            response = {"value": self.execute_call(json.loads(request))}
        except ExitRequest:
            raise
        except (Exception, SystemExit) as error:
            response = {"error": str(error) or repr(error)}
        data = redact_api_keys(json.dumps(response)).encode()
        tools.write_atomically(self.directory / "response.json", data)

    def execute_call(self, call: Json) -> Any:
        LOGGER.debug(format_call(call), extra={"label": "code"})
        tool = self.tool_by_function_name[call["name"]]
        with CONTEXT.set(self.context):
            return call_tool(tool, call["arguments"]).value


def get_function_name(tool_name: str) -> str:
    """A tool's name may have a hyphen, which a Python identifier may not."""
    return re.sub(r"\W", "_", tool_name)


def format_signature(schema: Json) -> str:
    """Convert a tool's schema to a line such as `roll(sides: int)  # Roll a die.`"""
    required_names = schema["parameters"].get("required", [])
    parameters = []
    for name, field in schema["parameters"].get("properties", {}).items():
        default = "" if name in required_names else " = ..."
        parameters.append(f"{name}: {format_type(field)}{default}")

    comment = " ".join(schema["description"].split())
    if definitions := schema["parameters"].get("$defs"):
        comment += f" $defs: {json.dumps(definitions)}"
    return f"{get_function_name(schema['name'])}({', '.join(parameters)})  # {comment}"


def format_type(field: Json) -> str:
    """Return a Python type for a simple JSON Schema, or else the schema itself."""
    match field:
        case {"type": str(json_type), **rest} if not rest:
            return PYTHON_TYPE_BY_JSON_TYPE.get(json_type, json_type)
        case {"type": "array", "items": items, **rest} if not rest:
            return f"list[{format_type(items)}]"
    return json.dumps(field, ensure_ascii=False) if field else "Any"
