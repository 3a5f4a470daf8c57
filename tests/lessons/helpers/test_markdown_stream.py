import io
import os
import random
import re

import pytest

pytest.importorskip("rich")
from rich.console import Console

from lessons.helpers.markdown_stream import MarkdownStream, render_markdown

# fmt: off
LITERALS = [
    "2*3*4", "2**3**2", "(a+b)*(c+d)*e", "a_b_c", "__init__.py", "_x_", "<div>",
    "List<T>", r"C:\new\*", r"\[x\]", "\\", "[red]", "[/red]", ":smile:", "&amp;",
    "[a](http://h/a_b_c?x=1&y=%20)", "![i](u.png)", "<http://h>", "f(*args,**kwargs)",
    "**/*.py", "*.txt", "~~x~~", "é漢🙂", "x" * 130,
]
# fmt: on


def render_text(source, width=40):
    return render_markdown(source, Console(file=io.StringIO(), width=width)).plain


def remove_whitespace(text):
    return "".join(text.split())


def generate_block(rng):
    """Return a block's Markdown, and the text that must be displayed for it."""
    words = "w " + " ".join(rng.choices(LITERALS, k=rng.randrange(1, 6)))
    number = rng.randrange(1000)
    return rng.choice(
        [
            (words, words),
            (f"## {words}", f"## {words}"),
            (f">>> {words}", f">>> {words}"),
            (f"{number}. {words}\n1. z", f"{number}. {words} 1. z"),
            (f"- z\n  - {words}", f"• z • {words}"),
            (f"**bold** `{words}`", f"bold {words}"),
            (f"```c\n- {words}\n\n\t**a** `b`\n```", f"c - {words} **a** `b`"),
            (f"<x>\n{words}\n\n- `b`\n</x>", f"<x> {words} - `b` </x>"),
            (f"[id]: http://h/{number}", f"[id]: http://h/{number}"),
        ]
    )


def test_no_character_is_changed_lost_or_repeated(capsys):
    os.environ["COLUMNS"] = "40"
    rng = random.Random(0)
    for _ in range(100):
        sources, expected = zip(*(generate_block(rng) for _ in range(4)), strict=True)
        source = "\n\n".join(sources)
        with MarkdownStream() as stream:
            for delta in re.findall(f"(?s).{{1,{rng.randrange(1, 30)}}}", source):
                stream.write(delta)
        output = capsys.readouterr().out
        assert remove_whitespace(output) == remove_whitespace("".join(expected))
        assert output == render_text(source) + "\n"


@pytest.mark.parametrize("literal", LITERALS)
def test_table_cell_keeps_its_text(literal):
    output = render_text(f"| h |\n|---|\n| {literal} |")
    assert "╭" in output and re.sub(r"[\s─-╿]", "", output) == "h" + literal


@pytest.mark.parametrize(
    "source",
    [
        "| a | b |\n|---|---|\n| `x || y` | z |",
        "\n".join(["|a" * 20, "|-" * 20, "|b" * 20]),
    ],
)
def test_table_that_would_lose_text_is_verbatim(source):
    assert render_text(source) == source


def test_code_is_highlighted_with_its_tabs_and_long_lines_intact():
    code = "def f():\n\treturn " + "1 + " * 30 + "1"
    text = render_markdown(f"```python\n{code}\n```", Console(width=40))
    assert text.plain == f"python\n{code}"
    assert "def" in [text.plain[span.start : span.end] for span in text.spans]


def test_list_item_wraps_at_words_with_a_hanging_indent():
    lines = render_text("12. alpha beta gamma delta", width=16).splitlines()
    assert [line.rstrip() for line in lines] == ["12. alpha beta", "    gamma delta"]


def test_malformed_markdown_loses_no_letter_or_digit(capsys):
    os.environ["COLUMNS"] = "40"
    fragments = ["\n"] * 6 + ["- ", "7. ", "  ", "\t", "```", "~~~", "`", "**", "> "]
    fragments += ["|", "a|b\n-|-\n", "<x>", "</x>", "#", "===", "漢" * 15, "word ", "1"]
    rng = random.Random(0)
    for _ in range(300):
        deltas = rng.choices(fragments, k=30)
        with MarkdownStream() as stream:
            for delta in deltas:
                stream.write(delta)
        output = capsys.readouterr().out
        source = "".join(deltas)
        expected = sorted(filter(str.isalnum, source))
        assert sorted(filter(str.isalnum, output)) == expected, repr(source)
