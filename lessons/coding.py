"""A coding agent is the same loop, with tools to search, edit and run commands.

    python -m lessons.coding "Fix the failing test in calculator/"

    search -> read_lines -> edit_file -> shell, to run the tests

The one that matters most is edit_file. An edit names the exact text to replace, so the
model need not read or retype a whole file, and risk damaging it, to change one line.
Two more tools, move and delete, are in helpers/file_tools.py.
"""

import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import tools
from lessons.helpers.context_overflow import has_small_context
from lessons.helpers.file_listing import normalize_line_endings, read_visible_files
from lessons.helpers.file_tools import delete, move
from lessons.helpers.messages import Tools
from lessons.helpers.repl import hide_self_displayed, hide_steps_for_human
from lessons.helpers.shell import run_shell_command
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from lessons.helpers.workspace_paths import format_relative_path, resolve_existing_path
from simple_agent import Tool, configure_process, main, note, show_message
from tools import CONTEXT, ResultText, approve, inside, load, save

with require_lessons_extra():
    import regex  # Unlike `re`, it can stop a match at a timeout.

LINE_ENDING_PATTERN = re.compile(r"\r\n|\r|\n")
ANY_LINE_ENDING = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"
LARGE_PAGE_SIZE_CHARS = 50_000
SEARCH_TIMEOUT_SECONDS = 20
MAX_MATCH_COUNT = 40
MAX_EXCERPT_CHARS = 160
MAX_REPEAT_PRODUCT = 1_000_000


def edit_file(path: str, old: str, new: str) -> str:
    """Replace `old`, which must occur exactly once in the file, with `new`."""
    file = inside(path)
    text, _ = load(file)

    # A model cannot see line endings, so a newline in `old` matches any kind.
    pattern = ANY_LINE_ENDING.join(map(regex.escape, split_lines(old)))
    matches = list(itertools.islice(regex.finditer(pattern, text, overlapped=True), 2))
    if not matches:
        raise ValueError(f"`old` is not in {path}. Read the file, and copy it exactly")
    if len(matches) > 1:
        raise ValueError(f"`old` is in {path} more than once. Include nearby lines")

    start, end = matches[0].span()
    new_text = text[:start] + copy_line_endings(new, text, start, end) + text[end:]
    if new_text == text:
        raise ValueError("`old` and `new` are the same, so nothing was changed")

    saved_text = save(file, new_text)
    seen_prefix_by_file = CONTEXT.get().seen_prefix_by_file
    if seen_prefix_by_file.get(file) == text:  # The model still knows the whole file.
        seen_prefix_by_file[file] = saved_text
    return f"Edited {path}"


def search(text: str, path: str = ".", regex: bool = False) -> str:
    """Find the lines with `text`, under `path`. With `regex`, it is a Python regex."""
    pattern = compile_pattern(text, is_regex=regex)
    CONTEXT.get().private_sources.add("search results")
    lines: list[str] = []
    try:
        for line in find_matching_lines(pattern, resolve_existing_path(path)):
            if len(lines) == MAX_MATCH_COUNT:
                lines.append("[Incomplete: more lines match. Narrow `text` or `path`]")
                break
            lines.append(line)
    except TimeoutError:
        lines.append("[Incomplete: timed out. Simplify `text` or narrow `path`]")
    skipped = "Hidden, ignored, binary and very large files are not searched."
    return "\n".join(lines) or f"No match. {skipped}"


def read_lines(path: str, line: int, context_lines: int = 30) -> str:
    """Read the lines before and after a line number, such as one that search gave."""
    lines = split_lines(load(inside(path))[0])
    if not 1 <= line <= len(lines):
        raise ValueError(f"`line` must be from 1 to {len(lines)}")
    if context_lines < 0:
        raise ValueError("`context_lines` must be 0 or more")
    first, last = max(1, line - context_lines), min(len(lines), line + context_lines)
    text = "\n".join(lines[first - 1 : last])
    if len(text) > tools.PAGE_SIZE_CHARS:
        raise ValueError(
            "the lines exceed one page. Reduce `context_lines`, or use read_file"
        )
    return ResultText(f"[lines {first} to {last} of {path}]\n{text}", value=text)


def read_file(path: str, offset: int = 0) -> str:
    """Read a text file. For part of a large one, use search and read_lines."""
    page_size_chars = max(CONTEXT.get().page_size_chars, LARGE_PAGE_SIZE_CHARS)
    with CONTEXT.set(replace(CONTEXT.get(), page_size_chars=page_size_chars)):
        return tools.read_file(path, offset)


