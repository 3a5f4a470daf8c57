"""Render Markdown in a terminal as it arrives, without changing code or arithmetic.

rich.markdown turns 2*3*4 into 234 and drops <div>. Here, the parser only locates code
and tables, and every other line is styled where it stands.
"""

import re
from collections.abc import Iterator

from lessons.helpers.startup import require_lessons_extra
from simple_agent import clear_status_line

with require_lessons_extra():
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.tree import SyntaxTreeNode
    from rich import box
    from rich.console import Console, Group
    from rich.live import Live
    from rich.segment import Segments
    from rich.spinner import Spinner
    from rich.syntax import Syntax
    from rich.table import Column, Table
    from rich.text import Text

LINE_PREFIX = re.compile(r" *(([-*+]|\d+[.)]) )?")
INLINE_CODE = r"(?<!`)(?P<ticks>`+)(?P<code>[^`].*?)(?<!`)(?P=ticks)(?!`)"
# Bold text starts and ends at a word boundary, unlike 2**3**2 and **/*.py.
BOLD = r"(?<!\S)\*\*(?=[\w`\"])(?P<bold>((?!\*\*).)*[^\s*/])\*\*(?=[.,:;!?]?(\s|$))"
INLINE_SPAN = re.compile(f"{INLINE_CODE}|{BOLD}")
MIN_COLUMN_WIDTH = 6


class MarkdownStream(Live):
    """Print each finished block once. The unfinished one is previewed below them."""

    def __init__(self) -> None:
        self.pending_text = ""
        clear_status_line()
        self.spinner = Spinner("dots")
        super().__init__(console=Console(), transient=True, refresh_per_second=8)

    def write(self, text: str) -> None:
        self.pending_text += text
        if "\n" in text:
            complete_lines = self.pending_text.rpartition("\n")[0]
            if blocks := parse_blocks(complete_lines).children:
                self.print_lines(get_line_range(blocks[-1]).start)

    def stop(self) -> None:
        """Print the unfinished block too. This also runs after Ctrl-C."""
        try:
            self.pending_text = self.pending_text.rstrip()
            self.print_lines(self.pending_text.count("\n") + bool(self.pending_text))
        finally:
            super().stop()

    def print_lines(self, line_count: int) -> None:
        """Move the first `line_count` pending lines to the scrollback."""
        lines = self.pending_text.split("\n")
        if line_count:
            text = render_markdown("\n".join(lines[:line_count]), self.console)
            segments = Segments(text.render(self.console, end="\n"))
            with self._lock, self.console:  # Live's thread must not redraw meanwhile.
                self.pending_text = "\n".join(lines[line_count:])
                self.console.print(segments, crop=False)  # The terminal wraps code.
                self.refresh()

    def get_renderable(self) -> Group:
        """Return the preview. It must fit on the screen, or it could not be erased."""
        height = max(self.console.height - 3, 1)
        lines = self.pending_text.split("\n")
        del lines[2:-height]  # The first two lines may open a fence or a table.
        text = render_markdown("\n".join(lines), self.console)
        return Group(
            *text.wrap(self.console, self.console.width)[-height:], self.spinner
        )


def parse_element(state: StateBlock, start: int, end: int, is_silent: bool) -> bool:
    """A block rule for markdown-it: the lines from <tag> to </tag> are verbatim."""
    tag = re.match(r"<(\w+)>", state.getLines(start, start + 1, state.blkIndent, False))
    if tag and not is_silent:
        state.line = start + 1
        while state.line < end:
            if f"</{tag[1]}>" in state.getLines(state.line - 1, state.line, 0, False):
                break
            state.line += 1
        state.push("code_block", "code", 0).map = [start, state.line]
    return bool(tag)


PARSER = MarkdownIt().enable("table").disable(["inline", "html_block", "blockquote"])
PARSER.block.ruler.before("table", "element", parse_element, {"alt": ["paragraph"]})


def parse_blocks(source: str) -> SyntaxTreeNode:
    return SyntaxTreeNode(PARSER.parse(source))


def get_line_range(node: SyntaxTreeNode) -> range:
    assert node.map
    return range(*node.map)


def render_markdown(source: str, console: Console) -> Text:
    lines = source.split("\n")
    output: list[Text] = []
    index = 0
    for node in parse_blocks(source).walk():
        if node.type in ("fence", "code_block", "table"):
            span = get_line_range(node)
            prose_lines = lines[index : span.start]
            output += [render_prose(line, console) for line in prose_lines]
            output += render_block(node, lines[span.start : span.stop], console)
            index = span.stop
    output += [render_prose(line, console) for line in lines[index:]]
    return Text("\n").join(output)


def render_block(
    node: SyntaxTreeNode, lines: list[str], console: Console
) -> Iterator[Text]:
    if node.type == "fence":
        if caption := lines[0].replace(node.markup, "", 1).rstrip():
            yield Text(caption, "dim")
        language = node.info.strip().partition(" ")[0]
        syntax = Syntax("", language, theme="ansi_dark", tab_size=0)
        code = syntax.highlight(node.content)
        code.plain = node.content.removesuffix("\n")  # A lexer may alter the text.
        yield code
    elif node.type == "table" and (table := build_table(node, lines, console.width)):
        for segments in console.render_lines(table, pad=False):
            yield Text.assemble(*((part.text, part.style or "") for part in segments))
    else:
        yield from map(Text, lines)


def build_table(node: SyntaxTreeNode, lines: list[str], width: int) -> Table | None:
    """Return None if text would be lost: a cell has a |, or `width` is small."""
    header, *rows = [
        [render_inline(cell.children[0].content) for cell in row.children]
        for row in node.walk()
        if row.type == "tr"
    ]
    inner_lines = [line.strip().removeprefix("|").removesuffix("|") for line in lines]
    has_extra_cell = any(line.count("|") >= len(header) for line in inner_lines)
    if has_extra_cell or len(header) * MIN_COLUMN_WIDTH > width:
        return None
    table = Table(*(Column(cell, overflow="fold") for cell in header), box=box.ROUNDED)
    for row in rows:
        table.add_row(*row)
    return table


def render_prose(line: str, console: Console) -> Text:
    """Wrap one line at words. A list item keeps its number, and its text aligns."""
    prefix = LINE_PREFIX.match(line)
    assert prefix
    text = render_inline(line[prefix.end() :])
    text.highlight_regex(r"^#{1,6} .*", "bold magenta")
    wrapped = text.wrap(console, max(console.width - prefix.end(), MIN_COLUMN_WIDTH))
    marker = re.sub("[-*]", "•", prefix[0])
    line_break = Text("\n" + " " * len(marker))
    return Text.assemble((marker, "yellow"), line_break.join(wrapped))


def render_inline(source: str) -> Text:
    text = Text()
    index = 0
    for span in INLINE_SPAN.finditer(source):
        text.append(source[index : span.start()])
        if span["code"]:
            text.append(span["code"], "cyan")
        else:
            text.append(Text.assemble(render_inline(span["bold"]), style="bold"))
        index = span.end()
    return text.append(source[index:])
