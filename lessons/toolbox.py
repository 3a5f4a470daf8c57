"""Every request carries every tool's schema, so let the model load tools on demand.

    python -m lessons.toolbox "What time is it in Tokyo?"
    python -m lessons.toolbox --tools my_tools

    search_tools("time") -> load_tool("get_time") -> get_time("Asia/Tokyo")

The loop reads the dict again at every step, so a tool can add to it. A catalog of 500
tools then costs each request two schemas. A tool is a public function with a docstring.
"""

import ast
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from lessons.helpers.messages import Tools
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.workspace_paths import resolve_outside_workspace
from simple_agent import Tool, configure_process, describe, main, note
from tools import TOOLS, decode_text

MAX_MATCH_COUNT = 8
MAX_DESCRIPTION_CHARS = 200
TOOL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # Every provider accepts these.


class CatalogEntry(NamedTuple):
    description: str
    file: Path


def add_toolbox(
    tools: Tools,
    catalog: dict[str, CatalogEntry],
    eager: bool = False,
    wrap: Callable[[str, Tool], Tool] = lambda name, tool: tool,
) -> None:
    """Add search_tools and load_tool to `tools`. Each new tool goes through `wrap`."""

    def search_tools(query: str) -> str:
        """Find more tools by keyword. Search before you say that you cannot help."""
        keywords = set(re.findall(r"[^\W_]+", query.lower()))

        def score_line(line: str) -> int:
            return sum(len(keyword) for keyword in keywords if keyword in line.lower())

        lines = [f"{name}: {entry.description}" for name, entry in catalog.items()]
        matches = sorted(filter(score_line, lines), key=score_line, reverse=True)
        if not matches:
            return f"No match among {len(catalog)} tools. Try other keywords."
        return "\n".join(matches[:MAX_MATCH_COUNT])

    def load_tool(name: str) -> str:
        """Load a tool that search_tools found. You can call it from the next step."""
        if name not in catalog:
            raise ValueError(f"there is no tool {name} to load. Use search_tools")
        file = catalog[name].file
        try:
            tool = getattr(import_file(file), name)
            describe(name, tool)  # An invalid type hint would fail every later request.
        except Exception as error:
            raise ValueError(f"Cannot load {name} from {file}: {error}") from error
        tools[name] = wrap(name, tool)
        return f"Loaded {name}"

    for name in catalog:
        if eager or name in tools:  # It overrides the built-in tool of that name.
            load_tool(name)
    if not eager:
        tools["search_tools"] = wrap("search_tools", search_tools)
        tools["load_tool"] = wrap("load_tool", load_tool)


def build_catalog(user_directory: str | None = None) -> dict[str, CatalogEntry]:
    """Index the sample tools and the user's by parsing their files. No code runs."""
    files = sorted(Path(__file__).with_name("sample_tools").iterdir())
    if user_directory:
        directory = resolve_outside_workspace(user_directory)
        files += sorted(directory.iterdir())
        sys.path.append(str(directory))  # A tool can then import a _helper beside it.

    catalog = {}
    for file in files:
        try:
            if file.match("[!._]*.py"):
                catalog.update(index_file(file))
        except (SyntaxError, ValueError, OSError) as error:
            note("toolbox", f"Skipped {file}: {error}")
    return catalog


def index_file(file: Path) -> dict[str, CatalogEntry]:
    entries = {}
    for node in ast.parse(read_source(file)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            docstring = " ".join((ast.get_docstring(node) or "").split())
            if docstring and TOOL_NAME.fullmatch(node.name):
                description = docstring[:MAX_DESCRIPTION_CHARS]
                entries[node.name] = CatalogEntry(description, file)
    return entries


@functools.cache
def import_file(file: Path) -> ModuleType:
    """Import by path, so that a file named json.py does not shadow that module."""
    module = sys.modules[str(file)] = ModuleType(str(file))
    module.__file__ = str(file)
    exec(compile(read_source(file), file, "exec"), vars(module))
    return module


def read_source(file: Path) -> str:
    if file.is_symlink():  # The model must not be able to write its target.
        resolve_outside_workspace(file)
    return decode_text(file.read_bytes())[0]


PARSER = create_parser(__doc__)
PARSER.add_argument("--tools", metavar="DIR", help="a directory of trusted tools")
PARSER.add_argument("--eager", action="store_true", help="load every tool at start-up")


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    tools = dict(TOOLS)
    add_toolbox(tools, build_catalog(args.tools), args.eager)
    return main(tools=tools, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