def create_read_file_tool(needs_small_pages: Callable[[], bool]) -> Tool:
    """Choose the page size at each call, since /model can change the context size."""

    @functools.wraps(read_file)
    def read_page_of_file(path: str, offset: int = 0) -> str:
        if needs_small_pages():
            return tools.read_file(path, offset)
        return read_file(path, offset)

    return read_page_of_file


def shell(command: str, timeout_seconds: int = 180) -> str:
    """Run a shell command, if the user approves. `timeout_seconds` is at most 600."""
    if not 0 < timeout_seconds <= 600:
        raise ValueError("`timeout_seconds` must be from 1 to 600")
    if tools.is_auto_approved() or not sys.stdin.isatty():
        note("shell", command)  # There will be no prompt to show it.
    approve(f"{command}\nRun this command with your permissions, outside the sandbox?")
    CONTEXT.get().private_sources.add("a shell command's output")
    return run_shell_command(command, timeout_seconds).to_text()


# A whole page counts as read, so dispatch() must never truncate one.
read_file.max_result_chars = sys.maxsize  # type: ignore[attr-defined]
shell.is_self_displaying = True  # type: ignore[attr-defined]

CODING_TOOLS: Tools = {
    tool.__name__: tool
    for tool in (edit_file, search, read_lines, read_file, move, delete, shell)
}

# ---- The details of editing and searching. Skip on a first read ----------------------


def split_lines(text: str) -> list[str]:
    """Number lines as an editor does. str.splitlines() also splits at a form feed."""
    return normalize_line_endings(text).split("\n")


def copy_line_endings(new: str, text: str, start: int, end: int) -> str:
    """Give `new` the line endings of text[start:end], and then its first line's."""
    replaced_endings = iter(LINE_ENDING_PATTERN.findall(text, start, end))
    match = LINE_ENDING_PATTERN.search(text, start) or LINE_ENDING_PATTERN.search(text)
    default_ending = match[0] if match else "\n"
    return LINE_ENDING_PATTERN.sub(
        lambda _: next(replaced_endings, default_ending), new
    )


def compile_pattern(text: str, is_regex: bool) -> regex.Pattern[str]:
    if not text or LINE_ENDING_PATTERN.search(text):
        raise ValueError("`text` must be a single line, and not empty")
    source = text if is_regex else regex.escape(text)
    # Compiling has no timeout, and it expands a{1000} to 1,000 copies in memory.
    repeat_counts = map(int, regex.findall(r"\{0*([1-9]\d*)[,}]", source))
    if math.prod(repeat_counts) > MAX_REPEAT_PRODUCT:
        raise ValueError("the {n} counts in `text` are too large. Use + instead")
    try:
        return regex.compile(source, regex.MULTILINE)
    except regex.error as error:
        raise ValueError(f"`text` is not a valid regular expression: {error}") from None


def find_matching_lines(pattern: regex.Pattern[str], start_path: Path) -> Iterator[str]:
    """Yield "name:number: line" for each match. Raise TimeoutError at the deadline."""
    deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS

    def find_match(text: str) -> regex.Match[str] | None:
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        return pattern.search(text, timeout=remaining_seconds)

    if start_path.is_dir():
        files = read_visible_files(start_path, tools.get_workspace())
    else:  # load() raises if it is binary or too large.
        files = iter([(format_relative_path(start_path), load(start_path)[0])])
    for name, text in files:
        text = normalize_line_endings(text)
        # One search of the whole text rules out most files, far faster than by line.
        if find_match(text) and text:
            for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
                if match := find_match(line):
                    yield f"{name}:{number}: {format_excerpt(line, match.start())}"


def format_excerpt(line: str, index: int) -> str:
    """Shorten a long `line` to the part around `index`."""
    if len(line) <= MAX_EXCERPT_CHARS:
        return line
    start = max(0, index - MAX_EXCERPT_CHARS // 2)
    end = start + MAX_EXCERPT_CHARS
    return ("..." if start else "") + line[start:end] + ("..." if line[end:] else "")


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    read_file_tool = create_read_file_tool(lambda: has_small_context(args.model))
    all_tools = tools.TOOLS | CODING_TOOLS | {"read_file": read_file_tool}
    show = hide_steps_for_human(hide_self_displayed(show_message, all_tools), args)
    return main(tools=all_tools, show=show, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
