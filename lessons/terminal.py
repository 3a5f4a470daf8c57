"""A richer terminal is another `show` and another `read`. The agent is the same.

    python -m lessons.terminal

Ask for "three sorting algorithms, with code". Enter sends, and Alt-Enter starts a new
line. Tab completes commands and workspace paths, and /cost gives the token totals.
"""

import itertools
import sys
from collections.abc import Sequence

import simple_agent
from lessons.costs import TokenMeter
from lessons.helpers.file_listing import list_visible_files
from lessons.helpers.markdown_stream import MarkdownStream
from lessons.helpers.messages import Tools, build_conversation
from lessons.helpers.repl import (
    Read,
    add_commands,
    hide_self_displayed,
    hide_steps_for_human,
)
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from lessons.helpers.streams import StreamPrinter
from lessons.streaming import enable_streaming
from simple_agent import Json, Message, Model, is_verbose, note, sanitize_output
from tools import TOOLS, get_workspace

with require_lessons_extra():
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings
    from rich.console import Console
    from rich.panel import Panel
    from rich.text import Text

PROMPT = "Your answer is shown as Markdown, so put code and banners in fences."
MAX_PREVIEW_CHARS = 900  # for a call or a result
EDGE_LINE_COUNT = 4  # the lines that are shown from each end of a long result
MAX_COMPLETION_PATHS = 2_000
BUILTIN_COMMANDS = ("/context", "/model", "/reset", "/help", "/quit")


class Display:
    """Streams replies as Markdown, and shows whatever is not on the screen already."""

    def __init__(self, tools: Tools) -> None:
        self.printer = StreamPrinter(MarkdownStream)
        self.show = hide_self_displayed(self.show_message, tools, self.show_new_text)

    def stream_replies(self, model: Model) -> Model:
        """Wrap a model from connect(). Nothing streams into a pipe."""
        self.printer.text = ""  # It came from the previous model.
        is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        if model is simple_agent.ask_human or not is_terminal:
            return model
        return self.printer.wrap_model(enable_streaming(model, self.printer.write))

    def show_message(self, message: Message) -> None:
        if message["role"] == "tool":
            show_result(message)
            return
        self.show_new_text(message)
        for call in message.get("calls", []):
            note("call", format_preview(self.format_call(call)))

    def show_new_text(self, message: Message) -> None:
        if message["content"].strip() and not self.printer.has_printed(message):
            show_text(message)

    def format_call(self, call: Json) -> str:
        """Omit the arguments of a call that a wrapper parsed from the streamed text."""
        if self.printer.text and not self.printer.has_calls and not is_verbose():
            return f"{call['name']}(...)"
        return simple_agent.format_call(call)


def show_text(message: Message) -> None:
    if not simple_agent.is_answer(message):
        note(message["role"], format_preview(message["content"]))
    elif sys.stdout.isatty():
        with MarkdownStream() as stream:
            stream.write(sanitize_output(message["content"]))
    else:
        simple_agent.show_answer(message)


def format_preview(text: str) -> str:
    """Cut out the middle of a long text. The end stays, since an error comes last."""
    text = sanitize_output(text).rstrip()
    return text if is_verbose() else simple_agent.truncate_text(text, MAX_PREVIEW_CHARS)


def truncate_lines(text: str) -> str:
    lines = text.rstrip().split("\n")
    if len(lines) > 2 * EDGE_LINE_COUNT + 1 and not is_verbose():
        marker = f"[... cut from {len(lines)} lines ...]"
        lines[EDGE_LINE_COUNT:-EDGE_LINE_COUNT] = [marker]
    return "\n".join(lines)


def show_result(result: Message) -> None:
    preview = format_preview(truncate_lines(result["content"]))
    if sys.stderr.isatty():
        color = "red" if result.get("is_error") else "green"
        # Text() keeps rich from reading [red] as markup.
        panel = Panel(Text(preview), title=Text(result["name"]), border_style=color)
        Console(stderr=True).print(panel)
    else:
        note("tool", preview)


def create_reader(commands: Sequence[str] = ()) -> Read:
    """Return a `read` with multi-line input, and completion of `commands` and paths."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return simple_agent.read_line

    def list_completions() -> list[str]:
        paths = list_visible_files(get_workspace(), get_workspace())
        first_paths = itertools.islice(paths, MAX_COMPLETION_PATHS)
        return [*BUILTIN_COMMANDS, *commands, *map(sanitize_output, first_paths)]

    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](
        multiline=True,
        key_bindings=keys,
        completer=WordCompleter(list_completions, WORD=True),
        complete_while_typing=False,
    )

    def read_input(prompt: str) -> str:
        return simple_agent.replace_surrogates(session.prompt(prompt)).strip()

    return read_input


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = simple_agent.configure_process(argv, PARSER)
    messages = build_conversation(PROMPT)
    display = Display(TOOLS)
    meter = TokenMeter(messages)

    def connect(spec: str) -> Model:
        return meter.count_requests(display.stream_replies(simple_agent.connect(spec)))

    return simple_agent.main(
        messages,
        connect=connect,
        show=hide_steps_for_human(display.show, args),
        read=add_commands(create_reader(["/cost"]), {"/cost": meter.format_totals}),
        run=meter.report_turns(simple_agent.run),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
