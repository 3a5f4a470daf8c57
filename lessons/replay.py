"""A saved list is a complete record, so every request can be worked out from it.

    python -m lessons.history             # talk, and then type /save chat.json
    python -m lessons.replay chat.json    # writes chat.html, to open in a browser

    request 1:  system, user                  -> reply 1
    request 2:  system, user, reply 1, result -> reply 2

Each assistant message is the reply to one request, and that request held all that comes
before it. The page steps through them. It is one file, and uses no network.
"""

import html
import string
import sys
from pathlib import Path

from lessons.helpers.conversation_store import read_conversation
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import (
    EXIT_SUCCESS,
    Message,
    format_message,
    sanitize_output,
)
from tools import write_atomically

TEMPLATE_PATH = Path(__file__).with_name("helpers") / "replay.html"
PAGE_MARKER = b"<!doctype html><!-- made by lessons.replay -->"


def render_page(messages: list[Message], title: str) -> str:
    """Number each message by the step in which it joins the list."""
    cards, step = [], 0
    for message in messages:
        if message["role"] == "assistant":
            step += 1
        # A reply and its results join after the request, and other messages before it.
        is_outcome = message["role"] in ("assistant", "tool")
        cards.append(render_card(message, step if is_outcome else step + 1))
    if not step:
        raise ValueError("This conversation has no reply yet.")

    template = string.Template(TEMPLATE_PATH.read_text("utf-8"))
    title = html.escape(sanitize_output(title))
    return template.substitute(title=title, cards="\n".join(cards))


def render_card(message: Message, step: int) -> str:
    """Render one message. It is escaped, so that its text cannot become markup."""
    text = format_message(message)
    title = message["role"]
    if message["role"] == "tool":
        outcome = "failure" if message.get("is_error") else "result"
        title = f"tool: the {outcome} of {message['name']}"
    elif message.get("calls"):
        title = "assistant: asks for a call"
    return (
        f'<li class="{message["role"]}" data-step="{step}" data-size="{len(text)}">'
        f"<h2>{html.escape(title)}</h2><pre>{html.escape(text)}</pre></li>"
    )


PARSER = create_parser(__doc__)
PARSER.add_argument("-h", "--help", action="help", help="show this help and exit")
PARSER.add_argument("file", type=Path, help="a file that /save wrote")
PARSER.add_argument("--title", help="the page's heading")


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = PARSER.parse_args(argv)
    page = render_page(read_conversation(args.file), args.title or args.file.name)
    output_path = args.file.with_suffix(".html")
    if output_path.exists() and not output_path.read_bytes().startswith(PAGE_MARKER):
        raise ValueError(f"{output_path} is not a page from this lesson. Rename it.")
    write_atomically(output_path, page.encode())
    print(sanitize_output(f"Open {output_path} in a browser."))
    return EXIT_SUCCESS


if __name__ == "__main__":
    sys.exit(run_lesson())
