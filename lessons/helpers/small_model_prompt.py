"""Build what small_models.py puts before a task: examples, and previews of files."""

import itertools
import re
import tomllib
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lessons.helpers.file_listing import list_visible_files
from lessons.helpers.messages import Tools, build_reply
from simple_agent import (
    MAX_LISTED_FILES,
    Message,
    build_tool_call,
    sanitize_tool_result,
    tool_result,
    truncate_text,
)
from tools import CONTEXT, get_workspace

EXAMPLES_PATH = Path(__file__).parent.with_name("few_shot_examples.toml")
MAX_SCANNED_FILES = 5_000
MAX_PREVIEWS = 5
MAX_DATA_PREVIEW_CHARS = 700  # With more in view, a model adds it up itself, wrongly.
MAX_CODE_PREVIEW_CHARS = 3_000
PREVIEW_LINE_COUNT = 5


def build_example_messages() -> list[Message]:
    messages: list[Message] = []
    for example in tomllib.loads(EXAMPLES_PATH.read_text("utf-8"))["examples"]:
        messages.append({"role": "user", "content": example["task"]})
        if "code" in example:
            call = build_tool_call("example", "run_code", {"code": example["code"]})
            result = tool_result(call, example["output"])
            messages += [build_reply(example["thought"], [call]), result]
        messages.append(build_reply(example["answer"]))
    return messages


def build_preview(task: str, tools: Tools) -> str:
    """List the workspace's files, and quote the ones that `task` names."""
    workspace = get_workspace()
    all_names = list_visible_files(workspace, workspace)
    names = list(itertools.islice(all_names, MAX_SCANNED_FILES))
    if not names:
        return ""
    parts = [f"Files: {', '.join(names[:MAX_LISTED_FILES])}"]
    for name in find_named_files(task, names)[:MAX_PREVIEWS]:
        try:
            parts.append(f'<file name="{name}">\n{read_excerpt(name, tools)}\n</file>')
        except KeyError, ValueError, OSError:  # It is binary, or read_file is denied.
            continue
    return sanitize_tool_result("\n".join(parts)) + "\n"


def find_named_files(task: str, names: list[str]) -> list[str]:
    """Return the files that `task` names, or else those of a directory it names."""
    paths = [PurePosixPath(name) for name in names]
    named_paths = [path for path in paths if is_named_in(task, str(path))]
    named_paths += [path for path in paths if is_named_in(task, path.name)]
    if not named_paths:
        named_paths = [path for path in paths if is_named_in(task, path.parent.name)]
    return list(dict.fromkeys(map(str, named_paths)))


def is_named_in(task: str, name: str) -> bool:
    pattern = rf"(?<![\w.-]){re.escape(name)}(?!\.?[\w-])"
    return bool(name) and name in task and re.search(pattern, task) is not None


def read_excerpt(name: str, tools: Tools) -> str:
    """Return a short file's text, or a long file's first lines and last line."""
    is_code = name.endswith(".py")
    max_chars = MAX_CODE_PREVIEW_CHARS if is_code else MAX_DATA_PREVIEW_CHARS
    # With this page size, only a file that is shown whole counts as read.
    with CONTEXT.set(replace(CONTEXT.get(), page_size_chars=max_chars)):
        output = tools["read_file"](path=name)
    text = str(getattr(output, "value", output))
    if len(text) <= max_chars:
        return text.rstrip()
    lines = text.splitlines()
    if omitted_lines := lines[PREVIEW_LINE_COUNT - 1 : -1]:
        lines[PREVIEW_LINE_COUNT - 1 : -1] = [f"[{len(omitted_lines)} more lines]"]
    line_chars = max_chars // PREVIEW_LINE_COUNT
    return "\n".join(truncate_text(line, line_chars) for line in lines)
